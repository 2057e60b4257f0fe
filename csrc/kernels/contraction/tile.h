// The innermost loop of a matrix product: a few rows times a few vectors, summed in registers.
#pragma once

#include <array>

#include "simd/partial.h"

namespace tlo {

inline constexpr int kTileVectors = kHasMasks ? 4 : 2;
inline constexpr int kTileRows = kHasMasks ? 8 : 6;

// The most rows whose sums fit in the registers beside `vectors` vectors of the right factor.
constexpr int tile_rows_for(int vectors) { return vectors > 2 ? 6 : kTileRows; }

// result[i][j] is set to, or with `adds` grows by, the sum over k of left[i][k] * right[k][j].
// That is done for `repeats` products, whose matrices lie `*_next` apart.
template <class T>
struct Tile {
  const T* left;
  const int64_t* left_rows;
  int64_t left_step, left_next;
  const T* right;  // Without kHasMasks, its rows are read in whole vectors.
  int64_t right_step, right_next;
  T* result;
  const int64_t* result_rows;
  int64_t result_next;
  int64_t depth, width, repeats;
  bool adds;
};

template <class T, int Rows, int Vectors>
void multiply_tile(const Tile<T>& tile) {
  constexpr int kWide = kLanes<T>, kLast = Vectors - 1;
  const FirstLanes<T> rest(tile.width - kLast * kWide);
  const int64_t depth = tile.depth, left_step = tile.left_step, right_step = tile.right_step;
  for (int64_t repeat = 0; repeat < tile.repeats; ++repeat) {
    const T* left = tile.left + repeat * tile.left_next;
    const T* right = tile.right + repeat * tile.right_next;
    Vec<T> sums[Rows][Vectors] = {};
#pragma GCC unroll 1
    for (int64_t k = 0; k < depth; ++k, left += left_step, right += right_step) {
      Vec<T> columns[Vectors];
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) {
        columns[j] =
            j == kLast && kHasMasks ? rest.load(right + j * kWide) : load<kWide>(right + j * kWide);
      }
#pragma GCC unroll 8
      for (int i = 0; i < Rows; ++i) {
        const T factor = left[tile.left_rows[i]];
#pragma GCC unroll 4
        for (int j = 0; j < Vectors; ++j) sums[i][j] += factor * columns[j];
      }
    }
    T* const result = tile.result + repeat * tile.result_next;
    if (tile.adds) {
#pragma GCC unroll 8
      for (int i = 0; i < Rows; ++i) {
        const T* const row = result + tile.result_rows[i];
#pragma GCC unroll 4
        for (int j = 0; j < kLast; ++j) sums[i][j] += load<kWide>(row + j * kWide);
        sums[i][kLast] += rest.load(row + kLast * kWide);
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
      T* const row = result + tile.result_rows[i];
#pragma GCC unroll 4
      for (int j = 0; j < kLast; ++j) store<kWide>(row + j * kWide, sums[i][j]);
      rest.store(row + kLast * kWide, sums[i][kLast]);
    }
  }
}

template <class T>
void multiply_tile(const Tile<T>& tile, int rows) {
  static constexpr auto kernels = []<int... I>(std::integer_sequence<int, I...>) {
    return std::array{
        &multiply_tile<T, std::min(I / kTileVectors + 1, tile_rows_for(I % kTileVectors + 1)),
                       I % kTileVectors + 1>...};
  }(std::make_integer_sequence<int, kTileRows * kTileVectors>{});
  kernels[(rows - 1) * kTileVectors + (tile.width - 1) / kLanes<T>](tile);
}

}  // namespace tlo
