// Weighted sums of rows. A sum has the same bits at any thread count.
// Each function returns false if an id was refused.
#pragma once

#include "kernels/bags.h"

namespace tlo {

// The sums of bags [first, first + count), in the accumulator type. Where bags are short, they are
// summed only as the sink asks for them, so that their reads overlap with the sink's own.
struct Sums {
  static constexpr int64_t kAhead = 8;

  int64_t first, count, width;
  const void* rows;  // The sums themselves, unless there are `offsets`.
  const int64_t* offsets = nullptr;
  const int64_t* starts = nullptr;
  const void* weights = nullptr;
  void* buffer = nullptr;

  // A sum is `scale` times `row`, which spares a bag of one entry from being copied.
  template <class Value>
  struct Scaled {
    const Value* row;
    Value scale;

    template <int N>
    TLO_INLINE Vec<Value, N> read(int64_t column) const {
      return scale * load<N>(row + column);
    }
  };

  // The sum of bag first + i. It lasts until the next is asked for.
  template <class Value>
  TLO_INLINE Scaled<Value> get(int64_t i) const {
    const Value *const data = static_cast<const Value*>(rows), *const factors =
                                                                   static_cast<const Value*>(
                                                                       weights);
    if (!offsets) return {data + i * width, 1};
    const auto entry = [&](int64_t at) TLO_INLINE_LAMBDA {
      prefetch(data + offsets[at + kAhead], std::min<int64_t>(width * sizeof(Value), 1024));
      return Scaled<Value>{data + offsets[at], factors[at]};
    };
    Value* const total = static_cast<Value*>(buffer);
    if (starts[i] == starts[i + 1]) return {std::fill_n(total, width, 0) - width, 1};
    Scaled<Value> sum = entry(starts[i]);
    for (int64_t at = starts[i] + 1, end = starts[i + 1]; at < end; ++at, sum = {total, 1}) {
      for_each_vector<kLanes<Value>>(
          width, [=, next = entry(at)]<int N>(int64_t column) TLO_INLINE_LAMBDA {
            store<N>(total + column, sum.template read<N>(column) + next.template read<N>(column));
          });
    }
    return sum;
  }
};

// Called from many threads.
using SumSink = FunctionRef<void(Sums)>;

bool pool(const Table& table, const Bags& bags, SumSink sink);

// Stores each sum or mean as a row of `result`: row targets[bag], or row `bag` without targets.
bool pool_into(const Table& table, const Bags& bags, bool mean, const int64_t* targets,
               FloatType result_type, void* result);

// Stores the squared length of each sum, in the accumulator type.
bool pool_squares(const Table& table, const Bags& bags, void* result);

}  // namespace tlo
