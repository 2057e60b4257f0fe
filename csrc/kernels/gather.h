#pragma once

#include "kernels/selection.h"

namespace tlo {

// Copies the selected elements, bit for bit, to a contiguous result that is not empty.
// Returns false if an index was refused.
bool gather(const Selection& selection, const void* array, int64_t element_bytes, void* result);

}  // namespace tlo
