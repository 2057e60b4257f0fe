// The ways to compute a contraction. Each has an estimate of its cost, in cycles of one core.
#pragma once

#include <limits>

#include "kernels/contraction/contraction.h"

namespace tlo {

inline constexpr double kUnfit = std::numeric_limits<double>::infinity();

// Lanes run along axis `along` of `summed`, and are added up for each element of the result.
double cost_of_dots(const Contraction& problem, int along);
void contract_by_dots(Contraction& problem, int along);

// Lanes run along axis `along` of `kept`.
double cost_of_rows(const Contraction& problem, int along);
void contract_by_rows(Contraction& problem, int along);

// A matrix product in tiles of registers. Lanes run along the axes that only operand `right` has.
double cost_of_tiles(const Contraction& problem, int right);
void contract_by_tiles(Contraction& problem, int right);

}  // namespace tlo
