#include "kernels/stack_ids.h"

namespace tlo {

bool stack_ids(std::span<const StackedTable> tables, const Segments& bags, int64_t padding_row,
               int64_t* rows) {
  const int64_t table_count = tables.size();
  std::atomic<bool> accepted = true;
  const auto resolve = [&](const StackedTable& table, int64_t begin, int64_t count, int64_t* to) {
    if (table.ids.resolve(begin, count, to) == Found::kRefused) accepted = false;
    const int64_t first = table.first_row, padding = padding_row;
    for (int64_t i = 0; i < count; ++i) {
      to[i] = to[i] >= 0 ? to[i] + first : to[i] == kPadding ? padding : kMissing;
    }
  };
  if (bags.starts) {
    parallel_bags(bags, 0, [&](int64_t begin, int64_t end) {
      for (int64_t bag = begin; bag < end; ++bag) {
        const int64_t start = bags.start(bag), count = bags.start(bag + 1) - start;
        if (count) resolve(tables[bag % table_count], start, count, rows + start);
      }
    });
    return accepted;
  }
  Layout places(bags.count / table_count, table_count * bags.length);
  places.append(bags.length, 1);
  parallel_for(places.count(), grain_for(16 * table_count), [&](int64_t begin, int64_t end) {
    constexpr int64_t kStep = 128;  // Small, since each table goes over the same cache lines.
    int64_t block[kStep];
    for (const int64_t stride = places.inner_stride(); begin < end; begin += kStep) {
      const int64_t count = std::min(kStep, end - begin);
      for (int64_t table = 0; table < table_count; ++table) {
        resolve(tables[table], begin, count, block);
        int64_t* column = rows + table * bags.length;
        places.for_each_run(begin, count, [&](int64_t start, int64_t done, int64_t length) {
          for (int64_t i = 0; i < length; ++i) column[start + i * stride] = block[done + i];
        });
      }
    }
  });
  return accepted;
}

}  // namespace tlo
