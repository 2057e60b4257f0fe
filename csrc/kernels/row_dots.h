#pragma once

#include "kernels/bags.h"

namespace tlo {

template <class Reader, class Value>
TLO_INLINE Value dot_with_row(const Reader& reader, int64_t offset, const Value* vector,
                              int64_t width) {
  const auto product = [&]<int N>(int64_t at) TLO_INLINE_LAMBDA {
    return reader.template read<N>(offset, at) * load<N>(vector + at);
  };
  if (reader.is_contiguous()) return sum_of<Value>(width, product);
  Value dot = 0;
  for (int64_t at = 0; at < width; ++at) dot += product.template operator()<1>(at)[0];
  return dot;
}

// Stores, for each entry, the dot product of its row with its bag's vector; 0 where it names no
// row. `vectors` and `result` are contiguous, in the accumulator type.
// Returns false if an id was refused.
bool row_dots(const Table& table, const Bags& bags, const void* vectors, void* result);

}  // namespace tlo
