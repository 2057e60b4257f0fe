// The common take: slice after slice of an array, each with a list of plain indices.
#pragma once

#include <optional>

#include "kernels/resolve.h"
#include "runtime/threads.h"

namespace tlo {

// Elements that are in the cache cost less to use than their indices do to resolve. So this tests
// and uses each index in one loop.
class PlainLists {
 public:
  // `slices` maps each position of `indices` to where its slice starts.
  static std::optional<PlainLists> of(const Indices& indices, const Layout& slices) {
    if (!indices.are_plain() || indices.layout.inner_stride() != 1 || slices.inner_stride() != 0) {
      return std::nullopt;
    }
    return PlainLists(indices, slices);
  }

  // Calls body(where the slice starts, the index, positions before it) for `count` positions from
  // `begin` on, up to the first index that is not simply within its slice. Returns how many it did.
  template <class Body>
  TLO_INLINE int64_t for_each(int64_t begin, int64_t count, const Body body) const {
    return indices_.type == IndexType::kInt64 ? walk<int64_t>(begin, count, body)
                                              : walk<int32_t>(begin, count, body);
  }

 private:
  PlainLists(const Indices& indices, const Layout& slices)
      : indices_(indices),
        length_(std::min(indices.layout.inner_size(), slices.inner_size())),
        lists_(indices.layout.starts_of_runs(length_)),
        slices_(slices.starts_of_runs(length_)) {}

  template <class Index, class Body>
  int64_t walk(int64_t begin, int64_t count, const Body body) const {
    const Index* const data = static_cast<const Index*>(indices_.data);
    const uint64_t size = indices_.rule.size;
    const int64_t length = length_, first = begin / length;
    const int64_t list_step = lists_.inner_stride(), slice_step = slices_.inner_stride();
    int64_t done = 0, skip = begin % length;
    const auto use = [&](int64_t list, int64_t slice, int64_t lists) TLO_INLINE_LAMBDA {
      for (; lists > 0; --lists, list += list_step, slice += slice_step, skip = 0) {
        const Index* const from = data + list + skip;
        const int64_t here = std::min(length - skip, count - done);
#pragma GCC unroll 4
        for (int64_t at = 0; at < here; ++at) {
          const uint64_t index = from[at];
          if (index >= size) [[unlikely]] {
            done += at;
            count = done;  // Leaves later lists nothing to do.
            return;
          }
          body(slice, index, done + at);
        }
        done += here;
      }
    };
    const auto along_lists = [&](int64_t list, int64_t before, int64_t lists) TLO_INLINE_LAMBDA {
      slices_.for_each_run(first + before, lists,
                           [&](int64_t slice, int64_t passed, int64_t run)
                               TLO_INLINE_LAMBDA { use(list + passed * list_step, slice, run); });
    };
    lists_.for_each_run(first, divide_up(skip + count, length), along_lists);
    return done;
  }

  const Indices& indices_;
  const int64_t length_;
  const Layout lists_, slices_;  // Where each list starts in the indices, and its slice does.
};

}  // namespace tlo
