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

// A matrix product whose batch axis is the contiguous one, so that lanes run along that.
double cost_of_stacks(const Contraction& problem, int unused);
void contract_by_stacks(Contraction& problem, int unused);

// For operands that are transposed against each other or the result. Squares of them are
// transposed in registers, so that lanes run along the contiguous axis of tensor `leader`.
double cost_of_squares(const Contraction& problem, int leader);
void contract_by_squares(Contraction& problem, int leader);

// For batches of tiny matrices. Lanes cover the last `block_rank` axes of the result, and pick
// their factors from operands that are held whole in registers.
double cost_of_shuffles(const Contraction& problem, int block_rank);
void contract_by_shuffles(Contraction& problem, int block_rank);

// The same for processors that pick from one register only. Each factor is loaded by itself.
double cost_of_windows(const Contraction& problem, int block_rank);
void contract_by_windows(Contraction& problem, int block_rank);

}  // namespace tlo
