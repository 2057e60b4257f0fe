#include "kernels/pool_max.h"

#include <limits>

#include "runtime/memory.h"

namespace tlo {
namespace {

template <bool kWinners, class Reader>
bool max_of_range(const Table& table, const Reader& reader, const Bags& bags, int64_t begin,
                  int64_t end, char* result, int64_t* winners) {
  using Value = typename Reader::Value;
  using Place = std::conditional_t<sizeof(Value) == 8, int64_t, int32_t>;
  const int64_t width = table.width, row_bytes = width * size_of(table.type);
  const Segments& segments = bags.segments;
  const Buffer<Value> best_buffer(width);
  const Buffer<Place> place_buffer(width);
  Value* const best = best_buffer.get();
  Place* const places = place_buffer.get();  // Within the bag, so that they fit beside the values.
  const auto* weights = static_cast<const Value*>(bags.weights);

  int64_t open = begin - 1;  // The bag whose maximum `best` holds.
  const auto move_on_to = [&](int64_t bag) {
    if (open >= begin) {
      dispatch(table.type, [&]<class T> {
        if constexpr (std::is_same_v<Acc<T>, Value>) {
          convert(best, reinterpret_cast<T*>(result + open * row_bytes), width);
        }
      });
      for (int64_t at = 0, start = segments.start(open); kWinners && at < width; ++at) {
        winners[open * width + at] = start + places[at];
      }
    }
    if (bag > open + 1) {
      std::memset(result + (open + 1) * row_bytes, 0, (bag - open - 1) * row_bytes);
      if (kWinners) std::fill(winners + (open + 1) * width, winners + bag * width, -1);
    }
    open = bag;
  };

  const auto visit = [&](int64_t bag, int64_t entry, int64_t offset) TLO_INLINE_LAMBDA {
    if (offset == kPadding) return;
    const Place place = entry - segments.start(bag);
    if (bag != open) {
      move_on_to(bag);
      std::fill_n(best, width, -std::numeric_limits<Value>::infinity());
      if (kWinners) std::fill_n(places, width, place);
    }
    const Value weight = weights ? weights[entry] : 1;
    reader.for_each_column(width, [&]<int N>(int64_t at) TLO_INLINE_LAMBDA {
      const auto old = load<N>(best + at);
      const auto value =
          offset < 0 ? Vec<Value, N>{} : weight * reader.template read<N>(offset, at);
      // A NaN beats every number and is never beaten.
      const auto challenger = old == old ? value : old;
      store<N>(best + at, value <= old ? old : challenger);
      if constexpr (kWinners) {
        const auto kept = load_bits<Vec<Place, N>>(places + at);
        const auto challenger_place = old == old ? splat<N>(place) : kept;
        store_bits(places + at, value <= old ? kept : challenger_place);
      }
    });
  };
  const bool accepted =
      for_each_entry(table, reader, bags, segments.start(begin), segments.start(end), visit);
  move_on_to(end);
  return accepted;
}

}  // namespace

bool pool_max(const Table& table, const Bags& bags, void* result, int64_t* winners) {
  if (table.width == 0 || bags.segments.count == 0) return bags.ids.all_accepted();
  std::atomic<bool> accepted = true;
  with_reader(table, [&]<class Reader>(const Reader& reader) {
    parallel_bags(
        bags.segments, table.width * size_of(table.type), [&](int64_t begin, int64_t end) {
          const auto run = winners ? max_of_range<true, Reader> : max_of_range<false, Reader>;
          if (!run(table, reader, bags, begin, end, static_cast<char*>(result), winners))
            accepted = false;
        });
  });
  return accepted;
}

}  // namespace tlo
