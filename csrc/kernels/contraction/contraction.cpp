#include "kernels/contraction/methods.h"

namespace tlo {

int Contraction::largest_tensor() const {
  int largest = kResult;
  int64_t most = kept.count();
  for (int operand = 0; operand < operand_count; ++operand) {
    const int64_t count = kept.count_in(operand) * summed.count_in(operand);
    if (count > most) largest = operand, most = count;
  }
  return largest;
}

void contract(Contraction& problem) {
  const int largest = problem.largest_tensor();
  problem.kept.follow(largest);
  problem.summed.follow(largest == kResult ? 0 : largest);

  double least = kUnfit;
  void (*method)(Contraction&, int) = contract_by_rows;
  int chosen = -1;
  const auto consider = [&](auto cost_of, auto run, int variants) {
    for (int variant = variants - 1; variant >= 0; --variant) {
      const double cost = cost_of(problem, variant);
      if (cost < least) least = cost, method = run, chosen = variant;
    }
  };
  consider(cost_of_rows, contract_by_rows, problem.kept.rank());
  consider(cost_of_dots, contract_by_dots, problem.summed.rank());
  if (problem.operand_count == 2) consider(cost_of_tiles, contract_by_tiles, 2);
  if (problem.operand_count == 2) consider(cost_of_stacks, contract_by_stacks, 1);
  consider(cost_of_squares, contract_by_squares, kResult + 1);
  consider(cost_of_shuffles, contract_by_shuffles, problem.kept.rank());
  consider(cost_of_windows, contract_by_windows, problem.kept.rank());
  method(problem, chosen);
}

}  // namespace tlo
