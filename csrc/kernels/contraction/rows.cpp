#include "kernels/contraction/methods.h"
#include "kernels/contraction/parts.h"
#include "kernels/contraction/product.h"
#include "runtime/memory.h"

namespace tlo {
namespace {

constexpr int64_t kWidestStrip = 2048;  // Of sums, which wait in the first-level cache.
// Gathered lines must stay in the cache until the next rows have used them too.
constexpr int64_t kGatheredStrip = 64;
constexpr int64_t kShortestPart = 128, kLongestPart = 4096;
constexpr int kBlockVectors = 4;

// Some columns of some rows of the result. `rows` are the kept axes but `along`.
struct Strip {
  const Contraction& problem;
  const Nest& rows;
  const Axis& along;
  int64_t first_row, end_row, column, width;
};

template <class Product>
void store_products(const Strip& strip, const Part&) {
  using T = typename Product::Element;
  constexpr int kWide = kLanesFor<T>;
  const Product product(strip.problem, strip.along);
  const Offsets skipped = strip.along.strides * strip.column;
  const int64_t width = strip.width, last = (width - 1) & -kWide;
  const FirstLanes<T> rest(width - last);
  const ResultPrefetcher prefetch_result;
  T* const result = static_cast<T*>(strip.problem.result) + skipped[kResult];
  strip.rows.for_each(strip.first_row, strip.end_row, [&](const Offsets& row) TLO_INLINE_LAMBDA {
    const auto line = product.line(row + skipped);
    T* const to = result + row[kResult];
    for (int64_t at = 0; at < last; at += kWide) {
      prefetch_result(to + at);
      store<kWide>(to + at, line.whole(at));
    }
    prefetch_result(to + last);
    if (last > 0) {  // Writing some lanes twice is quicker than masking them.
      store<kWide>(to + width - kWide, line.whole(width - kWide));
    } else {
      rest.store(to, line.first(0, rest));
    }
  });
}

// Adds `count` lines, each `step` after the last, to `sums`. With `starts`, it overwrites them.
template <class Product, class T = typename Product::Element>
TLO_INLINE void add_lines(const Product& product, const Offsets& first, const Offsets& step,
                          int64_t count, int64_t width, bool starts, Lanes<T>* sums) {
  constexpr int kWide = kLanesFor<T>;
  int64_t at = 0;
  for (; at + kBlockVectors * kWide <= width; at += kBlockVectors * kWide) {
    Lanes<T> block[kBlockVectors] = {};
    Offsets offsets = first;
    for (int64_t left = count; left > 0; --left, offsets = offsets + step) {
      const auto line = product.line(offsets);
#pragma GCC unroll 4
      for (int which = 0; which < kBlockVectors; ++which)
        block[which] += line.whole(at + which * kWide);
    }
#pragma GCC unroll 4
    for (const Lanes<T>& sum : block) *sums = starts ? sum : *sums + sum, ++sums;
  }
  for (; at < width; at += kWide, ++sums) {
    const FirstLanes<T> lanes(std::min<int64_t>(width - at, kWide));
    Lanes<T> sum{};
    Offsets offsets = first;
    for (int64_t left = count; left > 0; --left, offsets = offsets + step) {
      sum += product.line(offsets).first(at, lanes);
    }
    *sums = starts ? sum : *sums + sum;
  }
}

template <class Product>
void store_sums(const Strip& strip, const Part& part) {
  using T = typename Product::Element;
  const Product product(strip.problem, strip.along);
  const Sink<T> sink(strip.problem, part);
  const Nest& summed = strip.problem.summed;
  const Offsets skipped = strip.along.strides * strip.column, step = summed.inner().strides;
  // Wide lines are read only a few at a time, so that the prefetcher can follow each.
  const int64_t together = strip.width > kBlockVectors * kLanesFor<T> ? 8 : 32;
  Lanes<T> sums[kWidestStrip / kLanesFor<T>];
  strip.rows.for_each(strip.first_row, strip.end_row, [&](const Offsets& row) TLO_INLINE_LAMBDA {
    const Offsets start = row + skipped;
    bool starts = true;
    summed.for_each_run(part.begin, part.end,
                        [&](const Offsets& run, int64_t length) TLO_INLINE_LAMBDA {
                          for (int64_t done = 0; done < length; done += together, starts = false) {
                            add_lines(product, start + run + step * done, step,
                                      std::min(together, length - done), strip.width, starts, sums);
                          }
                        });
    sink.put_row(start[kResult], strip.along.strides[kResult],
                 reinterpret_cast<const Acc<T>*>(sums), strip.width);
  });
}

bool only_multiplies(const Contraction& problem, const Axis& along) {
  return problem.summed.rank() == 0 && along.strides[kResult] == 1;
}

}  // namespace

double cost_of_rows(const Contraction& problem, int along) {
  const Axis axis = along < 0 ? Axis{1, {}} : problem.kept.begin()[along];
  const double lines = problem.summed.count() * (cost_of_line(problem, axis) + 1);
  const double stores = axis.strides[kResult] == 1 ? axis.size / problem.lanes() : 2 * axis.size;
  const double start = only_multiplies(problem, axis) ? 2 : 25;
  return problem.kept.count() / axis.size * (start + lines + stores);
}

void contract_by_rows(Contraction& problem, int along) {
  const double cycles = cost_of_rows(problem, along);
  Nest rows = problem.kept;
  Axis axis = along < 0 ? Axis{1, {}} : rows.remove(along);
  const Offsets before = axis.strides;
  put_vectors_first(problem, axis);
  if (along >= 0 && axis.strides != before) (rows = problem.kept).remove(along);
  const auto run = dispatch_product(problem, axis, [&]<class Product> {
    return only_multiplies(problem, axis) ? &store_products<Product> : &store_sums<Product>;
  });

  const bool is_strided = count_vectors(problem, axis) == 0 || axis.strides[kResult] != 1;
  const int64_t widest = only_multiplies(problem, axis) ? 8 * kWidestStrip : kWidestStrip;
  const int64_t strips = divide_up(axis.size, is_strided ? kGatheredStrip : widest);
  const int64_t width = divide_up(divide_up(axis.size, strips), kGatheredStrip) * kGatheredStrip;
  const int64_t tasks = rows.count() * divide_up(axis.size, width);
  const auto run_tasks = [&](int64_t task, int64_t end, const Part& part) {
    const auto run_strip = [&](int64_t first_row, int64_t end_row, int64_t column) {
      run({problem, rows, axis, first_row, end_row, column, std::min(width, axis.size - column)},
          part);
    };
    if (strips == 1) return run_strip(task, end, 0);
    while (task < end && is_strided) {  // Down the rows of one strip, then the next strip.
      const int64_t row = task % rows.count(), count = std::min(rows.count() - row, end - task);
      run_strip(row, row + count, task / rows.count() * width);
      task += count;
    }
    for (const int64_t across = tasks / rows.count(); task < end; ++task) {
      run_strip(task / across, task / across + 1, task % across * width);
    }
  };
  run_in_parts(problem,
               split_sums(problem, problem.summed.count(), tasks, kShortestPart, kLongestPart),
               tasks, cycles, run_tasks);
}

}  // namespace tlo
