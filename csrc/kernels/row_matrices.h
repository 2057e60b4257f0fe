// Tables whose rows are matrices. Entries come grouped by row, so each matrix is visited once.
// Vectors and results are contiguous, in the accumulator type.
#pragma once

#include "kernels/bags.h"

namespace tlo {

// Group g has the entries sources[segments.start(g)] up to sources[segments.start(g + 1)].
struct GroupedEntries {
  Segments segments;
  const int64_t* sources;
};

struct Matrices {
  const void* data;
  FloatType type;
  int64_t outputs, inputs;
  int64_t row_stride, output_stride, input_stride;
};

// For each entry e of group g, stores matrix rows[g] times vectors[e] as result[e].
void matrix_products(const Matrices& matrices, const int64_t* rows, const GroupedEntries& groups,
                     const void* vectors, void* result);

// Stores, for each group, the sum of the outer products of left[e] and right[e] over its entries.
void outer_sums(FloatType type, const GroupedEntries& groups, const void* left, int64_t left_width,
                const void* right, int64_t right_width, void* result);

}  // namespace tlo
