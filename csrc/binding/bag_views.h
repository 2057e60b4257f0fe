// Checked views of tables and bags. Schemas avoid optional arguments, whose ownership differs
// between torch versions: an empty `weights` means none, and `starts` counts only if length < 0.
#pragma once

#include "binding/tensors.h"
#include "kernels/bags.h"

namespace tlo {

Table table_of(const View& matrix);

// The fields of Coding in torch_lookup_ops/backends/coding.py follow the packed rows.
Table table_of(const View& packed, int64_t width, int64_t bits, int64_t group_size, bool is_signed,
               ScalarType dtype);

// Bags of `length` entries each, or if that is negative, bags that start at `starts`.
Segments segments_of(const View& ids, const View& starts, int64_t count, int64_t length);

Bags bags_of(const View& ids, const Segments& segments, const View& weights, FloatType table_type,
             const IndexRule& rule);

// Whether `values` lie in [0, last] and never fall, nor repeat if `strictly`.
bool rises(const int64_t* values, int64_t count, int64_t last, bool strictly);

}  // namespace tlo
