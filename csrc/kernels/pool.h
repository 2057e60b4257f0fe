// Weighted sums of rows. A bag's sum has the same bits at any thread count and in any batch.
// Each function returns false if an id was refused.
#pragma once

#include "kernels/bags.h"

namespace tlo {

// Receives the sums of bags [first, first + count) as contiguous rows in the accumulator type,
// which it may overwrite. It is called from many threads.
using SumSink = FunctionRef<void(int64_t first, int64_t count, void* sums)>;

bool pool(const Table& table, const Bags& bags, SumSink sink);

// Stores each sum or mean as a row of `result`: row targets[bag], or row `bag` without targets.
bool pool_into(const Table& table, const Bags& bags, bool mean, const int64_t* targets,
               FloatType result_type, void* result);

// Stores the squared length of each sum, in the accumulator type.
bool pool_squares(const Table& table, const Bags& bags, void* result);

}  // namespace tlo
