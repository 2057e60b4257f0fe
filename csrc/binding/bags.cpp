// Operators over bags of ids.
#include <torch/csrc/stable/ops.h>

#include <vector>

#include "binding/bag_views.h"
#include "kernels/dequantize.h"
#include "kernels/group.h"
#include "kernels/pool.h"
#include "kernels/pool_max.h"
#include "kernels/row_dots.h"

#define BAG_SCHEMA                                                                 \
  "Tensor ids, Tensor starts, int count, int length, int row_offset, int policy, " \
  "bool has_padding, int padding"
#define BAG_PARAMETERS                                                                          \
  Tensor ids, Tensor starts, int64_t count, int64_t length, int64_t row_offset, int64_t policy, \
      bool has_padding, int64_t padding
#define BAG_REFERENCES                                                                        \
  const Tensor &ids, const Tensor &starts, int64_t count, int64_t length, int64_t row_offset, \
      int64_t policy, bool has_padding, int64_t padding
#define BAG_ARGUMENTS ids, starts, count, length, row_offset, policy, has_padding, padding
#define CODES_SCHEMA \
  "Tensor packed, int width, int bits, int group_size, bool is_signed, ScalarType dtype"
#define CODES_PARAMETERS \
  Tensor packed, int64_t width, int64_t bits, int64_t group_size, bool is_signed, ScalarType dtype
#define CODES_TABLE table_of(View(packed), width, bits, group_size, is_signed, dtype)

