// Operators over bags of ids.
#include <torch/csrc/stable/ops.h>

#include <vector>

#include "binding/bag_views.h"
#include "kernels/dequantize.h"
#include "kernels/group.h"
#include "kernels/pool.h"
#include "kernels/pool_max.h"
#include "kernels/row_dots.h"
#include "runtime/memory.h"

#define BAG_SCHEMA                                                                 \
  "Tensor ids, Tensor starts, int count, int length, int row_offset, int policy, " \
  "bool has_padding, int padding"
#define BAG_PARAMETERS                                                                          \
  Tensor ids, Tensor starts, int64_t count, int64_t length, int64_t row_offset, int64_t policy, \
      bool has_padding, int64_t padding
#define BAG_ARGUMENTS ids, starts, count, length, row_offset, policy, has_padding, padding

namespace tlo {
namespace {

Bags checked_bags(int64_t rows, FloatType type, const View& weights, BAG_PARAMETERS) {
  const View indices(ids);
  return bags_of(indices, segments_of(indices, View(starts), count, length), weights, type,
                 table_rule(rows, row_offset, policy, has_padding, padding));
}

Tensor bag_sum(Tensor table, int64_t coding, Tensor weights, bool mean, BAG_PARAMETERS) {
  const Table rows = table_of(View(table), coding);
  const Bags bags = checked_bags(table.size(0), rows.type, View(weights), BAG_ARGUMENTS);
  Tensor result = allocate({count, rows.width}, dtype_of(rows.type));
  require_accepted(pool_into(rows, bags, mean, nullptr, rows.type, result.mutable_data_ptr()));
  return result;
}

std::tuple<Tensor, Tensor> bag_max(Tensor table, int64_t coding, Tensor weights, bool with_winners,
                                   BAG_PARAMETERS) {
  const Table rows = table_of(View(table), coding);
  const Bags bags = checked_bags(table.size(0), rows.type, View(weights), BAG_ARGUMENTS);
  require(!with_winners || ids.numel() <= INT32_MAX, "the gradient of max takes under 2^31 ids");
  Tensor result = allocate({count, rows.width}, dtype_of(rows.type));
  Tensor winners = allocate({with_winners ? count : 0, rows.width}, aoti_torch_dtype_int64());
  require_accepted(pool_max(rows, bags, result.mutable_data_ptr(),
                            with_winners ? winners.mutable_data_ptr<int64_t>() : nullptr));
  return {result, winners};
}

Tensor bag_dots(Tensor table, int64_t coding, Tensor vectors, BAG_PARAMETERS) {
  const Table rows = table_of(View(table), coding);
  const FloatType type = accumulator_of(rows.type);
  const View per_bag(vectors), no_weights(allocate({0}, dtype_of(type)));
  const Bags bags = checked_bags(table.size(0), type, no_weights, BAG_ARGUMENTS);
  require(per_bag.has_sizes(std::array{count, rows.width}), "each bag needs one vector");
  Tensor result = allocate(View(ids).sizes, dtype_of(type));
  require_accepted(
      row_dots(rows, bags, per_bag.flat(type, per_bag.count), result.mutable_data_ptr()));
  return result;
}

// The shape of `leading` rows of the table.
std::vector<int64_t> with_width(Sizes leading, const Table& table) {
  std::vector<int64_t> sizes(leading.size() + 1, table.width);
  std::ranges::copy(leading, sizes.begin());
  return sizes;
}

// bag_sum for arguments as users give them, which spares a small call its work in Python.
// `ends` is how many more offsets there are than bags, or -1 for bags along the last axis.
Tensor sum_given_bags(Tensor table, int64_t coding, Tensor ids, Tensor offsets, int64_t ends,
                      Tensor weights, bool mean, int64_t row_offset, int64_t policy,
                      int64_t padding) {
  const Table rows = table_of(View(table), coding);
  const View view(ids);
  require(ends < 0 ? view.rank() > 0 : view.rank() == 1 && ends <= 1, "ids do not make bags");
  std::vector<int64_t> sizes = with_width(view.sizes.first(view.rank() - 1), rows);
  Buffer<int64_t> starts;
  Segments segments{1, nullptr, view.sizes.back()};
  if (ends < 0) {
    require(view.count > 0, "there are no ids");
    segments.count = view.count / segments.length;
  } else {
    const View given(offsets);
    require(given.rank() == 1 && given.count > 0, "offsets need one axis");
    starts = Buffer<int64_t>(given.count + 1);
    starts[given.count] = view.count;
    const Indices places = indices_of(given, {view.count + 1});
    for (int64_t at = 0; at < given.count; at += kBlock) {
      places.resolve(at, std::min(kBlock, given.count - at), &starts[at]);
    }
    segments = segments_at(starts.get(), given.count - ends, view.count);
    sizes.insert(sizes.begin(), segments.count);
  }
  require(
      padding < 0 || (padding >= row_offset && __int128{padding} - row_offset < rows.rows.count()),
      "padding names no row");
  const IndexRule rule = table_rule(rows.rows.count(), row_offset, policy, padding >= 0, padding);
  const Bags bags = bags_of(view, segments, View(weights), rows.type, rule);
  Tensor result = allocate(sizes, dtype_of(rows.type));
  require_accepted(pool_into(rows, bags, mean, nullptr, rows.type, result.mutable_data_ptr()));
  return result;
}

Tensor quantized_lookup(Tensor packed, int64_t coding, Tensor ids, int64_t row_offset,
                        int64_t policy) {
  require(coding != 0, "the table must be quantized");
  const Table rows = table_of(View(packed), coding);
  const View view(ids);
  const Indices indices = indices_of(view, table_rule(rows.rows.count(), row_offset, policy));
  Tensor result = allocate(with_width(view.sizes, rows), dtype_of(rows.type));
  require_accepted(dequantize_rows(rows, indices, result.mutable_data_ptr()));
  return result;
}

// Returns rows, starts, sources and weights, as in kernels/group.h.
std::tuple<Tensor, Tensor, Tensor, Tensor> bag_groups(int64_t rows, Tensor weights,
                                                      BAG_PARAMETERS) {
  const View weight_view(weights);
  const FloatType type = weight_view.float_type();
  const Bags bags = checked_bags(rows, type, weight_view, BAG_ARGUMENTS);
  const int64_t entries = ids.numel(), most = std::min(entries, rows);
  // One block, because malloc gives several large ones back to the system after every step.
  Tensor index = allocate({entries + 2 * most + 1}, aoti_torch_dtype_int64());
  Tensor grouped = allocate({weight_view.count}, weight_view.dtype);
  Groups groups = Groups::within(index.mutable_data_ptr<int64_t>(), entries, most);
  group_bags(bags, type, groups, grouped.mutable_data_ptr());
  require_accepted(groups.accepted);
  const int64_t kept = groups.starts[groups.count];
  using torch::stable::narrow;
  return {narrow(index, 0, entries, groups.count),
          narrow(index, 0, entries + most, groups.count + 1), narrow(index, 0, 0, kept),
          kept < grouped.numel() ? narrow(grouped, 0, 0, kept) : grouped};
}

// The result has the dtype of `like`.
Tensor bag_transpose(Tensor values, Tensor weights, int64_t rows, Tensor like, BAG_PARAMETERS) {
  const Table per_bag = table_of(View(values));
  const FloatType type = View(like).float_type(), sum_type = accumulator_of(type);
  require(values.size(0) == count && accumulator_of(per_bag.type) == sum_type,
          "the values do not fit the bags or the result's dtype");
  const Bags bags = checked_bags(rows, type, View(weights), BAG_ARGUMENTS);
  Tensor result = allocate({rows, per_bag.width}, dtype_of(type));
  const int64_t entries = ids.numel(), most = std::min(entries, rows);
  const Buffer<int64_t> index(entries + 2 * most + 1);
  const Buffer<char> grouped(bags.weights ? entries * size_of(sum_type) : 0);
  Groups groups = Groups::within(index.get(), entries, most);
  group_bags(bags, sum_type, groups, grouped.get());
  require_accepted(groups.accepted);
  sum_groups(per_bag, groups, bags.weights ? grouped.get() : nullptr, rows, type,
             result.mutable_data_ptr());
  return result;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(torch_lookup_ops_cpu, m) {
  m.def("bag_sum(Tensor table, int coding, Tensor weights, bool mean, " BAG_SCHEMA ") -> Tensor");
  m.def("bag_max(Tensor table, int coding, Tensor weights, bool with_winners, " BAG_SCHEMA
        ") -> (Tensor, Tensor)");
  m.def("bag_dots(Tensor table, int coding, Tensor vectors, " BAG_SCHEMA ") -> Tensor");
  m.def(
      "sum_given_bags(Tensor table, int coding, Tensor ids, Tensor offsets, int ends, Tensor "
      "weights, bool mean, int row_offset, int policy, int padding) -> Tensor");
  m.def(
      "quantized_lookup(Tensor packed, int coding, Tensor ids, int row_offset, int policy) -> "
      "Tensor");
  m.def("bag_transpose(Tensor values, Tensor weights, int rows, Tensor like, " BAG_SCHEMA
        ") -> Tensor");
  m.def("bag_groups(int rows, Tensor weights, " BAG_SCHEMA ") -> (Tensor, Tensor, Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(torch_lookup_ops_cpu, CPU, m) {
  m.impl("bag_sum", TORCH_BOX(&bag_sum));
  m.impl("bag_max", TORCH_BOX(&bag_max));
  m.impl("bag_dots", TORCH_BOX(&bag_dots));
  m.impl("sum_given_bags", TORCH_BOX(&sum_given_bags));
  m.impl("quantized_lookup", TORCH_BOX(&quantized_lookup));
  m.impl("bag_transpose", TORCH_BOX(&bag_transpose));
  m.impl("bag_groups", TORCH_BOX(&bag_groups));
}

}  // namespace tlo
