// The ids of a collection of tables.
#include <vector>

#include "binding/bag_views.h"
#include "kernels/stack_ids.h"

namespace tlo {
namespace {

// `ids` is [samples, tables, length], or one axis that is cut at `starts`.
Tensor stack(Tensor ids, Tensor starts, std::vector<int64_t> sizes, int64_t policy,
             bool has_padding, int64_t padding) {
  const View view(ids);
  const int64_t table_count = sizes.size();
  const bool padded = view.rank() == 3;
  require(table_count > 0 && (!padded || view.sizes[1] == table_count),
          "ids do not fit the tables");
  const Segments bags = padded ? segments_of(view, view, view.sizes[0] * table_count, view.sizes[2])
                               : segments_of(view, View(starts), starts.numel() - 1, -1);
  std::vector<StackedTable> tables;
  tables.reserve(table_count);
  int64_t total = 0;
  for (const int64_t size : sizes) {
    const IndexRule rule =
        table_rule(size, 0, policy, has_padding, padding < 0 ? padding + size : padding);
    Indices own = indices_of(view, rule);
    if (padded && view.count > 0) {
      own.data = static_cast<const char*>(view.data) +
                 tables.size() * view.strides[1] * view.element_bytes;
      own.layout = Layout(view.sizes[0], view.strides[0]);
      own.layout.append(view.sizes[2], view.strides[2]);
    }
    tables.push_back({own, total});
    require(!__builtin_add_overflow(total, size, &total), "the tables have too many rows");
  }
  Tensor rows = allocate(view.sizes, aoti_torch_dtype_int64());
  if (view.count > 0)
    require_accepted(stack_ids(tables, bags, total, rows.mutable_data_ptr<int64_t>()));
  return rows;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(torch_lookup_ops_cpu, m) {
  m.def(
      "stack_ids(Tensor ids, Tensor starts, int[] sizes, int policy, bool has_padding, "
      "int padding) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(torch_lookup_ops_cpu, CPU, m) { m.impl("stack_ids", TORCH_BOX(&stack)); }

}  // namespace tlo
