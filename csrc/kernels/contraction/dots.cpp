#include "kernels/contraction/methods.h"
#include "kernels/contraction/parts.h"
#include "kernels/contraction/product.h"

namespace tlo {
namespace {

constexpr int64_t kShortestPart = 4096;
// What one lane of an accumulator may add up, whatever the width of the vectors.
constexpr int64_t kMostTerms = 256;
constexpr int kChains = 4;

template <class T, class Line>
  requires Line::kIsStrided
TLO_INLINE Vec<Acc<T>, 1> sum_along(const Line& line, int64_t length) {
  return Vec<Acc<T>, 1>{line.sum_one_by_one(length)};
}

template <class T, class Line>
TLO_INLINE Lanes<T> sum_along(const Line& line, int64_t length) {
  constexpr int kWide = kLanesFor<T>;
  const int64_t last = (length - 1) & -kWide;
  Lanes<T> total = line.first(last, FirstLanes<T>(length - last));
  int64_t at = 0;
  if (last >= kChains * kWide) {
    Lanes<T> sums[kChains] = {total};
    for (; at + kChains * kWide <= last; at += kChains * kWide) {
#pragma GCC unroll 4
      for (int which = 0; which < kChains; ++which) sums[which] += line.whole(at + which * kWide);
    }
    total = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
#pragma GCC unroll 1
  for (; at < last; at += kWide) total += line.whole(at);
  return total;
}

template <class Product>
void dots(const Contraction& problem, int64_t first, int64_t last, const Part& part) {
  using T = typename Product::Element;
  const Product product(problem, problem.summed.inner());
  const Sink<T> sink(problem, part);
  const Nest::Cursor start(problem.summed, part.begin);
  if (const int64_t length = part.end - part.begin; length <= start.left_in_run()) {
    const Offsets skipped = start.offsets();
    problem.kept.for_each(first, last, [&](const Offsets& at) TLO_INLINE_LAMBDA {
      sink.put(at[kResult], sum_lanes(sum_along<T>(product.line(at + skipped), length)));
    });
    return;
  }
  problem.kept.for_each(first, last, [&](const Offsets& at) TLO_INLINE_LAMBDA {
    decltype(sum_along<T>(product.line(at), 0)) total{};
    problem.summed.for_each_run(part.begin, part.end,
                                [&](const Offsets& run, int64_t length) TLO_INLINE_LAMBDA {
                                  total += sum_along<T>(product.line(at + run), length);
                                });
    sink.put(at[kResult], sum_lanes(total));
  });
}

// Sums of one operand along one strided axis. Several at a time keep more loads in flight.
template <class T>
void traces(const Contraction& problem, int64_t first, int64_t last, const Part& part) {
  const Sink<T> sink(problem, part);
  const int64_t stride = problem.summed.inner().strides[0], terms = part.end - part.begin;
  const Offsets step = problem.kept.inner().strides;
  const T* const data = static_cast<const T*>(problem.operands[0]) + part.begin * stride;
  const auto add_up = [&]<int N>(const Offsets& at) TLO_INLINE_LAMBDA {
    Acc<T> sums[N] = {};
    const T* from = data + at[0];
#pragma GCC unroll 1
    for (int64_t left = terms; left > 0; --left, from += stride) {
      for (int which = 0; which < N; ++which) sums[which] += load<1>(from + which * step[0])[0];
    }
    for (int which = 0; which < N; ++which)
      sink.put(at[kResult] + which * step[kResult], sums[which]);
  };
  problem.kept.for_each_run(first, last, [&](Offsets at, int64_t length) TLO_INLINE_LAMBDA {
    for (; length >= 4; length -= 4, at = at + step * 4) add_up.template operator()<4>(at);
    for (; length > 0; --length, at = at + step) add_up.template operator()<1>(at);
  });
}

}  // namespace

double cost_of_dots(const Contraction& problem, int along) {
  const Axis& axis = problem.summed.begin()[along];
  const double runs = problem.summed.count() / axis.size;
  const double line = count_vectors(problem, axis) > 0
                          ? cost_of_line(problem, axis)
                          : 1.0 * axis.size * problem.operand_count + 4;
  return problem.kept.count() * (runs * (line + 3) + 2);
}

void contract_by_dots(Contraction& problem, int along) {
  const double cycles = cost_of_dots(problem, along);
  Axis axis = problem.summed.remove(along);
  put_vectors_first(problem, axis);
  problem.summed.append(axis);
  const bool is_trace =
      problem.operand_count == 1 && problem.summed.rank() == 1 && axis.strides[0] > 1;
  const auto run = dispatch_product(problem, axis, [&]<class Product> {
    return is_trace ? &traces<typename Product::Element> : &dots<Product>;
  });
  const int64_t tasks = problem.kept.count();
  const int64_t lanes = count_vectors(problem, axis) > 0 ? kChains * problem.lanes() : 1;
  const int64_t longest = kMostTerms * std::min(axis.size, lanes);
  run_in_parts(problem, split_sums(problem, problem.summed.count(), tasks, kShortestPart, longest),
               tasks, cycles, [&](int64_t first, int64_t last, const Part& part) {
                 run(problem, first, last, part);
               });
}

}  // namespace tlo
