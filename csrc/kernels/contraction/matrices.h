// A contraction of two operands, seen as matrix products.
#pragma once

#include "kernels/contraction/contraction.h"
#include "kernels/contraction/pack.h"
#include "runtime/memory.h"

namespace tlo {

inline constexpr int kLeft = 0, kRight = 1;

// Batches of [rows, depth] times [depth, columns].
struct Matrices {
  Matrices(const Contraction& problem, int left, int right) : depth(problem.summed) {
    for (const Axis& axis : problem.kept) {
      (axis.strides[right] == 0 ? rows : axis.strides[left] == 0 ? columns : batch).append(axis);
    }
    rows.follow(kResult), columns.follow(kResult), batch.follow(kResult);
    // Columns that the result keeps apart count as batches, if enough remain for a vector.
    if (const Axis inner = columns.inner();
        inner.strides[kResult] == 1 && inner.size >= problem.lanes()) {
      while (!columns.is_contiguous(kResult)) batch.append(columns.remove(0));
    }
  }

  Nest batch, rows, columns, depth;
};

// The offsets in two tensors of a block's rows, columns or depths. Blocks often repeat them.
class BlockAxis {
 public:
  BlockAxis(const Nest& nest, int first, int second, int64_t most)
      : nest_(nest), tensors_{first, second}, offsets_(2 * most) {
    for (int at = 0; at < 2; ++at) {
      places_[at] = {offsets_.get() + at * most, 0, nest.is_contiguous(tensors_[at])};
    }
  }

  void move_to(int64_t begin, int64_t count) {
    if (begin == begin_ && count == this->count()) return;
    begin_ = begin;
    for (int at = 0; at < 2; ++at) {
      nest_.list_offsets(tensors_[at], begin, count, const_cast<int64_t*>(places_[at].offsets));
      places_[at].count = count;
    }
  }

  int64_t begin() const { return begin_; }
  int64_t count() const { return places_[0].count; }
  const Places& in(int tensor) const { return places_[tensor == tensors_[1]]; }

 private:
  const Nest& nest_;
  const int tensors_[2];
  const Buffer<int64_t> offsets_;
  Places places_[2];
  int64_t begin_ = -1;
};

}  // namespace tlo
