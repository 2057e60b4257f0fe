#include "kernels/scatter_tiles.h"

#include <bit>
#include <vector>

#include "kernels/plain_lists.h"
#include "runtime/memory.h"
#include "runtime/threads.h"

namespace tlo {
namespace {

constexpr int64_t kSmallTile = 4 << 10;  // Elements, like all sizes here.
constexpr int64_t kLargeTile = 128 << 10;
constexpr int64_t kFewestColumns = 64;
constexpr int64_t kEnoughTasks = 64;
// Handing a term to another thread costs a few times as much as adding it.
constexpr int64_t kThreadsWorthRouting = 6;
constexpr int64_t kRoutedPerThread = 16 << 10;

// The work as positions [outer, list, inner], of which each adds to target[outer, index, inner].
// A tile is some outer positions with every column, or one with some columns. Where tiles are
// few, each list is also cut into shares that are summed apart.
struct Tiling {
  int64_t outer, list, inner, size;
  int64_t tile_outer, tile_columns, shares;

  int64_t column_tiles() const { return divide_up(inner, tile_columns); }
  int64_t tiles() const { return divide_up(outer, tile_outer) * column_tiles(); }
  int64_t tile_elements() const { return tile_outer * size * tile_columns; }
};

struct Tile {
  int64_t first_outer, outers, first_column, columns;

  Tile(const Tiling& tiling, int64_t number)
      : first_outer(number / tiling.column_tiles() * tiling.tile_outer),
        outers(std::min(tiling.tile_outer, tiling.outer - first_outer)),
        first_column(number % tiling.column_tiles() * tiling.tile_columns),
        columns(std::min(tiling.tile_columns, tiling.inner - first_column)) {}
};

Tiling choose_tiling(int64_t outer, int64_t list, int64_t inner, int64_t size) {
  Tiling tiling{outer, list, inner, size, 1, inner, 1};
  const int64_t slice = std::max(size, list) * inner;
  if (slice > kLargeTile) {
    const int64_t fitting = kLargeTile / size / kFewestColumns * kFewestColumns;
    const int64_t columns = std::clamp(fitting, kFewestColumns, kBlock);
    tiling.tile_columns = divide_up(inner, divide_up(inner, columns));
  } else {
    tiling.tile_outer = std::clamp<int64_t>(kSmallTile / slice, 1, outer);
  }
  const int64_t worthwhile =
      std::min(list / (8 * size), list * tiling.tile_columns / (4 * kSmallTile));
  tiling.shares = std::max<int64_t>(1, std::min(worthwhile, kEnoughTasks / tiling.tiles()));
  return tiling;
}

template <class T>
class TileScatter {
  using Value = Acc<T>;

 public:
  TileScatter(const Selection& selection, std::span<const SelectionAxis> axes, const Tiling& tiling,
              const T* values, T* target)
      : indices_{selection.index_data, selection.index_type,
                 layout_of<&SelectionAxis::index_stride>(axes), selection.rule},
        value_layout_(layout_of<&SelectionAxis::result_stride>(axes)),
        tiling_(tiling),
        values_(values),
        target_(target),
        routes_(tiling.tiles() * tiling.shares * kThreadsWorthRouting <= thread_count() &&
                tiling.list / tiling.shares * tiling.tile_columns >= 8 * kRoutedPerThread) {}

  bool run() {
    tiling_.shares == 1 ? run_whole_lists() : run_shares();
    return accepted_;
  }

 private:
  void run_whole_lists() {
    const int64_t work =
        (tiling_.list * 4 + tiling_.size) * tiling_.tile_outer * tiling_.tile_columns;
    const bool in_place = std::is_same_v<T, Value> && tiling_.tile_columns == tiling_.inner;
    const int64_t grain = routes_ ? tiling_.tiles() : grain_for(work * sizeof(T));
    parallel_for(tiling_.tiles(), grain, [&](int64_t begin, int64_t end) {
      const Buffer<Value> scratch(in_place ? 0 : tiling_.tile_elements());
      for (int64_t number = begin; number < end; ++number) {
        const Tile tile(tiling_, number);
        Value* sums = in_place ? reinterpret_cast<Value*>(start_of(tile)) : scratch.get();
        sum_tile(tile, 0, tiling_.list, sums);
        if (in_place) continue;
        const int64_t rows = tile.outers * tiling_.size;
        parallel_for(rows, routes_ ? grain_for(tile.columns * sizeof(T)) : rows,
                     [&](int64_t first, int64_t last) { store_rows(tile, sums, first, last); });
      }
    });
  }

