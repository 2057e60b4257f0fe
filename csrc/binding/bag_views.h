// Checked views of tables and bags. Schemas avoid optional arguments, whose ownership differs
// between torch versions: an empty `weights` means none, and `starts` counts only if length < 0.
#pragma once

#include "binding/tensors.h"
#include "kernels/bags.h"

namespace tlo {

// `coding` is 0 for floats, or what coding_number() in backends/cpu/calls.py gives for packed rows.
Table table_of(const View& matrix, int64_t coding = 0);

// Bags that start at `count + 1` places, of which the last is `entries`.
Segments segments_at(const int64_t* starts, int64_t count, int64_t entries);

// Bags of `length` entries each, or if that is negative, bags that start at `starts`.
Segments segments_of(const View& ids, const View& starts, int64_t count, int64_t length);

Bags bags_of(const View& ids, const Segments& segments, const View& weights, FloatType table_type,
             const IndexRule& rule);

// Whether `values` lie in [0, last] and never fall, nor repeat if `strictly`.
bool rises(const int64_t* values, int64_t count, int64_t last, bool strictly);

}  // namespace tlo
