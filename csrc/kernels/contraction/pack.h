// Copies a small block of a strided matrix to rows of whole vectors, in the accumulator's type.
#pragma once

#include <algorithm>
#include <functional>

#include "simd/partial.h"
#include "simd/shuffle.h"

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
inline constexpr int64_t kFewestToTranspose = 16;

// The cycles that `pack` takes.
inline double cost_of_pack(const Places& rows, const Places& columns, int64_t lanes) {
  const double vectors = (columns.count - 1) / lanes + 1;
  if (columns.is_contiguous) return rows.count * vectors;
  if (!rows.is_contiguous) return 1.5 * rows.count * columns.count;
  if (2 * std::max(rows.count, columns.count) <= lanes) return 2 * lanes;
  return 5 * lanes * vectors * ((rows.count - 1) / lanes + 1);
}

// Transposes squares of N lanes.
template <int N, class T>
void pack_transposed(const T* from, const Places rows, const Places columns, Acc<T>* to,
                     int64_t stride) {
  constexpr int kWide = kLanesFor<T>;
  for (int64_t j = 0; j < columns.count; j += N) {
    for (int64_t i = 0; i < rows.count; i += N) {
      const FirstLanes<T> height(std::min<int64_t>(rows.count - i, N));
      const T* const top = from + rows.offsets[i];
      Vec<Acc<T>, N> square[N];
#pragma GCC unroll 16
      for (int at = 0; at < N; ++at) {
        square[at] = resize<N>(j + at < columns.count ? height.load(top + columns.offsets[j + at])
                                                      : Lanes<T>{});
      }
      for (int64_t next = j + N; next < std::min(j + 2 * N, columns.count); ++next) {
        __builtin_prefetch(top + columns.offsets[next]);
      }
      transpose(square);
#pragma GCC unroll 16
      for (int at = 0; at < N; ++at) {
        if (at < height.count())
          store<kWide>(to + (i + at) * stride + j, resize<kWide>(square[at]));
      }
    }
  }
}

// Rows of `to` are `stride` apart. The lanes that pad a row get ordinary numbers.
template <class T>
void pack(const T* from, const Places rows, const Places columns, Acc<T>* to, int64_t stride) {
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
    const bool is_small = std::max(rows.count, columns.count) <= kWide / 2;
    (is_small ? pack_transposed<kWide / 2, T> : pack_transposed<kWide, T>)(from, rows, columns, to,
                                                                           stride);
  } else if (std::all_of(columns.offsets, columns.offsets + columns.count, std::logical_not())) {
    for (int64_t i = 0; i < rows.count; ++i, to += stride) {
      const Lanes<T> constant = splat<kWide>(load<1>(from + rows.offsets[i])[0]);
      for (int64_t j = 0; j <= last; j += kWide) store<kWide>(to + j, constant);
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