  void run_shares() {
    const int64_t shares = tiling_.shares, elements = tiling_.tile_elements();
    const int64_t stride = elements + kCacheLine;  // Shares must not meet in a cache line.
    const Buffer<Value> sums(tiling_.tiles() * shares * stride);
    const auto sum_share = [&](int64_t task) {
      sum_tile(Tile(tiling_, task / shares), part_start(tiling_.list, shares, task % shares),
               part_start(tiling_.list, shares, task % shares + 1), &sums[task * stride]);
    };
    for (int64_t task = 0; routes_ && task < tiling_.tiles() * shares; ++task) sum_share(task);
    if (!routes_) parallel_tasks(tiling_.tiles() * shares, sum_share);
    for (int64_t number = 0; number < tiling_.tiles(); ++number) {
      const Tile tile(tiling_, number);
      Value* total = &sums[number * shares * stride];
      parallel_for(tiling_.size, grain_for(tile.columns * shares * 4),
                   [&](int64_t begin, int64_t end) {
                     for (int64_t share = 1; share < shares; ++share) {
                       const Value* part = total + share * stride;
                       for (int64_t at = begin * tile.columns; at < end * tile.columns; ++at)
                         total[at] += part[at];
                     }
                     store_rows(tile, total, begin, end);
                   });
    }
  }

  T* start_of(const Tile& tile) const {
    return target_ + tile.first_outer * tiling_.size * tiling_.inner + tile.first_column;
  }

  void store_rows(const Tile& tile, const Value* sums, int64_t begin, int64_t end) const {
    const int64_t columns = tile.columns, inner = tiling_.inner;
    T* to = start_of(tile);
    if (columns == inner)
      return convert(sums + begin * inner, to + begin * inner, (end - begin) * inner);
    for (int64_t row = begin; row < end; ++row)
      convert(sums + row * columns, to + row * inner, columns);
  }

  // Sums list positions [begin, end) of a tile into `sums`, which is [outers, size, columns].
  void sum_tile(const Tile& tile, int64_t begin, int64_t end, Value* sums) {
    const int64_t elements = tile.outers * tiling_.size * tile.columns;
    if (routes_) {
      parallel_for(elements, grain_for(sizeof(Value)),
                   [&](int64_t first, int64_t last) { std::fill(sums + first, sums + last, 0); });
      return route_terms(tile, begin, end, sums);
    }
    std::fill_n(sums, elements, Value{0});
    for_each_term(tile, begin, end,
                  [sums](int64_t slot, Value value) TLO_INLINE_LAMBDA { sums[slot] += value; });
  }

  // For a list that has many threads to itself. Round by round, each reads a stretch of it and
  // hands the terms to the owners of their sums. These add them in the list's order, so the bits
  // are those that one thread would give.
  void route_terms(const Tile& tile, int64_t begin, int64_t end, Value* sums) {
    const int64_t readers = thread_count(), owners = std::bit_floor<uint64_t>(readers);
    const int64_t stretch = divide_up(kRoutedPerThread, tile.columns);
    std::vector<std::vector<std::pair<int64_t, Value>>> boxes(readers * owners);
    for (; begin < end; begin += readers * stretch) {
      parallel_tasks(readers, [&](int64_t reader) {
        const int64_t first = begin + reader * stretch, last = std::min(first + stretch, end);
        if (first >= last) return;
        for_each_term(tile, first, last, [&](int64_t slot, Value value) {
          boxes[reader * owners + (slot / kCacheLine & (owners - 1))].emplace_back(slot, value);
        });
      });
      parallel_tasks(owners, [&](int64_t owner) {
        for (int64_t box = owner; box < readers * owners; box += owners) {
          for (const auto& [slot, value] : boxes[box]) sums[slot] += value;
          boxes[box].clear();
        }
      });
    }
  }

  // Calls add(place in the tile's sums, value) for list positions [begin, end), in order.
  template <class Add>
  void for_each_term(const Tile& tile, int64_t begin, int64_t end, const Add add) {
    const int64_t columns = tile.columns, inner = tiling_.inner;
    Layout base(tile.outers, tiling_.size * columns);
    base.append(end - begin, 0);
    base.append(columns, 1);
    const int64_t first = (tile.first_outer * tiling_.list + begin) * inner + tile.first_column;
    if (columns == inner) {
      int64_t done = add_plain_lists(tile, first, base.count(), add);
      for (; done < base.count(); done += kBlock) {
        add_block(first + done, std::min(kBlock, base.count() - done), base, done, columns, add);
      }
      return;
    }
    const Layout one_row(columns, 1);
    for (int64_t row = 0; row < end - begin; ++row) {
      if (row + 4 < end - begin) prefetch_positions(first + (row + 4) * inner, columns);
      add_block(first + row * inner, columns, one_row, 0, columns, add);
    }
  }

