// Bags of indices into a table of float or quantized rows: what pooling, and every gradient, works
// on.
#pragma once

#include "kernels/code_reader.h"
#include "kernels/resolve.h"
#include "runtime/threads.h"

namespace tlo {

struct Table {
  const void* data;
  FloatType type;
  Layout rows;
  int64_t width;
  int64_t column_stride;
  Coding coding = {};  // If the table is quantized, `type` is that of results, and never double.
};

// Cuts a list of entries into bags: at `starts` (count + 1 of them), or else every `length`.
struct Segments {
  int64_t count;
  const int64_t* starts;
  int64_t length = 0;

  int64_t start(int64_t bag) const { return starts ? starts[bag] : bag * length; }
  int64_t entries() const { return start(count); }

  int64_t bag_of(int64_t entry) const {
    return starts ? std::upper_bound(starts, starts + count, entry) - starts - 1 : entry / length;
  }
};

struct Bags {
  Indices ids;
  Segments segments;
  const void* weights = nullptr;  // One per entry, in the accumulator type.
};

// Calls body(first bag, end bag) on ranges of about equal work, in parallel.
template <class Body>
void parallel_bags(const Segments& segments, int64_t row_bytes, const Body& body) {
  // Finishing a bag costs about as much as reading two entries.
  const auto work_before = [&](int64_t bag) { return segments.start(bag) + 2 * bag; };
  const int64_t work = work_before(segments.count), grain = grain_for(row_bytes + kCacheLine);
  if (work < 2 * grain) return body(int64_t{0}, segments.count);
  // A short job gives each thread the same part in every call, whose memory is still in its cache.
  const bool is_short = work < 32 * grain * thread_count();
  const int64_t tasks = std::min(work / grain, (is_short ? 1 : 4) * thread_count());
  const auto first_bag = [&](int64_t task) {
    int64_t low = 0, high = segments.count;
    for (const int64_t goal = part_start(work, tasks, task); low < high;) {
      const int64_t middle = (low + high) / 2;
      work_before(middle) < goal ? low = middle + 1 : high = middle;
    }
    return low;
  };
  const auto run = [&](int64_t task, int64_t end) { body(first_bag(task), first_bag(end)); };
  if (is_short) return parallel_for(tasks, 1, run);
  parallel_tasks(tasks, [&](int64_t task) { run(task, task + 1); });
}

// Reads rows stored as T. Only single lanes honour the column stride.
template <class T>
struct RowReader {
  using Value = Acc<T>;
  using Stored = T;
  static constexpr int64_t kMaxAhead = 64;
  // Tuned on Zen 5 for the widest vectors, and on Zen 3 for the others.
  static constexpr int64_t kBytesAhead = kVectorBytes == 64 ? 16384 : 8192;
  static constexpr int64_t kRowsAhead = kVectorBytes == 64 ? kMaxAhead : 24;
  static constexpr int kMostVectors = 32;  // Worth unrolling across a row.

  const T* data;
  int64_t column_stride;
  int64_t prefetch_bytes;
  int64_t ahead;    // How many rows early to prefetch.
  bool is_aligned;  // Whether no row reaches into more cache lines than its bytes need.
  bool is_cached;

  explicit RowReader(const Table& table)
      : data(static_cast<const T*>(table.data)),
        column_stride(table.width == 1 ? 1 : table.column_stride),
        prefetch_bytes(
            std::clamp<int64_t>(table.width * sizeof(T) * (column_stride == 1), 1, 1024)),
        ahead(std::clamp<int64_t>(kBytesAhead / prefetch_bytes, 4, kRowsAhead)) {
    const bool is_regular = table.rows.is_one_run() && is_contiguous();
    const int64_t stride_bytes = table.rows.inner_stride() * sizeof(T);
    const uintptr_t unit =
        std::min<uintptr_t>(std::bit_ceil<uintptr_t>(prefetch_bytes), kCacheLine);
    is_aligned = is_regular && (reinterpret_cast<uintptr_t>(data) | stride_bytes) % unit == 0;
    is_cached = is_regular && table.rows.count() <= kCachedBytes / (stride_bytes + 1);
  }

  bool is_contiguous() const { return column_stride == 1; }

  template <int N>
  TLO_INLINE Vec<Value, N> read(int64_t row_offset, int64_t column) const {
    return load<N>(data + row_offset + (N == 1 ? column * column_stride : column));
  }

