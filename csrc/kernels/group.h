// Transposes an index: from "the row of each entry" to "the entries of each row".
#pragma once

#include "kernels/bags.h"

namespace tlo {

// `sources` needs room for every entry, `rows` for every distinct row and `starts` for one more.
struct Groups {
  int64_t* rows;     // The distinct rows, in increasing order.
  int64_t* starts;   // Where each row's entries start in `sources`.
  int64_t* sources;  // What each entry stands for, in the entries' own order within a row.
  int64_t count = 0;
  bool accepted = true;  // False if an id was refused.

  // Lays the three out in `entries + 2 * most_rows + 1` words.
  static Groups within(int64_t* words, int64_t entries, int64_t most_rows) {
    return {.rows = words + entries, .starts = words + entries + most_rows, .sources = words};
  }
};

// Writes the rows of `count` entries from `begin` on. Entries with a negative row are left out.
using RowSource = FunctionRef<Found(int64_t begin, int64_t count, int64_t* rows)>;

// Groups entries by row, where rows lie in [0, row_limit). An entry's source is its bag.
void group(const Segments& segments, int64_t row_limit, RowSource rows_of, Groups& groups);

// The same for bags of ids. Their weights, if any, go to `grouped_weights`, ordered as `sources`.
void group_bags(const Bags& bags, FloatType weight_type, Groups& groups, void* grouped_weights);

// Sets each of the `rows` rows of the fresh `result` to the sum of its group's `values`.
void sum_groups(const Table& values, const Groups& groups, const void* grouped_weights,
                int64_t rows, FloatType result_type, void* result);

}  // namespace tlo