namespace tlo {
namespace {

Bags checked_bags(int64_t rows, FloatType type, const View& weights, BAG_REFERENCES) {
  const View indices(ids);
  return bags_of(indices, segments_of(indices, View(starts), count, length), weights, type,
                 table_rule(rows, row_offset, policy, has_padding, padding));
}

Tensor sum_of_rows(const Table& rows, const Tensor& weights, bool mean, BAG_REFERENCES) {
  const Bags bags = checked_bags(rows.rows.count(), rows.type, View(weights), BAG_ARGUMENTS);
  Tensor result = allocate({count, rows.width}, dtype_of(rows.type));
  require_accepted(pool_into(rows, bags, mean, nullptr, rows.type, result.mutable_data_ptr()));
  return result;
}

std::tuple<Tensor, Tensor> max_of_rows(const Table& rows, const Tensor& weights, bool with_winners,
                                       BAG_REFERENCES) {
  const Bags bags = checked_bags(rows.rows.count(), rows.type, View(weights), BAG_ARGUMENTS);
  require(!with_winners || ids.numel() <= INT32_MAX, "the gradient of max takes under 2^31 ids");
  Tensor result = allocate({count, rows.width}, dtype_of(rows.type));
  Tensor winners = allocate({with_winners ? count : 0, rows.width}, aoti_torch_dtype_int64());
  require_accepted(pool_max(rows, bags, result.mutable_data_ptr(),
                            with_winners ? winners.mutable_data_ptr<int64_t>() : nullptr));
  return {result, winners};
}

Tensor dots_of_rows(const Table& rows, const Tensor& vectors, BAG_REFERENCES) {
  const FloatType type = accumulator_of(rows.type);
  const View per_bag(vectors), no_weights(allocate({0}, dtype_of(type)));
  const Bags bags = checked_bags(rows.rows.count(), type, no_weights, BAG_ARGUMENTS);
  require(per_bag.has_sizes(std::array{count, rows.width}), "each bag needs one vector");
  Tensor result = allocate({ids.numel()}, dtype_of(type));
  require_accepted(
      row_dots(rows, bags, per_bag.flat(type, per_bag.count), result.mutable_data_ptr()));
  return result;
}

Tensor bag_sum(Tensor table, Tensor weights, bool mean, BAG_PARAMETERS) {
  return sum_of_rows(table_of(View(table)), weights, mean, BAG_ARGUMENTS);
}

std::tuple<Tensor, Tensor> bag_max(Tensor table, Tensor weights, bool with_winners,
                                   BAG_PARAMETERS) {
  return max_of_rows(table_of(View(table)), weights, with_winners, BAG_ARGUMENTS);
}

Tensor bag_dots(Tensor table, Tensor vectors, BAG_PARAMETERS) {
  return dots_of_rows(table_of(View(table)), vectors, BAG_ARGUMENTS);
}

// Quantized rows give float32 where the table's dtype is float64.
Tensor quantized_sum(CODES_PARAMETERS, Tensor weights, bool mean, BAG_PARAMETERS) {
  return sum_of_rows(CODES_TABLE, weights, mean, BAG_ARGUMENTS);
}

std::tuple<Tensor, Tensor> quantized_max(CODES_PARAMETERS, Tensor weights, bool with_winners,
                                         BAG_PARAMETERS) {
  return max_of_rows(CODES_TABLE, weights, with_winners, BAG_ARGUMENTS);
}

Tensor quantized_dots(CODES_PARAMETERS, Tensor vectors, BAG_PARAMETERS) {
  return dots_of_rows(CODES_TABLE, vectors, BAG_ARGUMENTS);
}

Tensor quantized_lookup(CODES_PARAMETERS, Tensor ids, int64_t row_offset, int64_t policy) {
  const Table rows = CODES_TABLE;
  const View view(ids);
  const Indices indices = indices_of(view, table_rule(rows.rows.count(), row_offset, policy));
  std::vector<int64_t> sizes(view.rank() + 1, width);
  std::ranges::copy(view.sizes, sizes.begin());
  Tensor result = allocate(sizes, dtype_of(rows.type));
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
  const auto make = [](int64_t size) { return allocate({size}, aoti_torch_dtype_int64()); };
  Tensor distinct = make(most), group_starts = make(most + 1), sources = make(entries);
  Tensor grouped = allocate({weight_view.count}, weight_view.dtype);
  Groups groups{distinct.mutable_data_ptr<int64_t>(), group_starts.mutable_data_ptr<int64_t>(),
                sources.mutable_data_ptr<int64_t>()};
  group_bags(bags, type, groups, grouped.mutable_data_ptr());
  require_accepted(groups.accepted);
  const int64_t kept = groups.starts[groups.count];
  const auto head = [](Tensor& tensor, int64_t size) {
    return size < tensor.numel() ? torch::stable::narrow(tensor, 0, 0, size) : tensor;
  };
  return {head(distinct, groups.count), head(group_starts, groups.count + 1), head(sources, kept),
          head(grouped, kept)};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(torch_lookup_ops_cpu, m) {
  m.def("bag_sum(Tensor table, Tensor weights, bool mean, " BAG_SCHEMA ") -> Tensor");
  m.def("bag_max(Tensor table, Tensor weights, bool with_winners, " BAG_SCHEMA
        ") -> (Tensor, Tensor)");
  m.def("bag_dots(Tensor table, Tensor vectors, " BAG_SCHEMA ") -> Tensor");
  m.def("quantized_sum(" CODES_SCHEMA ", Tensor weights, bool mean, " BAG_SCHEMA ") -> Tensor");
  m.def("quantized_max(" CODES_SCHEMA ", Tensor weights, bool with_winners, " BAG_SCHEMA
        ") -> (Tensor, Tensor)");
  m.def("quantized_dots(" CODES_SCHEMA ", Tensor vectors, " BAG_SCHEMA ") -> Tensor");
  m.def("quantized_lookup(" CODES_SCHEMA ", Tensor ids, int row_offset, int policy) -> Tensor");
  m.def("bag_groups(int rows, Tensor weights, " BAG_SCHEMA ") -> (Tensor, Tensor, Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(torch_lookup_ops_cpu, CPU, m) {
  m.impl("bag_sum", TORCH_BOX(&bag_sum));
  m.impl("bag_max", TORCH_BOX(&bag_max));
  m.impl("bag_dots", TORCH_BOX(&bag_dots));
  m.impl("quantized_sum", TORCH_BOX(&quantized_sum));
  m.impl("quantized_max", TORCH_BOX(&quantized_max));
  m.impl("quantized_dots", TORCH_BOX(&quantized_dots));
  m.impl("quantized_lookup", TORCH_BOX(&quantized_lookup));
  m.impl("bag_groups", TORCH_BOX(&bag_groups));
}

}  // namespace tlo