  // `step` is a constant multiple of N, so that the reads across a row share one address.
  template <int N>
  TLO_INLINE Vec<Value, N> read_times(Value weight, int64_t row_offset, int64_t column,
                                      int step) const {
    if constexpr (N == 1) return weight * read<N>(row_offset, column + step);
    return weight * load<N>(opaque(opaque(data + column) + row_offset) + step);
  }

  TLO_INLINE void prefetch_row(int64_t row_offset) const {
    if (!is_cached) prefetch(data + row_offset, prefetch_bytes);
  }

  // Prefetches `columns` columns, at most kMost. The offset need not be that of a row.
  template <int kMost>
  TLO_INLINE void prefetch_columns(uint64_t row_offset, int64_t column, int64_t columns) const {
    const auto panel = reinterpret_cast<uintptr_t>(data + (column * column_stride));
    const uintptr_t first = opaque(panel + row_offset * sizeof(T));
    for (size_t at = 0; at < kMost * sizeof(T); at += kCacheLine) prefetch_line(first + at);
    if (kMost > 1 && !is_aligned) [[unlikely]]
      prefetch_line(first + columns * sizeof(T) - 1);
  }

  // Calls body<lanes>(column) across a row.
  template <class Body>
  TLO_INLINE void for_each_column(int64_t width, Body&& body) const {
    is_contiguous() ? for_each_vector<kLanes<Value>>(width, body) : for_each_vector<1>(width, body);
  }
};

template <class Body>
decltype(auto) with_code_reader(const Table& table, Body&& body) {
  const auto call = [&]<int kBits>() -> decltype(auto) {
    return table.coding.group_size < table.width
               ? body(CodeReader<kBits, true>(table.data, table.rows.count(), table.width,
                                              table.coding))
               : body(CodeReader<kBits, false>(table.data, table.rows.count(), table.width,
                                               table.coding));
  };
  return table.coding.bits == 8 ? call.template operator()<8>() : call.template operator()<4>();
}

// Calls body(reader) with the reader for the table's stored type.
template <class Body>
decltype(auto) with_reader(const Table& table, Body&& body) {
  if (table.coding.bits != 0) return with_code_reader(table, body);
  return dispatch(table.type, [&]<class T> { return body(RowReader<T>(table)); });
}

// Writes the offsets of the rows that `count` entries name, or kMissing or kPadding.
inline Found locate_rows(const Table& table, const Indices& ids, int64_t begin, int64_t count,
                         int64_t* offsets) {
  const Found found = ids.resolve(begin, count, offsets);
  const int64_t stride = table.rows.inner_stride();
  const bool is_plain = table.rows.is_one_run() && found == Found::kAll;
  if (is_plain && (table.rows.count() | stride) >> 32 == 0) {  // Such a product is one instruction.
    for (int64_t i = 0; i < count; ++i)
      offsets[i] = (offsets[i] & 0xffffffff) * (stride & 0xffffffff);
  } else if (is_plain) {
    for (int64_t i = 0; i < count; ++i) offsets[i] *= stride;
  } else if (table.rows.is_one_run()) {
    for (int64_t i = 0; i < count; ++i) offsets[i] *= offsets[i] < 0 ? 1 : stride;
  } else {
    for (int64_t i = 0; i < count; ++i) {
      if (offsets[i] >= 0) offsets[i] = table.rows.offset_of(offsets[i]);
    }
  }
  return found;
}

// Calls body(bag, entry, row offset) for entries [begin, end), with their rows prefetched.
// Returns false if an id was refused.
template <class Reader, class Body>
TLO_INLINE bool for_each_entry(const Table& table, const Reader& reader, const Bags& bags,
                               int64_t begin, int64_t end, Body&& body) {
  if (begin == end) return true;
  bool accepted = true;
  int64_t offsets[kBlock + Reader::kMaxAhead];
  int64_t bag = bags.segments.bag_of(begin), bag_end = bags.segments.start(bag + 1);
  for (; begin < end; begin += kBlock) {
    const int64_t known = std::min(kBlock + reader.ahead, end - begin);
    accepted &= locate_rows(table, bags.ids, begin, known, offsets) != Found::kRefused;
    for (int64_t i = 0; i < std::min(kBlock, known); ++i) {
      reader.prefetch_row(std::max<int64_t>(offsets[std::min(i + reader.ahead, known - 1)], 0));
      while (begin + i >= bag_end) bag_end = bags.segments.start(++bag + 1);
      body(bag, begin + i, offsets[i]);
    }
  }
  return accepted;
}

}  // namespace tlo
