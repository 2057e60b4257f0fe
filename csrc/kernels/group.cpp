#include "kernels/group.h"

#include <bit>
#include <vector>

#include "runtime/memory.h"

namespace tlo {
namespace {

// A key is an entry's row above its source, so sorting moves one word per entry.
using Key = uint64_t;

constexpr int64_t kKeysPerThread = 4096;
constexpr int64_t kFewKeys = 48;

// Cuts the keys into one part per thread. A stable sort gives the same order for any cut.
struct Parts {
  int64_t keys;
  int64_t count;

  explicit Parts(int64_t keys)
      : keys(keys),
        count(keys < 2 * kKeysPerThread ? 1 : std::min(keys / kKeysPerThread, thread_count())) {}

  template <class Body>
  void run(const Body& body) const {
    parallel_for(count, 1, [&](int64_t first, int64_t end) {
      for (int64_t part = first; part < end; ++part) {
        body(part, part_start(keys, count, part), part_start(keys, count, part + 1));
      }
    });
  }
};

void radix_pass(const Parts& parts, const Key* from, Key* to, int shift, int bits) {
  const int64_t digits = int64_t{1} << bits;
  const Key mask = digits - 1;
  const Buffer<int64_t> cursors(parts.count * digits);
  parts.run([&, from, shift, mask](int64_t part, int64_t begin, int64_t end) {
    int64_t* __restrict counts = &cursors[part * digits];
    std::fill_n(counts, digits, 0);
    for (int64_t i = begin; i < end; ++i) ++counts[from[i] >> shift & mask];
  });
  for (int64_t digit = 0, total = 0; digit < digits; ++digit) {
    for (int64_t part = 0; part < parts.count; ++part) {
      total += std::exchange(cursors[part * digits + digit], total);
    }
  }
  parts.run([&](int64_t part, int64_t begin, int64_t end) {
    int64_t* __restrict next = &cursors[part * digits];
    const Key *const keys = from, digit_mask = mask;
    Key* __restrict sorted = to;
    const int by = shift;
    for (int64_t i = begin; i < end; ++i) sorted[next[keys[i] >> by & digit_mask]++] = keys[i];
  });
}

int pass_count(int64_t keys, int row_bits) {
  if (keys <= kFewKeys) return 0;
  return divide_up(row_bits, std::clamp<int>(std::bit_width<uint64_t>(keys) - 2, 6, 12));
}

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
    throw std::length_error("a gradient's rows times its ids must be less than 2^63");
  }
  // The passes alternate between two buffers. Starting in the right one ends in `scratch`.
  const Buffer<Key> scratch(count);
  const int passes = pass_count(count, row_bits);
  Key *keys = scratch.get(), *spare = reinterpret_cast<Key*>(groups.sources);
  if (passes % 2) std::swap(keys, spare);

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

  if (passes == 0) std::sort(keys, keys + count);
  for (int pass = 0; pass < passes; ++pass, std::swap(keys, spare)) {
    const int low = part_start(row_bits, passes, pass),
              high = part_start(row_bits, passes, pass + 1);
    radix_pass(parts, keys, spare, source_bits + low, high - low);
  }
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
  const Buffer<int64_t> bag_of(entries);
  parallel_for(entries, grain_for(8), [&](int64_t begin, int64_t end) {
    number_bags(bags.segments, begin, end - begin, &bag_of[begin]);
  });
  dispatch(weight_type, [&]<class T> {
    parallel_for(groups.starts[groups.count], grain_for(16), [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const int64_t entry = groups.sources[i];
        static_cast<T*>(grouped_weights)[i] = static_cast<const T*>(bags.weights)[entry];
        groups.sources[i] = bag_of[entry];
      }
    });
  });
}

}  // namespace tlo
