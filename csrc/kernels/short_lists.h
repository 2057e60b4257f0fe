// The common take: row after row of an array, each with a short list of plain indices.
#pragma once

#include <optional>

#include "kernels/resolve.h"

namespace tlo {

// Resolving such indices in blocks costs more than using them, so this tests and uses each in turn.
class ShortLists {
 public:
  // Each list has `length` indices, and the array's rows lie `row_step` apart.
  static std::optional<ShortLists> of(const Indices& indices, int64_t length, int64_t row_step) {
    const auto step = indices.layout.step_of_runs(length);
    const bool is_common = indices.type == IndexType::kInt64 || indices.type == IndexType::kInt32;
    if (length >= kLongest || !step || !is_common || indices.layout.inner_stride() != 1 ||
        indices.rule.offset != 0 || indices.rule.padding) {
      return std::nullopt;
    }
    return ShortLists(indices, length, *step, row_step);
  }

  // Calls body(where the row starts, the index, positions before it) for `count` positions from
  // `begin` on, up to the first index that is not simply within its row. Returns how many it did.
  template <class Body>
  TLO_INLINE int64_t for_each(int64_t begin, int64_t count, const Body body) const {
    return indices_->type == IndexType::kInt64 ? walk<int64_t>(begin, count, body)
                                               : walk<int32_t>(begin, count, body);
  }

 private:
  static constexpr int64_t kLongest = 64;

  ShortLists(const Indices& indices, int64_t length, int64_t index_step, int64_t row_step)
      : indices_(&indices), length_(length), index_step_(index_step), row_step_(row_step) {}

  template <class Index, class Body>
  TLO_INLINE int64_t walk(int64_t begin, int64_t count, const Body body) const {
    const Index* const data = static_cast<const Index*>(indices_->data);
    const uint64_t size = indices_->rule.size;
    const int64_t length = length_, index_step = index_step_, row_step = row_step_;
    int64_t list = begin / length * index_step, row = begin / length * row_step, done = 0;
    for (int64_t skip = begin % length; done < count; skip = 0) {
      const Index* const from = data + list + skip;
      const int64_t here = std::min(length - skip, count - done);
#pragma GCC unroll 4
      for (int64_t at = 0; at < here; ++at) {
        const uint64_t index = from[at];
        if (index >= size) [[unlikely]]
          return done + at;
        body(row, index, done + at);
      }
      done += here, list += index_step, row += row_step;
    }
    return count;
  }

  const Indices* indices_;
  int64_t length_, index_step_, row_step_;
};

}  // namespace tlo
