#include "kernels/resolve.h"

#include <limits>
#include <utility>

#include "runtime/threads.h"

namespace tlo {
namespace {

// Indices are first widened to int64. A uint64 index keeps its bits, and is compared as `Wide`.
template <class T>
using WideOf = std::conditional_t<std::is_same_v<T, uint64_t>, uint64_t, int64_t>;

// Copies indices to `wide`. Returns whether all lie in [0, size) once `offset` is subtracted,
// which is all that most blocks need.
template <class Read>
TLO_INLINE bool widen(Read read, int64_t count, uint64_t offset, uint64_t size, int64_t* wide) {
  uint64_t outside = 0;
  for (int64_t at = 0; at < count; ++at) {
    const auto index = read(at);
    const uint64_t row = static_cast<uint64_t>(index) - offset;
    wide[at] = row;
    outside |= row | (size - 1 - row);
    if constexpr (std::is_same_v<decltype(index), const uint64_t>) outside |= index;
  }
  return outside >> 63 == 0;
}

template <class T>
TLO_INLINE bool widen_run(const T* __restrict from, int64_t stride, int64_t count, uint64_t offset,
                          uint64_t size, int64_t* __restrict wide) {
  if (stride != 1)
    return widen([=](int64_t at) { return from[at * stride]; }, count, offset, size, wide);
  const bool plain = widen([=](int64_t at) { return from[at]; }, count, offset, size, wide);
  // The next indices arrive while the caller works on these.
  if (count >= 64) prefetch(from + kBlock, std::min(count, kBlock) * sizeof(T));
  return plain;
}

// Applies the whole rule to `rows`, which holds index - offset modulo 2^64.
template <class Wide>
Found apply_rule(const IndexRule rule, int64_t count, int64_t* __restrict rows) {
  using Limits = std::numeric_limits<Wide>;
  const int64_t size = rule.size;
  const uint64_t offset = rule.offset;
  const __int128 first = rule.counts_from_end ? -size : rule.offset;
  const __int128 last = __int128{rule.offset} + size - 1;
  const bool all_beyond = last < Limits::min() || size == 0;
  const Wide low = all_beyond ? 1 : std::max<__int128>(first, Limits::min());
  const Wide high = all_beyond ? 0 : std::min<__int128>(last, Limits::max());
  const bool has_padding = rule.padding && std::in_range<Wide>(*rule.padding);
  const Wide padding = rule.padding.value_or(0);

  int64_t missing = 0, padded = 0;
  const auto map = [&](auto outside) TLO_INLINE_LAMBDA {
    for (int64_t at = 0; at < count; ++at) {
      const Wide index = rows[at] + offset;
      const int64_t inside = rows[at] + (size & rows[at] >> 63);
      int64_t row = ((index >= low) & (index <= high)) ? inside : outside(index);
      row = (has_padding & (index == padding)) ? kPadding : row;
      missing |= row == kMissing, padded |= row == kPadding;
      rows[at] = row;
    }
  };
  if (size > 0 && rule.policy == Policy::kClamp) {
    map([&](Wide index) { return ((index < low) & !all_beyond) ? 0 : size - 1; });
  } else if (size > 0 && rule.policy == Policy::kWrap) {
    const auto modulo = [size](auto value) {
      const int64_t rest = value % static_cast<decltype(value)>(size);
      return rest + (size & rest >> 63);
    };
    map([&, shift = modulo(rule.offset)](Wide index) {
      const int64_t row = modulo(index) - shift;
      return row + (size & row >> 63);
    });
  } else {
    map([](Wide) { return kMissing; });
  }
  if (missing && rule.can_refuse()) return Found::kRefused;
  return missing | padded ? Found::kSome : Found::kAll;
}

}  // namespace

Found Indices::resolve(int64_t begin, int64_t count, int64_t* rows) const {
  return dispatch(type, [&]<class T> {
    // The quick test works modulo 2^64, so it is exact only while the last id fits in int64.
    int64_t end;
    bool plain = !__builtin_add_overflow(rule.offset, rule.size, &end);
    const uint64_t offset = rule.offset, size = rule.size;
    const int64_t stride = layout.inner_stride();
    const T* const from = static_cast<const T*>(data);
    if (layout.has_short_runs()) {
      layout.write_offsets(begin, count, rows);
      plain &= widen([=](int64_t at) { return from[rows[at]]; }, count, offset, size, rows);
    } else {
      layout.for_each_run(begin, count, [&](int64_t at, int64_t done, int64_t length) {
        plain &= widen_run(from + at, stride, length, offset, size, rows + done);
      });
    }
    return plain && !rule.padding ? Found::kAll : apply_rule<WideOf<T>>(rule, count, rows);
  });
}

bool Indices::all_accepted() const {
  if (!rule.can_refuse()) return true;
  const Indices distinct{data, type, layout.without_repeats(), rule};
  std::atomic<bool> accepted = true;
  parallel_for(distinct.layout.count(), grain_for(4), [&](int64_t begin, int64_t end) {
    int64_t rows[kBlock];
    for (; begin < end; begin += kBlock) {
      const Found found = distinct.resolve(begin, std::min(kBlock, end - begin), rows);
      if (found == Found::kRefused) accepted = false;
    }
  });
  return accepted;
}

}  // namespace tlo
