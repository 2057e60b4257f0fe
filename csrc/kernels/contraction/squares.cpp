#include "kernels/contraction/methods.h"
#include "kernels/contraction/pack.h"
#include "kernels/contraction/parts.h"

namespace tlo {
namespace {

constexpr int64_t kSide = 32;
constexpr int64_t kFewestInPart = 32;

// One of the two axes of a square, cut into pieces of kSide.
struct Side {
  Axis axis{1, {}};
  bool is_summed = false;

  int64_t pieces() const { return (axis.size + kSide - 1) / kSide; }
  int64_t kept_pieces() const { return is_summed ? 1 : pieces(); }
  int64_t summed_pieces() const { return is_summed ? pieces() : 1; }
};

// `across` is contiguous in tensor `leader`, and `down` in an operand that is strided across.
struct Squares {
  Squares(const Contraction& problem, int leader) : kept(problem.kept), summed(problem.summed) {
    across = take_contiguous(leader);
    for (int at = 0; at < problem.operand_count && down.axis.size == 1; ++at) {
      if (across.axis.strides[at] > 1) down = take_contiguous(at);
    }
  }

  Side take_contiguous(int tensor) {
    for (Nest* nest : {&kept, &summed}) {
      for (int at = 0; at < nest->rank(); ++at) {
        if (nest->begin()[at].strides[tensor] == 1) return {nest->remove(at), nest == &summed};
      }
    }
    return {};
  }

  int64_t tasks() const { return kept.count() * down.kept_pieces() * across.kept_pieces(); }
  int64_t per_task() const {
    return summed.count() * down.summed_pieces() * across.summed_pieces();
  }

  Nest kept, summed;
  Side across, down;
};

template <class T>
class Worker {
 public:
  Worker(const Contraction& problem, const Squares& squares)
      : problem_(problem), squares_(squares) {
    for (int operand = 0; operand < problem.operand_count; ++operand) {
      for (int at = 0; at < kSide; ++at) {
        rows_[operand][at] = at * squares.down.axis.strides[operand];
        columns_[operand][at] = at * squares.across.axis.strides[operand];
      }
    }
  }

  void run(int64_t first_task, int64_t end_task, const Part& part) {
    const auto& [kept, summed, across, down] = squares_;
    if (across.kept_pieces() * down.kept_pieces() == 1) {
      return kept.for_each(first_task, end_task,
                           [&](const Offsets& start) { run(start, 0, 0, part); });
    }
    for (int64_t task = first_task; task < end_task; ++task) {
      int64_t rest = task;
      const int64_t column = take_piece(rest, across.kept_pieces());
      const int64_t row = take_piece(rest, down.kept_pieces());
      run(Nest::Cursor(kept, rest).offsets(), row, column, part);
    }
  }

 private:
  using Sum = Acc<T>;
  static constexpr int kWide = kLanesFor<T>;
  using Square = Lanes<T>[kSide][kSide / kWide];

  bool has_sums() const { return problem_.summed.rank() > 0; }

  // Where the piece starts that the lowest digit of `number`, in base `pieces`, names.
  static int64_t take_piece(int64_t& number, int64_t pieces) {
    return pieces == 1 ? 0 : std::exchange(number, number / pieces) % pieces * kSide;
  }

  // Computes the square of the result that starts at this row and column.
  void run(const Offsets& start, int64_t row, int64_t column, const Part& part) {
    const auto& [kept, summed, across, down] = squares_;
    for (int64_t term = part.begin; term < part.end; ++term) {
      int64_t rest = term;
      const int64_t j = column + take_piece(rest, across.summed_pieces());
      const int64_t i = row + take_piece(rest, down.summed_pieces());
      height_ = std::min(kSide, down.axis.size - i), width_ = std::min(kSide, across.axis.size - j);
      const Offsets plane = rest > 0 ? start + Nest::Cursor(summed, rest).offsets() : start;
      multiply(plane + down.axis.strides * i + across.axis.strides * j);
      if (!has_sums()) break;
      if (term == part.begin)
        down.is_summed ? std::memset(sums_, 0, sizeof sums_[0])
                       : std::memset(sums_, 0, sizeof sums_);
      add_to_sums();
    }
    write(Sink<T>(problem_, part), start[kResult] + row * down.axis.strides[kResult] +
                                       column * across.axis.strides[kResult]);
  }

