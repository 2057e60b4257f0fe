#pragma once

#include "kernels/bags.h"

namespace tlo {

// Stores, for each entry, the dot product of its row with its bag's vector; 0 where it names no
// row. `vectors` and `result` are contiguous, in the accumulator type.
// Returns false if an id was refused.
bool row_dots(const Table& table, const Bags& bags, const void* vectors, void* result);

}  // namespace tlo
