#include "kernels/scatter.h"

#include <vector>

#include "kernels/group.h"
#include "kernels/scatter_tiles.h"
#include "runtime/memory.h"

namespace tlo {
namespace {

// Rows at least this wide repay the sorting of their indices.
constexpr int64_t kSortFromWidth = 8;

struct RowSplit {
  size_t leading_axes;
  int64_t width;
  int64_t value_stride;
};

// A row is the trailing axes along which the index is constant, the target contiguous and the
// values evenly spaced.
RowSplit split_off_row(const Selection& selection, const ScatterTarget& target) {
  RowSplit row{selection.axes.size(), 1, 1};
  for (; row.leading_axes > 0; --row.leading_axes) {
    const SelectionAxis& axis = selection.axes[row.leading_axes - 1];
    if (axis.size == 1) continue;
    if (row.width == 1) row.value_stride = axis.result_stride;
    if (axis.index_stride != 0 || axis.array_stride != row.width ||
        axis.result_stride != row.value_stride * row.width ||
        target.inner % (row.width * axis.size) != 0) {
      break;
    }
    row.width *= axis.size;
  }
  // An index smaller than the target can leave rows that do not start at multiples of the width.
  for (const SelectionAxis& axis : selection.axes.first(row.leading_axes)) {
    if (axis.size > 1 && axis.array_stride % row.width != 0) return {selection.axes.size(), 1, 1};
  }
  return row;
}

bool scatter_sorted(Selection selection, const RowSplit& row, FloatType type, const void* values,
                    const ScatterTarget& target) {
  std::vector<SelectionAxis> axes(selection.axes.begin(),
                                  selection.axes.begin() + row.leading_axes);
  for (SelectionAxis& axis : axes) axis.array_stride /= row.width;
  selection.axis_stride /= row.width;
  const Locator locator(selection, axes);
  const int64_t entries = locator.base.count();
  const int64_t elements = target.outer * selection.rule.size * target.inner;

  const Buffer<int64_t> storage(3 * entries + 1);
  Groups groups = Groups::within(storage.get(), entries, entries);
  const auto rows_of = [&](int64_t begin, int64_t count, int64_t* rows) {
    return locator.locate(begin, count, rows);
  };
  group({entries, nullptr, 1}, elements / row.width, rows_of, groups);

  const Table table{values, type, layout_of<&SelectionAxis::result_stride>(axes), row.width,
                    row.value_stride};
  sum_groups(table, groups, nullptr, elements / row.width, type, target.data);
  return groups.accepted;
}

}  // namespace

bool scatter_sum(const Selection& selection, FloatType type, const void* values,
                 const ScatterTarget& target) {
  const RowSplit row = split_off_row(selection, target);
  if (row.width < kSortFromWidth) {
    if (const auto accepted = scatter_in_tiles(selection, type, values, target)) return *accepted;
  }
  return scatter_sorted(selection, row, type, values, target);
}

}  // namespace tlo