  void multiply(const Offsets& at) {
    const Offsets &across = squares_.across.axis.strides, &down = squares_.down.axis.strides;
    for (int operand = 0; operand < problem_.operand_count; ++operand) {
      const T* const from = static_cast<const T*>(problem_.operands[operand]) + at[operand];
      pack(from, {rows_[operand], height_, down[operand] == 1},
           {columns_[operand], width_, across[operand] == 1},
           reinterpret_cast<Sum*>(operand == 0 ? product_ : factor_), kSide);
      for (int64_t i = 0, height = operand > 0 ? height_ : 0; i < height; ++i) {
#pragma GCC unroll 4
        for (int j = 0; j < kSide / kWide; ++j) product_[i][j] *= factor_[i][j];
      }
    }
  }

  void add_to_sums() {
    for (int64_t j = 0; j * kWide < width_; ++j) {
      const FirstLanes<T> lanes(std::min<int64_t>(width_ - j * kWide, kWide));
      const int64_t place = squares_.across.is_summed ? 0 : j;
      if (squares_.down.is_summed) {
        Lanes<T> column{};
        for (int64_t i = 0; i < height_; ++i) column += product_[i][j];
        sums_[0][place] += lanes.keep(column);
      } else {
        for (int64_t i = 0; i < height_; ++i) sums_[i][place] += lanes.keep(product_[i][j]);
      }
    }
  }

  void write(const Sink<T>& sink, int64_t offset) const {
    const auto& [kept, summed, across, down] = squares_;
    for (int64_t i = 0; i < (down.is_summed ? 1 : height_);
         ++i, offset += down.axis.strides[kResult]) {
      const Lanes<T>* const row = has_sums() ? sums_[i] : product_[i];
      if (across.is_summed) {
        sink.put(offset, sum_lanes(row[0]));
      } else {
        sink.put_row(offset, across.axis.strides[kResult], reinterpret_cast<const Sum*>(row),
                     width_);
      }
    }
  }

  const Contraction& problem_;
  const Squares& squares_;
  int64_t rows_[kMaxOperands][kSide], columns_[kMaxOperands][kSide];
  int64_t height_, width_;
  Square product_{}, factor_{}, sums_;
};

}  // namespace

double cost_of_squares(const Contraction& problem, int leader) {
  if (leader != kResult && leader >= problem.operand_count) return kUnfit;
  const Squares squares(problem, leader);
  if (squares.down.axis.size == 1) return kUnfit;
  const Axis &across = squares.across.axis, &down = squares.down.axis;
  double plane = 3.0 * down.size * divide_up(across.size, problem.lanes());
  for (int at = 0; at < problem.operand_count; ++at) {
    plane += cost_of_pack({nullptr, down.size, down.strides[at] == 1},
                          {nullptr, across.size, across.strides[at] <= 1}, problem.lanes());
  }
  const double scattered = across.strides[kResult] == 1 ? 0 : 2.0 * problem.kept.count();
  return 300 + plane * squares.kept.count() * squares.summed.count() +
         80.0 * squares.tasks() * squares.per_task() + scattered;
}

void contract_by_squares(Contraction& problem, int leader) {
  const Squares squares(problem, leader);
  const int64_t tasks = squares.tasks();
  const Split split =
      split_sums(problem, squares.per_task(), tasks, kFewestInPart, 2 * kFewestInPart);
  run_in_parts(problem, split, tasks, cost_of_squares(problem, leader),
               [&](int64_t first, int64_t end, const Part& part) {
                 dispatch(problem.type,
                          [&]<class T> { Worker<T>(problem, squares).run(first, end, part); });
               });
}

}  // namespace tlo
