#include <array>

#include "kernels/contraction/methods.h"
#include "kernels/contraction/parts.h"
#include "simd/shuffle.h"

namespace tlo {
namespace {

constexpr int kMostTerms = 16;

// The kept axes, as a batch of blocks that are contiguous in the result and small in the operands.
struct Blocks {
  Blocks(const Contraction& problem, int block_rank) : batch(problem.kept) {
    batch.follow(kResult);
    if (block_rank >= batch.rank()) return;
    for (int at = batch.rank() - block_rank; at < batch.rank();) block.append(batch.remove(at));
    const int64_t lanes = problem.lanes();
    if (!block.is_contiguous(kResult) || block.count() > lanes) return;
    Offsets last{};
    for (const Axis& axis : block) last = last + axis.strides * (axis.size - 1);
    for (const Axis& axis : problem.summed) last = last + axis.strides * (axis.size - 1);
    const Offsets step = batch.inner().strides;
    const auto fit = [&](int64_t count) {
      const Offsets end = last + step * (count - 1);
      return std::max({end[0], end[1], end[2]}) < 2 * lanes && end[kResult] < lanes;
    };
    const int64_t most = step[kResult] == block.count() ? batch.inner().size : 1;
    while (together < most && fit(together + 1)) ++together;
    span = last + Offsets{1, 1, 1, 1};
  }

  Nest batch, block;
  Offsets span{};        // How far one block reaches in each tensor.
  int64_t together = 0;  // Blocks in a vector of the result, or 0 if not even one fits.
};

// For each term of the sums and each operand, which element of the operand each lane takes.
template <class T>
struct Picks {
  Picks(const Contraction& problem, const Blocks& blocks) {
    Nest lanes;
    lanes.append({blocks.together, blocks.batch.inner().strides});
    for (const Axis& axis : blocks.block) lanes.append(axis);
    for (int operand = 0; operand < problem.operand_count; ++operand) {
      int64_t by_lane[kLanesFor<T>] = {}, by_term[kMostTerms];
      lanes.list_offsets(operand, 0, lanes.count(), by_lane);
      problem.summed.list_offsets(operand, 0, problem.summed.count(), by_term);
      LaneNumbers<Acc<T>> first{};
      for (int lane = 0; lane < kLanesFor<T>; ++lane) first[lane] = by_lane[lane];
      for (int term = 0; term < problem.summed.count(); ++term)
        of[term][operand] = first + int(by_term[term]);
    }
  }

  LaneNumbers<Acc<T>> of[kMostTerms][kMaxOperands];
};

// Computes `vectors` vectors of the result from `at` on, each of `count` blocks.
template <class T, int Operands>
void shuffle_blocks(const Contraction& problem, const Blocks& blocks, const Picks<T>& picks,
                    Offsets at, int64_t count, int64_t vectors) {
  constexpr int64_t kWide = kLanesFor<T>;
  const Offsets step = blocks.batch.inner().strides * count;
  const Offsets span = blocks.span + blocks.batch.inner().strides * (count - 1);
  const auto low = [&](int tensor) { return FirstLanes<T>(std::min(span[tensor], kWide)); };
  const auto high = [&](int tensor) {
    return FirstLanes<T>(std::max<int64_t>(span[tensor] - kWide, 0));
  };
  const FirstLanes<T> lows[] = {low(0), low(1), low(2), low(kResult)},
                      highs[] = {high(0), high(1), high(2)};
  const int terms = problem.summed.count();
  for (; vectors > 0; --vectors, at = at + step) {
    Lanes<T> values[Operands][2];
#pragma GCC unroll 3
    for (int operand = 0; operand < Operands; ++operand) {
      const T* const from = static_cast<const T*>(problem.operands[operand]) + at[operand];
      values[operand][0] = lows[operand].load(from);
      values[operand][1] = span[operand] > kWide ? highs[operand].load(from + kWide) : Lanes<T>{};
    }
    const auto product = [&](int term) TLO_INLINE_LAMBDA {
      Lanes<T> result = pick_lanes(values[0][0], values[0][1], picks.of[term][0]);
#pragma GCC unroll 2
      for (int operand = 1; operand < Operands; ++operand) {
        result *= pick_lanes(values[operand][0], values[operand][1], picks.of[term][operand]);
      }
      return result;
    };
    Lanes<T> sum = product(0);
#pragma GCC unroll 1
    for (int term = 1; term < terms; ++term) sum += product(term);
    lows[kResult].store(static_cast<T*>(problem.result) + at[kResult], sum);
  }
}

}  // namespace

double cost_of_shuffles(const Contraction& problem, int block_rank) {
  if (!kPicksLanes || problem.summed.count() > kMostTerms || problem.kept.count() < 64)
    return kUnfit;
  const Blocks blocks(problem, block_rank);
  if (blocks.together == 0) return kUnfit;
  const int64_t run = blocks.batch.inner().size;
  const double vector = 2 + problem.operand_count * (1 + 0.5 * problem.summed.count());
  return 300 + blocks.batch.count() / run * (40 + divide_up(run, blocks.together) * vector);
}

void contract_by_shuffles(Contraction& problem, int block_rank) {
  const Blocks blocks(problem, block_rank);
  const int64_t together = blocks.together;
  dispatch(problem.type, [&]<class T> {
    const Picks<T> picks(problem, blocks);
    const auto run = std::array{shuffle_blocks<T, 1>, shuffle_blocks<T, 2>,
                                shuffle_blocks<T, 3>}[problem.operand_count - 1];
    const auto run_tasks = [&](int64_t first, int64_t end, const Part&) {
      blocks.batch.for_each_run(first, end, [&](const Offsets& at, int64_t length) {
        const int64_t rest = length % together;
        run(problem, blocks, picks, at, together, length / together);
        if (rest > 0)
          run(problem, blocks, picks, at + blocks.batch.inner().strides * (length - rest), rest, 1);
      });
    };
    run_in_parts(problem, {problem.summed.count(), 1}, blocks.batch.count(),
                 cost_of_shuffles(problem, block_rank), run_tasks);
  });
}

}  // namespace tlo
