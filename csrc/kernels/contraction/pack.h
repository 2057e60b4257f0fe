// Copies a small block of a strided matrix to rows of whole vectors, in the accumulator's type.
#pragma once

#include "simd/partial.h"
#include "simd/transpose.h"

namespace tlo {

// Where the rows, or the columns, of a block lie.
struct Places {
  const int64_t* offsets;
  int64_t count;
  bool is_contiguous;

  Places slice(int64_t begin, int64_t length) const {
    return {offsets + begin, length, is_contiguous};
  }
};

// Below this, a block is mostly padding to a transpose in registers.
inline constexpr int64_t kFewestToTranspose = 24;

// Rows of `to` are `stride` apart. The lanes that pad a row get ordinary numbers.
template <class T>
void pack(const T* from, const Places& rows, const Places& columns, Acc<T>* to, int64_t stride) {
  constexpr int kWide = kLanesFor<T>;
  const int64_t last = (columns.count - 1) & -kWide;
  if (columns.is_contiguous) {
    const FirstLanes<T> rest(columns.count - last);
    for (int64_t i = 0; i < rows.count; ++i, to += stride) {
      const T* const row = from + rows.offsets[i] + columns.offsets[0];
      for (int64_t j = 0; j < last; j += kWide) store<kWide>(to + j, load<kWide>(row + j));
      store<kWide>(to + last, rest.load(row + last));
    }
  } else if (rows.is_contiguous && rows.count * columns.count >= kFewestToTranspose) {
    for (int64_t j = 0; j < columns.count; j += kWide) {
      for (int64_t i = 0; i < rows.count; i += kWide) {
        const FirstLanes<T> height(std::min<int64_t>(rows.count - i, kWide));
        const T* const top = from + rows.offsets[i];
        Lanes<T> block[kWide];
#pragma GCC unroll 16
        for (int at = 0; at < kWide; ++at) {
          block[at] = height.load(top + columns.offsets[std::min(j + at, columns.count - 1)]);
        }
        transpose(block);
#pragma GCC unroll 16
        for (int at = 0; at < kWide; ++at) {
          if (at < height.count()) store<kWide>(to + (i + at) * stride + j, block[at]);
        }
      }
    }
  } else {
    for (int64_t i = 0; i < rows.count; ++i, to += stride) {
      const T* const row = from + rows.offsets[i];
      store<kWide>(to + last, Lanes<T>{});
#pragma GCC unroll 1
      for (int64_t j = 0; j < columns.count; ++j) to[j] = load<1>(row + columns.offsets[j])[0];
    }
  }
}

}  // namespace tlo