  // Returns how many of the `count` positions from `first` on it has added.
  template <class Add>
  int64_t add_plain_lists(const Tile& tile, int64_t first, int64_t count, const Add add) const {
    if (!lists_) return 0;
    const T* const values = values_ + first;
    const int64_t first_slice = tile.first_outer * tiling_.size;
    return lists_->for_each(first, count, [=](int64_t slice, int64_t index, int64_t done) {
      add(slice - first_slice + index, load<1>(values + done)[0]);
    });
  }

  std::optional<PlainLists> plain_lists() const {
    if (tiling_.inner != 1 || !value_layout_.is_contiguous()) return std::nullopt;
    Layout slices(tiling_.outer, tiling_.size);
    slices.append(tiling_.list, 0);
    return PlainLists::of(indices_, slices);
  }

  void prefetch_positions(int64_t position, int64_t count) const {
    dispatch(indices_.type, [&]<class Index> {
      const auto* data = static_cast<const Index*>(indices_.data);
      if (indices_.layout.inner_stride() != 1) return;
      prefetch(data + indices_.layout.offset_of(position), count * sizeof(Index));
    });
    if (value_layout_.inner_stride() != 1) return;
    prefetch(values_ + value_layout_.offset_of(position), count * sizeof(T));
  }

  template <class Add>
  void add_block(int64_t position, int64_t count, const Layout& base, int64_t base_position,
                 int64_t columns, const Add add) {
    int64_t rows[kBlock];
    Value values[kBlock];
    const Found found = indices_.resolve(position, count, rows);
    if (found == Found::kRefused) accepted_ = false;
    const int64_t stride = value_layout_.inner_stride();
    value_layout_.for_each_run(position, count, [&](int64_t start, int64_t done, int64_t length) {
      if (stride == 1) {
        convert(values_ + start, values + done, length);
        return prefetch(values_ + start + kBlock, length * sizeof(T));
      }
      if (stride == 0) return void(std::fill_n(values + done, length, load<1>(values_ + start)[0]));
      for (int64_t at = 0; at < length; ++at)
        values[done + at] = load<1>(values_ + start + at * stride)[0];
    });
    for (int64_t at = 0; found != Found::kAll && at < count; ++at) {
      values[at] = rows[at] < 0 ? 0 : values[at];
      rows[at] = std::max<int64_t>(rows[at], 0);
    }
    if (base.has_short_runs()) {
      int64_t starts[kBlock];
      base.write_offsets(base_position, count, starts);
#pragma GCC unroll 4
      for (int64_t at = 0; at < count; ++at) add(starts[at] + rows[at] * columns, values[at]);
      return;
    }
    const int64_t step = base.inner_stride();
    base.for_each_run(base_position, count, [&](int64_t start, int64_t done, int64_t length) {
      if (step == 0 && columns == 1) {
#pragma GCC unroll 4
        for (int64_t at = done; at < done + length; ++at) add(start + rows[at], values[at]);
        return;
      }
      for (int64_t at = done; at < done + length; ++at, start += step) {
        add(start + rows[at] * columns, values[at]);
      }
    });
  }

  const Indices indices_;
  const Layout value_layout_;
  const Tiling tiling_;
  const std::optional<PlainLists> lists_ = plain_lists();
  const T* const values_;
  T* const target_;
  const bool routes_;  // Whether all threads work on one list after another.
  std::atomic<bool> accepted_ = true;
};

}  // namespace

std::optional<bool> scatter_in_tiles(const Selection& selection, FloatType type, const void* values,
                                     const ScatterTarget& target) {
  const int64_t size = selection.rule.size;
  // Orders the axes as outer, list, inner. The list is the axes along which the target stands
  // still.
  const auto role = [&](const SelectionAxis& axis) {
    return axis.array_stride == 0 ? 1 : axis.array_stride >= target.inner ? 0 : 2;
  };
  std::vector<SelectionAxis> axes;
  int64_t extent[3] = {1, 1, 1};
  for (int wanted = 0; wanted < 3; ++wanted) {
    for (const SelectionAxis& axis : selection.axes) {
      if (role(axis) == wanted) axes.push_back(axis), extent[wanted] *= axis.size;
    }
  }
  if (extent[0] != target.outer || extent[2] != target.inner) return std::nullopt;
  const Tiling tiling = choose_tiling(target.outer, extent[1], target.inner, size);
  // With few indices, tiles would take time and scratch memory in proportion to the target.
  const int64_t sparsest = tiling.tile_elements() <= kLargeTile ? 256 : 16;
  if (size / sparsest > tiling.list && size * target.inner > kSmallTile) return std::nullopt;
  return dispatch(type, [&]<class T> {
    return TileScatter<T>(selection, axes, tiling, static_cast<const T*>(values),
                          static_cast<T*>(target.data))
        .run();
  });
}

}  // namespace tlo
