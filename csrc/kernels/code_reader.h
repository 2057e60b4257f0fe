// Reads rows of 8-bit or 4-bit codes as float lanes. torch_lookup_ops/backends/coding.py describes
// how a row lies in memory.
#pragma once

#include <algorithm>

#include "simd/convert.h"

namespace tlo {

struct Coding {
  int bits = 0;  // Zero for a table of floats.
  int bias = 0;
  int64_t group_size = 0;

  int64_t code_bytes(int64_t width) const { return (width * bits + 31) / 32 * 4; }
  int64_t row_bytes(int64_t width) const {
    return code_bytes(width) + 8 * (width <= group_size ? 1 : (width - 1) / group_size + 1);
  }
};

// The N codes from `column + step` on. With 4 bits, the bits above each code are not cleared, and
// up to 8 bytes past the codes are read, which a row's first scale and zero point provide.
template <int kBits, int N>
TLO_INLINE Vec<int32_t, N> load_codes(const uint8_t* row, int64_t column, int step) {
  using Ints = Vec<int32_t, N>;
  if (N == 1) column += step, step = 0;
  const uint8_t* const from = opaque(row + (column >> (kBits == 4))) + step * kBits / 8;
  if constexpr (kBits == 8) {
    const auto bytes = load_bits<Vec<uint8_t, N>>(from);
#if defined(__AVX512F__)
    if constexpr (N == 16) return (Ints)_mm512_maskz_cvtepu8_epi32(0xffff, (__m128i)bytes);
#endif
#if defined(__AVX2__)
    const auto low = detail::resize_bits<__m128i>(bytes);
    if constexpr (N == 8) return (Ints)_mm256_cvtepu8_epi32(low);
    if constexpr (N == 4) return (Ints)_mm_cvtepu8_epi32(low);
#endif
    return __builtin_convertvector(__builtin_convertvector(bytes, Vec<uint16_t, N>), Ints);
  } else {
    const Ints nibbles = lane_numbers<int32_t, N>() + static_cast<int32_t>(column & 1);
#if defined(__AVX512F__)
    if constexpr (N == 16) {
      const __m512i bytes = _mm512_maskz_broadcast_i32x4(0xffff, load_bits<__m128i>(from));
      return (Ints)_mm512_shuffle_epi8(bytes, (__m512i)(nibbles >> 1)) >> (nibbles & 1) * 4;
    }
#endif
#if defined(__AVX2__)
    if constexpr (N == 8) {
      const __m256i bytes = _mm256_set1_epi64x(load_bits<int64_t>(from));
      return (Ints)_mm256_shuffle_epi8(bytes, (__m256i)(nibbles >> 1)) >> (nibbles & 1) * 4;
    }
#endif
    return splat<N>(load_bits<int32_t>(from)) >> nibbles * 4;
  }
}

// Has the interface of RowReader. Offsets count bytes.
template <int kBits, bool kGrouped>
class CodeReader {
 public:
  using Value = float;
  using Stored = float;
  static constexpr int64_t kMaxAhead = 32;
  static constexpr int kMostVectors = kGrouped ? 4 : 16;

  int64_t ahead;

  CodeReader(const void* data, int64_t rows, int64_t width, const Coding& coding)
      : data_(static_cast<const uint8_t*>(data)),
        pairs_(data_ + coding.code_bytes(width)),
        bias_(coding.bias),
        group_size_(coding.group_size),
        inverse_((uint64_t{1} << 63) / group_size_ + 1),
        is_cached_(rows * coding.row_bytes(width) <= kCachedBytes),
        prefetch_bytes_(std::min<int64_t>(coding.row_bytes(width), 1024)) {
    ahead = std::clamp<int64_t>(16384 / prefetch_bytes_, 4, kMaxAhead);
  }

  bool is_contiguous() const { return true; }

