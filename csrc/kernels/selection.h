// Which elements of an array a lookup or a take reads. Both are
//   result[p] = array[base(p) + axis_stride * index(p)]
// for each position p of the result, and differ only in their strides.
#pragma once

#include <span>

#include "kernels/resolve.h"

namespace tlo {

// One axis of the result. Strides are in elements, and 0 where the operand does not vary.
struct SelectionAxis {
  int64_t size;
  int64_t index_stride;
  int64_t array_stride;
  int64_t result_stride;
};

struct Selection {
  std::span<const SelectionAxis> axes;
  const void* index_data;
  IndexType index_type;
  IndexRule rule;
  int64_t axis_stride;
};

template <int64_t SelectionAxis::* kStride>
Layout layout_of(std::span<const SelectionAxis> axes, int64_t scale = 1) {
  Layout layout;
  for (const SelectionAxis& axis : axes) layout.append(axis.size, axis.*kStride * scale);
  return layout;
}

// Turns positions into offsets in the array, times `scale`.
struct Locator {
  Indices indices;
  Layout base;
  int64_t axis_stride;

  Locator(const Selection& selection, std::span<const SelectionAxis> axes, int64_t scale = 1)
      : indices{selection.index_data, selection.index_type,
                layout_of<&SelectionAxis::index_stride>(axes), selection.rule},
        base(layout_of<&SelectionAxis::array_stride>(axes, scale)),
        axis_stride(selection.axis_stride * scale) {}

  // An offset is negative where the index names no row. `count` is at most kBlock.
  TLO_INLINE Found locate(int64_t begin, int64_t count, int64_t* offsets) const {
    const Found found = indices.resolve(begin, count, offsets);
    const int64_t stride = axis_stride, step = base.inner_stride();
    if (stride == 1 && step == 0 && base.is_one_run()) return found;
    if (base.has_short_runs()) {
      int64_t starts[kBlock];
      base.write_offsets(begin, count, starts);
      for (int64_t at = 0; at < count; ++at) {
        offsets[at] = (starts[at] + offsets[at] * stride) | offsets[at] >> 63;
      }
      return found;
    }
    base.for_each_run(begin, count, [&](int64_t start, int64_t done, int64_t length) {
      int64_t* run = offsets + done;
      for (int64_t at = 0; at < length; ++at, start += step) {
        run[at] = (start + run[at] * stride) | run[at] >> 63;
      }
    });
    return found;
  }
};

}  // namespace tlo
