#pragma once

#include "kernels/bags.h"

namespace tlo {

// Stores each bag's largest weighted value per column, in the table's type. If `winners` is given,
// it gets the entry that each value came from (the first of a tie), or -1 for an empty bag.
// Returns false if an id was refused.
bool pool_max(const Table& table, const Bags& bags, void* result, int64_t* winners);

}  // namespace tlo
