#pragma once

#include "kernels/bags.h"

namespace tlo {

// Stores the quantized row that each id names, in the table's type. Returns false if an id was
// refused.
bool dequantize_rows(const Table& table, const Indices& ids, void* result);

}  // namespace tlo
