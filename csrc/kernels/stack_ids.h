// Maps the ids of many tables to rows of the one matrix that stacks them.
#pragma once

#include <span>

#include "kernels/bags.h"

namespace tlo {

struct StackedTable {
  Indices ids;  // Padded: this table's ids, [samples, length]. Ragged: the ids of all tables.
  int64_t first_row;
};

// Bag b belongs to table b % tables. Writes each entry's stacked row: kMissing where it names
// none, and `padding_row` for padding. Returns false if an id was refused.
bool stack_ids(std::span<const StackedTable> tables, const Segments& bags, int64_t padding_row,
               int64_t* rows);

}  // namespace tlo
