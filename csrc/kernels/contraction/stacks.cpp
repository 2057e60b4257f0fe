#include "kernels/contraction/matrices.h"
#include "kernels/contraction/methods.h"
#include "kernels/contraction/pack.h"
#include "kernels/contraction/parts.h"
#include "runtime/memory.h"

namespace tlo {
namespace {

constexpr int64_t kRows = kHasMasks ? 4 : 3, kColumns = kHasMasks ? 6 : 3;
constexpr int64_t kDeepestBlock = 64, kWidestBlock = 8 * kColumns, kLongestPart = 8192;

// Matrices whose last batch axis, `stack`, is contiguous in all three tensors.
struct Stacks : Matrices {
  explicit Stacks(const Contraction& problem) : Matrices(problem, kLeft, kRight) {
    if (batch.inner().strides == Offsets{1, 1, 0, 1}) stack = batch.remove(batch.rank() - 1);
  }

  Axis stack{0, {}};
};

// One thread's work on one part of the sums. An element of a matrix is a vector along the stack.
template <class T>
class Worker {
 public:
  Worker(const Contraction& problem, const Stacks& stacks, const Part& part)
      : problem_(problem),
        stacks_(stacks),
        part_(part),
        result_(Sink<T>(problem, part).result),
        rows_(stacks.rows, kLeft, kResult, kRows),
        columns_(stacks.columns, kRight, kResult, kWidestBlock),
        depths_(stacks.depth, kLeft, kRight, kDeepestBlock) {}

  void run(int64_t task) {
    const int64_t blocks = divide_up(stacks_.columns.count(), kWidestBlock);
    const int64_t vectors = divide_up(stacks_.stack.size, kWide);
    const int64_t column = task % blocks * kWidestBlock, lane = task / blocks % vectors * kWide;
    const Offsets at = Nest::Cursor(stacks_.batch, task / blocks / vectors).offsets() +
                       stacks_.stack.strides * lane;
    lanes_ = std::min(kWide, stacks_.stack.size - lane);
    columns_.move_to(column, std::min(kWidestBlock, stacks_.columns.count() - column));
    for (int64_t k = part_.begin; k < part_.end; k += kDeepestBlock) {
      depths_.move_to(k, std::min(kDeepestBlock, part_.end - k));
      pack_lines(kRight, at, columns_, kColumns, right_.get());
      for (int64_t row = 0; row < stacks_.rows.count(); row += kRows) {
        rows_.move_to(row, std::min(kRows, stacks_.rows.count() - row));
        pack_lines(kLeft, at, rows_, kRows, left_.get());
        for (int64_t j = 0; j < columns_.count(); j += kColumns) multiply(result_ + at[kResult], j);
      }
    }
  }

 private:
  static constexpr int64_t kWide = kLanes<T>;

  // Interleaves `together` lines at a time, and repeats the last line to fill its group.
  void pack_lines(int operand, const Offsets& at, const BlockAxis& lines, int64_t together, T* to) {
    const T* const from = static_cast<const T*>(problem_.operands[operand]) + at[operand];
    const int64_t first_lane = 0;
    for (int64_t line = 0; line < divide_up(lines.count(), together) * together; ++line) {
      const int64_t place = line / together * together * depths_.count() + line % together;
      pack(from + lines.in(operand).offsets[std::min(line, lines.count() - 1)], depths_.in(operand),
           {&first_lane, lanes_, true}, to + place * kWide, together * kWide);
    }
  }

  void multiply(T* result, int64_t column) const {
    const T *left = left_.get(), *right = &right_[column * depths_.count() * kWide];
    Vec<T> sums[kRows][kColumns] = {};
#pragma GCC unroll 1
    for (int64_t k = depths_.count(); k > 0;
         --k, left += kRows * kWide, right += kColumns * kWide) {
#pragma GCC unroll 8
      for (int j = 0; j < kColumns; ++j) {
#pragma GCC unroll 8
        for (int i = 0; i < kRows; ++i)
          sums[i][j] += load<kWide>(left + i * kWide) * load<kWide>(right + j * kWide);
      }
    }
    const FirstLanes<T> lanes(lanes_);
    const Places rows = rows_.in(kResult), columns = columns_.in(kResult);
    const bool adds = depths_.begin() > part_.begin;
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 8
      for (int j = 0; j < kColumns; ++j) {
        if (i >= rows.count || column + j >= columns.count) continue;
        T* const to = result + rows.offsets[i] + columns.offsets[column + j];
        lanes.store(to, adds ? lanes.load(to) + sums[i][j] : sums[i][j]);
      }
    }
  }

  const Contraction& problem_;
  const Stacks& stacks_;
  const Part& part_;
  T* const result_;
  BlockAxis rows_, columns_, depths_;
  const Buffer<T> left_{kRows * kDeepestBlock * kWide},
      right_{kWidestBlock * kDeepestBlock * kWide};
  int64_t lanes_ = 0;
};

}  // namespace

double cost_of_stacks(const Contraction& problem, int) {
  const Stacks stacks(problem);
  if (stacks.stack.size == 0 || problem.type != accumulator_of(problem.type)) return kUnfit;
  const double vectors = stacks.batch.count() * divide_up(stacks.stack.size, problem.lanes());
  const double height = divide_up(stacks.rows.count(), kRows) * kRows,
               width = divide_up(stacks.columns.count(), kColumns) * kColumns;
  return 1000 + vectors * (stacks.depth.count() * (0.7 * height * width + 2 * (height + width)) +
                           4 * height * width + 30 * (height + width));
}

void contract_by_stacks(Contraction& problem, int) {
  const Stacks stacks(problem);
  const int64_t tasks = stacks.batch.count() * divide_up(stacks.stack.size, problem.lanes()) *
                        divide_up(stacks.columns.count(), kWidestBlock);
  const Split split =
      split_sums(problem, stacks.depth.count(), tasks, 4 * kDeepestBlock, kLongestPart);
  run_in_parts(problem, split, tasks, cost_of_stacks(problem, 0),
               [&](int64_t first, int64_t end, const Part& part) {
                 dispatch(problem.type, [&]<class T> {
                   Worker<Acc<T>> worker(problem, stacks, part);
                   for (int64_t task = first; task < end; ++task) worker.run(task);
                 });
               });
}

}  // namespace tlo
