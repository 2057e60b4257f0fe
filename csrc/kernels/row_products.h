// Elementwise products of rows from several tables. The tables have one width and one accumulator
// type, which is the type of the results. An id that names no row stands for zeros.
// Each function returns false if an id was refused.
#pragma once

#include <span>

#include "kernels/bags.h"

namespace tlo {

struct Factor {
  Table table;
  Indices ids;
};

// Stores one contiguous row for each position of the ids. All factors have equally many.
bool row_products(std::span<const Factor> factors, void* result);

// Stores the dot product of each row of `last` with the product of `factors` for its bag. They have
// one id for every `length` ids of `last`.
bool product_dots(std::span<const Factor> factors, const Factor& last, int64_t length,
                  void* result);

}  // namespace tlo
