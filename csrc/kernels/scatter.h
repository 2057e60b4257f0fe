#pragma once

#include "kernels/selection.h"

namespace tlo {

// A contiguous array seen as [outer, selection.rule.size, inner].
struct ScatterTarget {
  void* data;
  int64_t outer;
  int64_t inner;
};

// The transpose of gather: sets each element of `target` to the sum of the `values` that selected
// it. The selection's result strides are those of `values`. Neither is empty. The order of each
// sum depends on the shapes alone. Returns false if an index was refused.
bool scatter_sum(const Selection& selection, FloatType type, const void* values,
                 const ScatterTarget& target);

}  // namespace tlo
