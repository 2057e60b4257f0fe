#include "kernels/contraction/nest.h"

namespace tlo {

Axis Nest::remove(int at) {
  const Axis axis = axes_[at];
  std::copy(axes_ + at + 1, axes_ + rank_--, axes_ + at);
  count_ /= axis.size;
  return axis;
}

void Nest::swap_tensors(int first, int second) {
  for (int at = 0; at < rank_; ++at) std::swap(axes_[at].strides[first], axes_[at].strides[second]);
}

void Nest::follow(int tensor) {
  // An axis that the tensor lacks goes inside, so that it meets the same elements in the cache.
  for (int sorted = 1; sorted < rank_; ++sorted) {
    for (int at = sorted; at > 0 && axes_[at - 1].strides[tensor] < axes_[at].strides[tensor];
         --at) {
      std::swap(axes_[at - 1], axes_[at]);
    }
  }
  int merged = 0;
  for (int at = 0; at < rank_; ++at) {
    const Axis axis = axes_[at];
    if (merged > 0 && axes_[merged - 1].strides == axis.strides * axis.size) {
      axes_[merged - 1] = {axes_[merged - 1].size * axis.size, axis.strides};
    } else {
      axes_[merged++] = axis;
    }
  }
  rank_ = merged;
}

bool Nest::is_one_run(int tensor) const {
  for (int at = 1; at < rank_; ++at) {
    if (axes_[at - 1].strides[tensor] != axes_[at].strides[tensor] * axes_[at].size) return false;
  }
  return true;
}

int64_t Nest::count_in(int tensor) const {
  int64_t count = 1;
  for (const Axis& axis : *this) count *= axis.strides[tensor] != 0 ? axis.size : 1;
  return count;
}

Nest::Cursor::Cursor(const Nest& nest, int64_t position) : nest_(nest) {
  if (nest.rank_ == 0) return;
  const int last = nest.rank_ - 1;
  for (int at = last; at >= 0; --at) {
    const Axis& axis = nest.axes_[at];
    const bool carries = position >= axis.size;  // Most cursors start at 0, and need no division.
    index_[at] = carries ? position % axis.size : position;
    position = carries ? position / axis.size : 0;
    if (at < last) run_ = run_ + axis.strides * index_[at];
  }
  offsets_ = run_ + nest.axes_[last].strides * index_[last];
  left_ = nest.axes_[last].size - index_[last];
}

void Nest::list_offsets(int tensor, int64_t begin, int64_t count, int64_t* offsets) const {
  const int64_t step = inner().strides[tensor];
  for_each_run(begin, begin + count, [&](const Offsets& start, int64_t length) {
    const int64_t first = start[tensor];
    for (int64_t at = 0; at < length; ++at) offsets[at] = first + at * step;
    offsets += length;
  });
}

}  // namespace tlo
