#include <array>

#include "kernels/contraction/methods.h"
#include "kernels/contraction/parts.h"
#include "simd/shuffle.h"

namespace tlo {
namespace {

constexpr int kLargestBlock = 64, kMostTerms = 8, kMostWindows = 192;

// The kept axes, as a batch of blocks that lie end to end in the result. A block is cut into runs,
// each as long as lets one vector of each operand hold the factors of a term.
struct Runs {
  Runs(const Contraction& problem, int block_rank) : batch(problem.kept) {
    batch.follow(kResult);
    if (block_rank >= batch.rank()) return;
    Nest block;
    for (int at = batch.rank() - block_rank; at < batch.rank();) block.append(batch.remove(at));
    const int64_t size = block.count(), lanes = problem.lanes();
    const Offsets step = batch.inner().strides;
    if (size > kLargestBlock || !block.is_contiguous(kResult) || step[kResult] != size) return;

    guarded = divide_up(lanes, size);
    for (int operand = 0; operand < problem.operand_count; ++operand) {
      block.list_offsets(operand, 0, size, offsets[operand]);
      span[operand] = offsets[operand][size - 1] + 1;
      for (const Axis& axis : problem.summed) {
        span[operand] += axis.strides[operand] * (axis.size - 1);
      }
      if (span[operand] >= lanes) continue;
      if (step[operand] == 0) return;
      guarded = std::max(guarded, divide_up(lanes, step[operand]));
    }
    const auto fit = [&](int64_t begin, int64_t end) {
      return std::all_of(offsets, offsets + problem.operand_count, [&](const int64_t* own) {
        const auto [low, high] = std::minmax_element(own + begin, own + end);
        return *high - *low < lanes;
      });
    };
    for (int64_t begin = 0, end; begin < size; starts[++count] = begin = end) {
      for (end = begin + 1; end < std::min(size, begin + lanes) && fit(begin, end + 1);) ++end;
    }
  }

  Nest batch;
  int count = 0;  // 0 if the method does not fit.
  int64_t starts[kLargestBlock + 1] = {0};
  int64_t offsets[kMaxOperands][kLargestBlock];
  Offsets span{};       // How far one block reaches in each operand.
  int64_t guarded = 0;  // Whole vectors could overrun the batch from so many of its last blocks.
};

// For each run, term and operand in turn: where to load a vector, and which lanes to take from it.
template <class T>
struct Windows {
  Windows(const Contraction& problem, const Runs& runs) {
    const int64_t terms = problem.summed.count(), operands = problem.operand_count;
    for (int operand = 0; operand < operands; ++operand) {
      int64_t by_term[kMostTerms];
      problem.summed.list_offsets(operand, 0, terms, by_term);
      const int64_t last_start = std::max<int64_t>(runs.span[operand] - kLanesFor<T>, 0);
      for (int run = 0; run < runs.count; ++run) {
        const int64_t* const own = runs.offsets[operand] + runs.starts[run];
        const int64_t length = runs.starts[run + 1] - runs.starts[run];
        for (int term = 0; term < terms; ++term) {
          const int64_t at = (run * terms + term) * operands + operand;
          starts[at] = std::min(*std::min_element(own, own + length) + by_term[term], last_start);
          orders[at] = lane_order<Acc<T>>([&](int64_t lane) {
            return own[std::min(lane, length - 1)] + by_term[term] - starts[at];
          });
        }
      }
    }
  }

  LaneOrder orders[kMostWindows];
  int64_t starts[kMostWindows];
};

// Unless kGuarded, it writes whole vectors, and leaves the next run to replace the spare lanes.
template <class T, int Operands, bool kGuarded>
void compute_blocks(const Contraction& problem, const Runs& runs, const Windows<T>& windows,
                    Offsets at, int64_t blocks) {
  constexpr int64_t kWide = kLanesFor<T>;
  const Offsets step = runs.batch.inner().strides;
  const int terms = problem.summed.count(), count = runs.count;
  for (; blocks > 0; --blocks, at = at + step) {
    const T* from[Operands];
    for (int operand = 0; operand < Operands; ++operand) {
      from[operand] = static_cast<const T*>(problem.operands[operand]) + at[operand];
    }
    T* const to = static_cast<T*>(problem.result) + at[kResult];
    int64_t next = 0;
    const auto factor = [&](int operand) TLO_INLINE_LAMBDA {
      const T* const window = from[operand] + windows.starts[next];
      const FirstLanes<T> lanes(kGuarded ? std::min(runs.span[operand], kWide) : kWide);
      return reordered(lanes.load(window), windows.orders[next++]);
    };
    const auto product = [&]() TLO_INLINE_LAMBDA {
      Lanes<T> result = factor(0);
#pragma GCC unroll 2
      for (int operand = 1; operand < Operands; ++operand) result *= factor(operand);
      return result;
    };
    for (int run = 0; run < count; ++run) {
      Lanes<T> sum = product();
#pragma GCC unroll 1
      for (int term = 1; term < terms; ++term) sum += product();
      const int64_t start = runs.starts[run];
      FirstLanes<T>(kGuarded ? runs.starts[run + 1] - start : kWide).store(to + start, sum);
    }
  }
}

template <class T, int Operands>
void compute_run(const Contraction& problem, const Runs& runs, const Windows<T>& windows,
                 const Offsets& at, int64_t blocks) {
  const int64_t quick = std::max<int64_t>(blocks - runs.guarded, 0);
  const Offsets rest = at + runs.batch.inner().strides * quick;
  compute_blocks<T, Operands, false>(problem, runs, windows, at, quick);
  compute_blocks<T, Operands, true>(problem, runs, windows, rest, blocks - quick);
}

}  // namespace

double cost_of_windows(const Contraction& problem, int block_rank) {
  const int64_t terms = problem.summed.count();
  if (!kReordersLanes || terms > kMostTerms || problem.kept.count() < 512) return kUnfit;
  const Runs runs(problem, block_rank);
  const int64_t windows = runs.count * terms * problem.operand_count;
  if (windows == 0 || windows > kMostWindows) return kUnfit;
  const double length = runs.batch.inner().size, block = 2 + 2 * runs.count + 1.25 * windows;
  return 300 + 30 * windows +
         runs.batch.count() / length * (40 + (length + 2 * runs.guarded) * block);
}

void contract_by_windows(Contraction& problem, int block_rank) {
  if constexpr (kReordersLanes) {
    const Runs runs(problem, block_rank);
    dispatch(problem.type, [&]<class T> {
      const Windows<T> windows(problem, runs);
      const auto run = std::array{compute_run<T, 1>, compute_run<T, 2>,
                                  compute_run<T, 3>}[problem.operand_count - 1];
      const auto run_tasks = [&](int64_t first, int64_t end, const Part&) {
        runs.batch.for_each_run(first, end, [&](const Offsets& at, int64_t length) {
          run(problem, runs, windows, at, length);
        });
      };
      run_in_parts(problem, {problem.summed.count(), 1}, runs.batch.count(),
                   cost_of_windows(problem, block_rank), run_tasks);
    });
  }
}

}  // namespace tlo
