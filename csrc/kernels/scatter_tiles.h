#pragma once

#include "kernels/scatter.h"

namespace tlo {

// scatter_sum without sorting: adds single elements into a cache-sized tile of the target.
// Does nothing, and returns nothing, for shapes that this does not suit.
std::optional<bool> scatter_in_tiles(const Selection& selection, FloatType type, const void* values,
                                     const ScatterTarget& target);

}  // namespace tlo
