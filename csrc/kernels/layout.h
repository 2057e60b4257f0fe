// Maps positions, counted in row-major order, to offsets in strided memory.
#pragma once

#include <algorithm>
#include <cstdint>

#include "runtime/refuse.h"
#include "simd/vector.h"

namespace tlo {

class Layout {
 public:
  // Axes of size 1 are dropped, and 64 longer ones would overflow the count.
  static constexpr int kMaxRank = 64;

  Layout() { sizes_[0] = 1, strides_[0] = 0; }
  Layout(int64_t size, int64_t stride) : Layout() { append(size, stride); }
  Layout(const Layout& other) { *this = other; }
  Layout& operator=(const Layout& other) {
    last_ = other.last_, count_ = other.count_;
    for (int axis = 0; axis <= last_; ++axis) {
      sizes_[axis] = other.sizes_[axis], strides_[axis] = other.strides_[axis];
    }
    return *this;
  }

  // Adds an innermost axis, merged with the one before it where the strides allow.
  void append(int64_t size, int64_t stride) {
    if (size == 1 || count_ == 0) return;
    if (__builtin_mul_overflow(count_, size, &count_)) refuse("too many elements");
    if (sizes_[last_] == 1 || strides_[last_] == size * stride) {
      sizes_[last_] *= size;
    } else {
      sizes_[++last_] = size;
    }
    strides_[last_] = stride;
  }

  int64_t count() const { return count_; }
  int64_t inner_size() const { return sizes_[last_]; }
  int64_t inner_stride() const { return strides_[last_]; }
  bool is_one_run() const { return last_ == 0; }
  bool is_contiguous() const { return count_ <= 1 || (last_ == 0 && strides_[0] == 1); }

  // Has one position for each run of `length`, which divides inner_size().
  Layout starts_of_runs(int64_t length) const {
    Layout starts;
    for (int axis = 0; axis < last_; ++axis) starts.append(sizes_[axis], strides_[axis]);
    starts.append(inner_size() / length, inner_stride() * length);
    return starts;
  }

  Layout without_repeats() const {
    Layout distinct;
    for (int axis = 0; axis <= last_; ++axis) {
      if (strides_[axis] != 0 || sizes_[axis] == 0) distinct.append(sizes_[axis], strides_[axis]);
    }
    return distinct;
  }

  TLO_INLINE int64_t offset_of(int64_t position) const {
    int64_t offset = 0;
    for (int axis = last_; axis > 0; --axis) {
      offset += position % sizes_[axis] * strides_[axis];
      position /= sizes_[axis];
    }
    return offset + position * strides_[0];
  }

  // Cuts `count` positions from `begin` on into runs along the innermost axis, and calls
  // body(offset of the run, positions before it, its length).
  template <class Body>
  TLO_INLINE void for_each_run(int64_t begin, int64_t count, Body&& body) const {
    const int last = last_;
    const int64_t inner_size = sizes_[last], inner_stride = strides_[last];
    int64_t index[kMaxRank], outer = 0;
    for (int axis = last; axis > 0; --axis) {
      index[axis] = begin % sizes_[axis];
      begin /= sizes_[axis];
    }
    index[0] = begin;
    for (int axis = 0; axis < last; ++axis) outer += index[axis] * strides_[axis];
    for (int64_t done = 0, skip = index[last];; skip = 0) {
      const int64_t length = std::min(inner_size - skip, count - done);
      body(outer + skip * inner_stride, done, length);
      if ((done += length) == count) return;
      for (int axis = last - 1; axis >= 0; --axis) {
        outer += strides_[axis];
        if (++index[axis] < sizes_[axis]) break;
        outer -= sizes_[axis] * strides_[axis];
        index[axis] = 0;
      }
    }
  }

  // Whether write_offsets is quicker than for_each_run.
  bool has_short_runs() const { return last_ > 0 && inner_size() < 16; }

  // Writes the offsets of `count` positions from `begin` on. The last few axes make a pattern that
  // repeats along the axis before them, so most offsets are shifted copies of earlier ones.
  void write_offsets(int64_t begin, int64_t count, int64_t* offsets) const {
    int axis = last_;
    int64_t period = 1;
    for (; axis > 0 && sizes_[axis] * period <= 64; --axis) period *= sizes_[axis];
    const int64_t stretch = period * sizes_[axis], step = inner_stride();
    for (int64_t length; count > 0; begin += length, offsets += length, count -= length) {
      length = std::min(stretch - begin % stretch, count);
      for_each_run(begin, std::min(period, length), [&](int64_t start, int64_t done, int64_t n) {
        for (int64_t at = 0; at < n; ++at) offsets[done + at] = start + at * step;
      });
      for (int64_t known = period, shift = strides_[axis]; known < length; known *= 2, shift *= 2) {
        int64_t* __restrict copies = offsets + known;
        for (int64_t at = 0, end = std::min(known, length - known); at < end; ++at) {
          copies[at] = offsets[at] + shift;
        }
      }
    }
  }

 private:
  int last_ = 0;
  int64_t count_ = 1;
  int64_t sizes_[kMaxRank], strides_[kMaxRank];
};

}  // namespace tlo
