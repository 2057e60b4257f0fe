// A nest of loops that walks the operands and the result of a contraction together.
#pragma once

#include <algorithm>
#include <cstdint>

#include "simd/vector.h"

namespace tlo {

inline constexpr int kMaxOperands = 3;
inline constexpr int kResult = kMaxOperands;

// One number for each operand and, at kResult, one for the result.
struct Offsets {
  int64_t of[kMaxOperands + 1];

  TLO_INLINE int64_t& operator[](int tensor) { return of[tensor]; }
  TLO_INLINE int64_t operator[](int tensor) const { return of[tensor]; }
  TLO_INLINE Offsets operator+(const Offsets& other) const {
    return {of[0] + other[0], of[1] + other[1], of[2] + other[2], of[3] + other[3]};
  }
  TLO_INLINE Offsets operator*(int64_t times) const {
    return {of[0] * times, of[1] * times, of[2] * times, of[3] * times};
  }
  bool operator==(const Offsets&) const = default;
};

// A tensor that lacks the axis has a stride of 0.
struct Axis {
  int64_t size;
  Offsets strides;
};

// Axes from outermost to innermost. Their sizes are over 1, and their product fits in int64.
class Nest {
 public:
  static constexpr int kMaxRank = 64;

  Nest() {}
  Nest(const Nest& other) { *this = other; }
  Nest& operator=(const Nest& other) {
    rank_ = other.rank_, count_ = other.count_;
    std::copy_n(other.axes_, rank_, axes_);
    return *this;
  }

  int rank() const { return rank_; }
  int64_t count() const { return count_; }
  const Axis* begin() const { return axes_; }
  const Axis* end() const { return axes_ + rank_; }
  Axis inner() const { return rank_ > 0 ? axes_[rank_ - 1] : Axis{1, {}}; }

  void append(const Axis& axis) {
    if (axis.size > 1) axes_[rank_++] = axis, count_ *= axis.size;
  }

  Axis remove(int at);
  void swap_tensors(int first, int second);

  // Orders the axes as `tensor` lies in memory, and merges those that all tensors allow.
  void follow(int tensor);

  // Whether `tensor` moves by the same stride from each position to the next.
  bool is_one_run(int tensor) const;
  bool is_contiguous(int tensor) const {
    return rank_ == 0 || (inner().strides[tensor] == 1 && is_one_run(tensor));
  }

  // The number of positions that differ in `tensor`.
  int64_t count_in(int tensor) const;

  // A place in the nest, which moves on by runs along the innermost axis.
  class Cursor {
   public:
    Cursor(const Nest& nest, int64_t position);

    const Offsets& offsets() const { return offsets_; }
    int64_t left_in_run() const { return left_; }

    TLO_INLINE void next_run() {
      left_ = nest_.axes_[nest_.rank_ - 1].size;
      for (int at = nest_.rank_ - 2; at >= 0; --at) {
        const Axis& axis = nest_.axes_[at];
        if (++index_[at] < axis.size) {
          offsets_ = run_ = run_ + axis.strides;
          return;
        }
        run_ = run_ + axis.strides * (1 - axis.size);
        index_[at] = 0;
      }
    }

   private:
    const Nest& nest_;
    Offsets run_{}, offsets_{};
    int64_t left_ = 1;
    int64_t index_[kMaxRank];
  };

  // Calls body(offsets, length) for each run of the positions from `begin` up to `end`.
  template <class Body>
  TLO_INLINE void for_each_run(int64_t begin, int64_t end, Body&& body) const {
    for (Cursor cursor(*this, begin);; cursor.next_run()) {
      const int64_t length = std::min(cursor.left_in_run(), end - begin);
      body(cursor.offsets(), length);
      if ((begin += length) == end) return;
    }
  }

  template <class Body>
  TLO_INLINE void for_each(int64_t begin, int64_t end, Body&& body) const {
    const Offsets step = inner().strides;
    for_each_run(begin, end, [&](Offsets offsets, int64_t length) TLO_INLINE_LAMBDA {
      for (; length > 0; --length, offsets = offsets + step) body(offsets);
    });
  }

  // Writes the offsets in `tensor` of `count` positions from `begin` on.
  void list_offsets(int tensor, int64_t begin, int64_t count, int64_t* offsets) const;

 private:
  int rank_ = 0;
  int64_t count_ = 1;
  Axis axes_[kMaxRank];
};

}  // namespace tlo
