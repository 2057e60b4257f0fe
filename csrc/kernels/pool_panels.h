// The inner loop of pooling: some bags' sums, a panel of columns at a time, in registers.
#pragma once

#include "kernels/bags.h"

namespace tlo {

// Both kinds of entries go on past their bags for as far as the reader prefetches.
template <class Value>
struct ResolvedEntries {
  const int64_t* starts;
  const int64_t* offsets;
  const Value* weights;
  const int32_t* counts;  // What each mean divides by.

  int64_t start(int64_t bag) const { return starts[bag]; }
  int64_t count(int64_t bag) const { return counts[bag]; }
  uint64_t id(int64_t entry) const { return offsets[entry]; }
  bool is_row(uint64_t) const { return true; }
  uint64_t offset(uint64_t id) const { return id; }
  Value weight(int64_t entry) const { return weights[entry]; }
};

// The caller's own ids, without weights.
template <class Index>
struct PlainEntries : Segments {
  const Index* ids;
  uint64_t rows, stride;

  int64_t count(int64_t bag) const { return start(bag + 1) - start(bag); }
  uint64_t id(int64_t entry) const { return ids[entry]; }
  bool is_row(uint64_t id) const { return id < rows; }
  uint64_t offset(uint64_t id) const { return id * stride; }
  int weight(int64_t) const { return 1; }
};

// Where consecutive bags' rows go: in the accumulator type, or rounded to the table's.
struct Destination {
  void* rows;
  bool is_rounded = false;
  bool is_mean = false;
};

namespace detail {

// The most registers of N lanes that a panel takes.
template <int N, class Reader>
inline constexpr int kMostInPanel =
    N < kLanes<typename Reader::Value>
        ? 2
        : std::min(kVectorBytes == 64 ? 16 : 8, Reader::kMostVectors);

// GCC would keep a sum of one lane in memory, which makes each addition several times as slow.
template <class V>
TLO_INLINE auto for_register(V lanes) {
  if constexpr (kLanesOf<V> == 1) {
    return lanes[0];
  } else {
    return lanes;
  }
}

// Stores K vectors, of which the last ends at `columns`.
template <int N, int K, class T, class V>
TLO_INLINE void store_panel(T* panel, int64_t columns, const V (&totals)[K]) {
  using Lanes = Vec<Acc<T>, N>;
  panel = opaque(panel);
#pragma GCC unroll 16
  for (int k = 0; k < K - 1; ++k) store<N>(panel + k * N, Lanes{totals[k]});
  store<N>(panel + columns - N, Lanes{totals[K - 1]});
}

// A panel is K registers of N lanes. The last panel of a row, or the last register of a lone panel,
// may overlap the one before it, so no width needs masks or a scalar tail.
template <int N, int K, class Reader, class Entries>
__attribute__((noinline)) bool sum_panels(const Reader reader, const Entries entries, int64_t first,
                                          int64_t end, int64_t width, const Destination to) {
  using Value = typename Reader::Value;
  using Stored = typename Reader::Stored;
  constexpr bool kIsLone = 2 * K <= kMostInPanel<N, Reader>;
  const int64_t columns = kIsLone ? width : std::min<int64_t>(N * K, width);
  for (int64_t bag = first, at = 0; bag < end; ++bag, at += width) {
    const int64_t start = entries.start(bag), stop = entries.start(bag + 1);
    for (int64_t column = 0;; column = std::min(column + columns, width - columns)) {
      decltype(for_register(Vec<Value, N>{})) totals[K] = {};
      for (int64_t entry = start; entry < stop; ++entry) {
        const uint64_t id = entries.id(entry), later = entries.id(entry + reader.ahead);
        if (!entries.is_row(id)) [[unlikely]]
          return false;
        reader.template prefetch_columns<N * K>(entries.offset(later), column, columns);
        const int64_t offset = entries.offset(id);
        const Value weight = entries.weight(entry);
#pragma GCC unroll 16
        for (int k = 0; k < K - 1; ++k) {
          totals[k] += for_register(reader.template read_times<N>(weight, offset, column, k * N));
        }
        totals[K - 1] +=
            for_register(reader.template read_times<N>(weight, offset, column + columns - N, 0));
      }
      if (to.is_mean) {
        const Value count = std::max<int64_t>(entries.count(bag), 1);
#pragma GCC unroll 16
        for (int k = 0; k < K; ++k) totals[k] /= count;
      }
      if (!std::is_same_v<Stored, Value> && to.is_rounded) {
        store_panel<N>(static_cast<Stored*>(to.rows) + at + column, columns, totals);
      } else {
        store_panel<N>(static_cast<Value*>(to.rows) + at + column, columns, totals);
      }
      if (kIsLone || column == width - columns) break;
    }
  }
  return true;
}

// Calls body<K>() for K = count.
template <int kMost, class Body>
TLO_INLINE bool with_count(int64_t count, Body&& body) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_count<kMost - 1>(count, body);
  }
  return body.template operator()<kMost>();
}

}  // namespace detail

// Sums bags [first, end) in vectors of N lanes, which a row must fill. Returns false, with only
// some sums stored, if an id names no row.
template <int N, class Reader, class Entries>
bool sum_bags(const Reader& reader, const Entries& entries, int64_t first, int64_t end,
              int64_t width, const Destination& to) {
  using namespace detail;
  constexpr int kMost = kMostInPanel<N, Reader>;
  const int64_t vectors = divide_up(width, N), panels = divide_up(vectors, kMost);
  return with_count<kMost>(divide_up(vectors, panels), [&]<int K> {
    return sum_panels<N, K>(reader, entries, first, end, width, to);
  });
}

}  // namespace tlo