  template <int N>
  TLO_INLINE Vec<float, N> read(int64_t row_offset, int64_t column, int step = 0) const {
    if (straddles<N>(column + step)) [[unlikely]]
      return read_lanes<N>(row_offset, column + step);
    const Pair pair = pair_of(row_offset, column + step);
    return mapped<N>(row_offset, column, step, [&](auto codes) TLO_INLINE_LAMBDA {
      return (codes - bias_ - pair.zero_point) * pair.scale;
    });
  }

  // weight * read(), up to rounding, in fewer steps.
  template <int N>
  TLO_INLINE Vec<float, N> read_times(float weight, int64_t row_offset, int64_t column,
                                      int step) const {
    if (straddles<N>(column + step)) [[unlikely]] {
      return weight * read_lanes<N>(row_offset, column + step);
    }
    const Pair pair = pair_of(row_offset, column + step);
    return mapped<N>(row_offset, column, step, [&](auto codes) TLO_INLINE_LAMBDA {
      // As vectors, these come from memory already broadcast.
      const auto zero = splat<N>(bias_) + splat<N>(pair.zero_point);
      return (codes - zero) * (splat<N>(weight) * splat<N>(pair.scale));
    });
  }

  TLO_INLINE void prefetch_row(int64_t row_offset) const {
    if (!is_cached_) prefetch(data_ + row_offset, prefetch_bytes_);
  }

  template <int kMost>
  TLO_INLINE void prefetch_columns(uint64_t row_offset, int64_t column, int64_t columns) const {
    if (is_cached_) return;
    const auto first = opaque(reinterpret_cast<uintptr_t>(data_ + column * kBits / 8) + row_offset);
    for (int at = 0; at < kMost * kBits / 8; at += kCacheLine) prefetch_line(first + at);
    prefetch_line(reinterpret_cast<uintptr_t>(pairs_ + 8 * group_of(column + columns - 1) + 7) +
                  row_offset);
    prefetch_line(first + columns * kBits / 8);
  }

  template <class Body>
  TLO_INLINE void for_each_column(int64_t width, Body&& body) const {
    for_each_vector<kLanes<float>>(width, body);
  }

 private:
  struct Pair {
    float scale, zero_point;
  };

  // Exact while the width is below 2^31.
  TLO_INLINE int64_t group_of(int64_t column) const {
    return kGrouped ? static_cast<unsigned __int128>(inverse_) * uint64_t(2 * column) >> 64 : 0;
  }

  template <int N>
  TLO_INLINE bool straddles(int64_t column) const {
    return kGrouped && N > 1 && column + N > (group_of(column) + 1) * group_size_;
  }

  TLO_INLINE Pair pair_of(int64_t row_offset, int64_t column) const {
    const uint8_t* pair = pairs_ + row_offset + 8 * group_of(column);
    return {load_bits<float>(pair), load_bits<float>(pair + 4)};
  }

  // value_of(the stored codes, as floats).
  template <int N, class ValueOf>
  TLO_INLINE Vec<float, N> mapped(int64_t row_offset, int64_t column, int step,
                                  ValueOf&& value_of) const {
    const auto codes = load_codes<kBits, N>(data_ + row_offset, column, step);
#if defined(__AVX512F__)
    // A row has only 16 values, and they fit in a register.
    if constexpr (kBits == 4 && N == 16) {
      const auto values = value_of(lane_numbers<float, 16>());
      return (Vec<float, N>)_mm512_maskz_permutexvar_ps(0xffff, (__m512i)codes, (__m512)values);
    }
#endif
    return value_of(__builtin_convertvector(kBits == 4 ? codes & 15 : codes, Vec<float, N>));
  }

  template <int N>
  __attribute__((noinline)) Vec<float, N> read_lanes(int64_t row_offset, int64_t column) const {
    Vec<float, N> values{};
    if constexpr (N > 1) {
#pragma GCC unroll 1
      for (int lane = 0; lane < N; ++lane) values[lane] = read<1>(row_offset, column + lane)[0];
    }
    return values;
  }

  const uint8_t* data_;
  const uint8_t* pairs_;
  float bias_;
  int64_t group_size_;
  uint64_t inverse_;
  bool is_cached_;
  int64_t prefetch_bytes_;
};

}  // namespace tlo
