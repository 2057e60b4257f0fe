#include "kernels/group.h"

#include <bit>
#include <vector>

#include "kernels/pool.h"
#include "kernels/sort.h"
#include "runtime/memory.h"

namespace tlo {
namespace {

// Writes each entry's bag, for entries [begin, begin + count).
void number_bags(const Segments& segments, int64_t begin, int64_t count, int64_t* bags) {
  if (!segments.starts && segments.length == 1) {
    for (int64_t i = 0; i < count; ++i) bags[i] = begin + i;
    return;
  }
  for (int64_t i = 0, bag = segments.bag_of(begin); i < count; ++bag) {
    for (const int64_t end = std::min(count, segments.start(bag + 1) - begin); i < end;)
      bags[i++] = bag;
  }
}

void split_into_groups(const Key* keys, int64_t count, int source_bits, Groups& groups) {
  const Parts parts(count);
  const auto opens_group = [=](int64_t i) { return (keys[i] ^ keys[i - 1]) >> source_bits != 0; };
  std::vector<int64_t> firsts(parts.count + 1);
  parts.run([&](int64_t part, int64_t begin, int64_t end) {
    int64_t opened = begin == 0 && end > 0;
    for (int64_t i = std::max<int64_t>(begin, 1); i < end; ++i) opened += opens_group(i);
    firsts[part + 1] = opened;
  });
  for (int64_t part = 0; part < parts.count; ++part) firsts[part + 1] += firsts[part];
  parts.run([&](int64_t part, int64_t begin, int64_t end) {
    int64_t* __restrict rows = groups.rows, * __restrict starts = groups.starts;
    const int bits = source_bits;
    // Writes every entry as if it opened a group, since a branch here would be unpredictable.
    for (int64_t i = begin, next = firsts[part], last = firsts[part + 1]; next < last; ++i) {
      rows[next] = keys[i] >> bits, starts[next] = i;
      next += i == 0 || opens_group(i);
    }
    int64_t* __restrict sources = groups.sources;
    for (int64_t i = begin; i < end; ++i) sources[i] = keys[i] & ((Key{1} << bits) - 1);
  });
  groups.count = firsts.back();
  groups.starts[groups.count] = count;
}

}  // namespace

void group(const Segments& segments, int64_t row_limit, RowSource rows_of, Groups& groups) {
  const int64_t count = segments.entries();
  const int row_bits = std::bit_width<uint64_t>(row_limit);
  const int source_bits = std::bit_width<uint64_t>(segments.count);
  if (row_bits + source_bits > 64) {
    refuse("a gradient's rows times its ids must be less than 2^63");
  }
  // A key is an entry's row above its source, so sorting moves one word per entry.
  const Buffer<Key> scratch(count);
  Key* const keys = scratch.get();

  const Parts parts(count);
  std::atomic<bool> accepted = true;
  parts.run([&](int64_t, int64_t begin, int64_t end) {
    int64_t rows[kBlock], sources[kBlock];
    const Key absent = row_limit;  // Sorts last.
    const int bits = source_bits;
    for (; begin < end; begin += kBlock) {
      const int64_t length = std::min(kBlock, end - begin);
      if (rows_of(begin, length, rows) == Found::kRefused) accepted = false;
      number_bags(segments, begin, length, sources);
      Key* block = keys + begin;
      for (int64_t i = 0; i < length; ++i)
        block[i] = std::min<Key>(rows[i], absent) << bits | sources[i];
    }
  });
  groups.accepted = accepted;

  sort_keys(keys, reinterpret_cast<Key*>(groups.sources), count, source_bits,
            source_bits + row_bits);
  const Key* end = std::lower_bound(keys, keys + count, static_cast<Key>(row_limit) << source_bits);
  split_into_groups(keys, end - keys, source_bits, groups);
}

void group_bags(const Bags& bags, FloatType weight_type, Groups& groups, void* grouped_weights) {
  const auto rows_of = [&](int64_t begin, int64_t count, int64_t* rows) {
    return bags.ids.resolve(begin, count, rows);
  };
  if (!bags.weights) return group(bags.segments, bags.ids.rule.size, rows_of, groups);

  const int64_t entries = bags.segments.entries();
  group({entries, nullptr, 1}, bags.ids.rule.size, rows_of, groups);
  // Dividing by the bags' length, where they have one, is quicker than a cache miss.
  const int64_t length = bags.segments.starts ? 0 : bags.segments.length;
  const Buffer<int64_t> bag_of(length ? 0 : entries);
  parallel_for(length ? 0 : entries, grain_for(8), [&](int64_t begin, int64_t end) {
    number_bags(bags.segments, begin, end - begin, &bag_of[begin]);
  });
  dispatch(weight_type, [&]<class T> {
    parallel_for(groups.starts[groups.count], grain_for(16), [&](int64_t begin, int64_t end) {
      const T* const weights = static_cast<const T*>(bags.weights);
      int64_t* const sources = groups.sources;
      for (int64_t i = begin; i < end; ++i) {
        const int64_t entry = sources[i], later = sources[std::min(i + 32, end - 1)];
        __builtin_prefetch(weights + later);
        if (!length) __builtin_prefetch(&bag_of[later]);
        static_cast<T*>(grouped_weights)[i] = weights[entry];
        sources[i] = length ? entry / length : bag_of[entry];
      }
    });
  });
}

void sum_groups(const Table& values, const Groups& groups, const void* grouped_weights,
                int64_t rows, FloatType result_type, void* result) {
  zero_fresh(result, rows * values.width * size_of(result_type));
  const Indices sources{groups.sources,
                        IndexType::kInt64,
                        Layout(groups.starts[groups.count], 1),
                        {.size = values.rows.count()}};
  pool_into(values, {sources, {groups.count, groups.starts}, grouped_weights}, false, groups.rows,
            result_type, result);
}

}  // namespace tlo
