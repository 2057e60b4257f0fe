#include "kernels/gather.h"

#include <bit>

#include "kernels/plain_lists.h"
#include "runtime/memory.h"
#include "runtime/threads.h"

namespace tlo {
namespace {

constexpr int64_t kMaxAhead = 64;
constexpr int kLargestElement = 16;  // Bytes.

// The most that is read ahead in order, so that it stays in the second-level cache.
constexpr int64_t kSliceBytes = 64 << 10;

// Over a row this long the processor prefetches by itself, and memcpy has its string moves.
constexpr int64_t kLibraryCopyFrom = 8 << 10;

// The rows of one block. `offsets` are in bytes, with kMaxAhead readable entries past `count`.
struct Rows {
  const char* array;
  const int64_t* offsets;
  int64_t count;
  bool prefetch;

  // In integers, since the address of a missing row is prefetched too.
  const char* at(int64_t i, int64_t byte = 0) const {
    return reinterpret_cast<const char*>(reinterpret_cast<uintptr_t>(array) + offsets[i] + byte);
  }
};

template <int kBytes>
TLO_INLINE void move(char* to, const char* from) {
  constexpr int kStep = std::min(kBytes, kVectorBytes);
  for (int at = 0; at < kBytes; at += kStep) {
    store_bits(to + at, load_bits<Vec<char, kStep>>(from + at));
  }
}

// Rows of exactly kBytes, or of kBytes to 2 * kBytes as two moves that overlap.
template <int kBytes, bool kExact>
void copy_short_rows(const Rows rows, bool some_missing, int64_t bytes, char* __restrict to) {
  static constexpr char kZeros[2 * kBytes] = {};
  constexpr int64_t kAhead = kBytes <= 16 ? kMaxAhead : 32;
  if (kExact) bytes = kBytes;
  const ResultPrefetcher prefetch_result;
  const auto copy = [&]<bool kPrefetch, bool kMayMiss>() TLO_INLINE_LAMBDA {
#pragma GCC unroll 4
    for (int64_t i = 0; i < rows.count; ++i, to += bytes) {
      if constexpr (kPrefetch) {
        __builtin_prefetch(rows.at(i + kAhead));
        if constexpr (!kExact || kBytes > 16) __builtin_prefetch(rows.at(i + kAhead, bytes - 1));
        if constexpr (!kExact && kBytes == kCacheLine) __builtin_prefetch(rows.at(i + kAhead, 64));
      }
      if constexpr (kBytes == kCacheLine) {
        prefetch_result(to);
        if constexpr (!kExact) prefetch_result(to + kCacheLine);
      }
      const char* from = kMayMiss && rows.offsets[i] < 0 ? kZeros : rows.at(i);
      move<kBytes>(to, from);
      if constexpr (!kExact) move<kBytes>(to + bytes - kBytes, from + bytes - kBytes);
    }
  };
  if (some_missing) {
    copy.template operator()<true, true>();
  } else if (rows.prefetch) {
    copy.template operator()<true, false>();
  } else {
    copy.template operator()<false, false>();
  }
}

void copy_long_rows(const Rows rows, int64_t bytes, int64_t to_stride, char* __restrict to) {
  const int64_t ahead = std::clamp<int64_t>(4096 / bytes, 1, 24);
  const ResultPrefetcher prefetch_result;
  for (int64_t i = 0; i < rows.count; ++i, to += to_stride) {
    if (rows.offsets[i] < 0) {
      std::memset(to, 0, bytes);
      continue;
    }
    const char *from = rows.at(i), *later = rows.at(i + ahead);
    __builtin_prefetch(later);
    if (bytes >= kLibraryCopyFrom) {
      std::memcpy(to, from, bytes);
      continue;
    }
    prefetch_result(to);
    move<kCacheLine>(to, from);
    // Stores that straddle cache lines are slow, so the middle of the row follows the result.
    int64_t at = kCacheLine - reinterpret_cast<uintptr_t>(to) % kCacheLine;
    for (; at < bytes - kCacheLine; at += kCacheLine) {
      if (rows.prefetch) __builtin_prefetch(later + at);
      prefetch_result(to + at);
      move<kCacheLine>(to + at, from + at);
    }
    prefetch_result(to + at);
    __builtin_prefetch(later + bytes - kCacheLine);
    __builtin_prefetch(later + bytes - 1);
    move<kCacheLine>(to + bytes - kCacheLine, from + bytes - kCacheLine);
  }
}

// Calls body<P>() for the largest power of two P <= min(bytes, kMost).
template <int kMost, class Body>
void with_power_of_two(int64_t bytes, Body&& body) {
  if constexpr (kMost > 1) {
    if (bytes < kMost) return with_power_of_two<kMost / 2>(bytes, body);
  }
  body.template operator()<kMost>();
}

void copy_contiguous_rows(const Rows& rows, bool some_missing, int64_t bytes, char* to) {
  if (bytes > 2 * kCacheLine) return copy_long_rows(rows, bytes, bytes, to);
  with_power_of_two<kCacheLine>(bytes, [&]<int kBytes> {
    if (bytes == kBytes) return copy_short_rows<kBytes, true>(rows, some_missing, bytes, to);
    copy_short_rows<kBytes, false>(rows, some_missing, bytes, to);
  });
}

// Copies a few columns of every row at a time. In a transposed table, rows then share the cache
// lines and pages of those columns.
template <int kBytes>
void copy_strided_rows(const Rows rows, const Layout& row, int64_t columns, char* __restrict to) {
  const int64_t width = row.count(), step = row.inner_stride() * kBytes;
  for (int64_t column = 0; column < width; column += columns) {
    const int64_t count = std::min(columns, width - column);
    row.for_each_run(column, count, [&](int64_t start, int64_t done, int64_t length) {
      for (int64_t i = 0; i < rows.count; ++i) {
        char* run = to + (i * width + column + done) * kBytes;
        if (rows.offsets[i] < 0) {
          std::memset(run, 0, length * kBytes);
          continue;
        }
        const char* from = rows.at(i) + start * kBytes;
        prefetch(rows.at(i + 8) + start * kBytes, std::min<int64_t>(length * step, 256));
        for (int64_t at = 0; at < length; ++at) move<kBytes>(run + at * kBytes, from + at * step);
      }
    });
  }
}

// Returns false if an index is not plain, and the block must be resolved after all.
bool copy_plain_lists(const PlainLists& lists, const char* array, int64_t bytes, int64_t begin,
                      int64_t count, char* to) {
  int64_t copied = 0;
  with_power_of_two<kLargestElement>(bytes, [&]<int kBytes> {
    copied = lists.for_each(begin, count, [=](int64_t slice, int64_t index, int64_t done) {
      move<kBytes>(to + done * kBytes, array + slice + index * kBytes);
    });
  });
  return copied == count;
}

}  // namespace

bool gather(const Selection& selection, const void* array, int64_t element_bytes, void* result) {
  // The trailing axes along which the index is constant form a row.
  const auto axes = selection.axes;
  size_t split = axes.size();
  while (split > 0 && (axes[split - 1].index_stride == 0 || axes[split - 1].size == 1)) --split;
  const Locator locator(selection, axes.first(split), element_bytes);
  const Layout row = layout_of<&SelectionAxis::array_stride>(axes.subspan(split));
  const int64_t count = locator.base.count(), row_bytes = row.count() * element_bytes;
  const int64_t slice = selection.rule.size * locator.axis_stride;
  const int64_t reach = slice + locator.base.offset_of(count - 1);
  const bool far = reach > kCachedBytes;
  // Where most lines of one small slice after another are read, the array is fetched in order.
  const bool sweeps = far && slice <= kSliceBytes && row_bytes <= 16 && reach / count <= 32;

  const bool prefetches = far && !sweeps;
  const bool copies_elements = row.is_contiguous() && locator.axis_stride == row_bytes &&
                               row_bytes <= kLargestElement &&
                               std::has_single_bit<uint64_t>(row_bytes);
  const auto lists =
      copies_elements && !prefetches ? PlainLists::of(locator.indices, locator.base) : std::nullopt;
  const char* const source = static_cast<const char*>(array);

  std::atomic<bool> accepted = true;
  const auto for_each_block = [&](int64_t begin, int64_t end, const auto& copy) {
    int64_t offsets[kBlock + kMaxAhead];
    const double pace = static_cast<double>(reach) / count;
    for (bool all_plain = lists.has_value(); begin < end; begin += kBlock) {
      const int64_t length = std::min(kBlock, end - begin);
      char* const to = static_cast<char*>(result) + begin * row_bytes;
      if (sweeps) {
        const int64_t next = static_cast<int64_t>((begin + length) * pace) + slice;
        if (next < reach)
          prefetch(source + next, std::min<int64_t>(length * pace + 1, reach - next));
      }
      all_plain = all_plain && copy_plain_lists(*lists, source, row_bytes, begin, length, to);
      if (all_plain) continue;
      const Found found = locator.locate(begin, length, offsets);
      if (found == Found::kRefused) accepted = false;
      std::fill_n(offsets + length, kMaxAhead, offsets[length - 1]);
      copy(Rows{source, offsets, length, prefetches}, found != Found::kAll, to);
    }
  };

  if (row.is_contiguous() && row_bytes > 4 * kBytesPerThread && count < 4 * thread_count()) {
    parallel_for(row_bytes / kCacheLine, grain_for(kCacheLine), [&](int64_t begin, int64_t end) {
      const int64_t first = begin * kCacheLine;
      const int64_t last = end == row_bytes / kCacheLine ? row_bytes : end * kCacheLine;
      for_each_block(0, count, [&](Rows rows, bool, char* to) {
        if (rows.array) rows.array += first;
        copy_long_rows(rows, last - first, row_bytes, to + first);
      });
    });
    return accepted;
  }
  parallel_for(count, grain_for(row_bytes + (far ? 64 : 16)), [&](int64_t begin, int64_t end) {
    for_each_block(begin, end, [&](const Rows& rows, bool some_missing, char* to) {
      if (row.is_contiguous()) return copy_contiguous_rows(rows, some_missing, row_bytes, to);
      const bool transposed = row.inner_stride() > selection.axis_stride;
      with_power_of_two<kLargestElement>(element_bytes, [&]<int kBytes> {
        copy_strided_rows<kBytes>(rows, row, transposed ? 16 : row.count(), to);
      });
    });
  });
  return accepted;
}

}  // namespace tlo
