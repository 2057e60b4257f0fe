#pragma once

#include "kernels/bags.h"

namespace tlo {

template <class Reader, class Value>
TLO_INLINE Value dot_with_columns(const Reader& reader, int64_t offset, const Value* vector,
                                  int64_t first, int64_t count) {
  const auto product = [&]<int N>(int64_t at) TLO_INLINE_LAMBDA {
    return reader.template read<N>(offset, first + at) * load<N>(vector + first + at);
  };
  if (reader.is_contiguous()) return sum_of<Value>(count, product);
  double dot = 0;
  for (int64_t at = 0; at < count; ++at) dot += product.template operator()<1>(at)[0];
  return dot;
}

// Wider rows are summed in pieces, which keeps the sum accurate.
template <class Value>
inline constexpr int64_t kDotPiece = 512 * kLanes<Value>;

template <class Reader, class Value>
__attribute__((noinline)) Value dot_in_pieces(const Reader reader, int64_t offset,
                                              const Value* vector, int64_t width) {
  double dot = 0;
  for (int64_t at = 0; at < width; at += kDotPiece<Value>) {
    dot += dot_with_columns(reader, offset, vector, at, std::min(kDotPiece<Value>, width - at));
  }
  return dot;
}

template <class Reader, class Value>
TLO_INLINE Value dot_with_row(const Reader& reader, int64_t offset, const Value* vector,
                              int64_t width) {
  if (width > kDotPiece<Value>) [[unlikely]] {
    return dot_in_pieces(reader, offset, vector, width);
  }
  return dot_with_columns(reader, offset, vector, 0, width);
}

// Stores, for each entry, the dot product of its row with its bag's vector; 0 where it names no
// row. `vectors` and `result` are contiguous, in the accumulator type.
// Returns false if an id was refused.
bool row_dots(const Table& table, const Bags& bags, const void* vectors, void* result);

}  // namespace tlo
