// Products of looked-up rows and of looked-up matrices.
#include <vector>

#include "binding/bag_views.h"
#include "kernels/pool.h"
#include "kernels/row_matrices.h"
#include "kernels/row_products.h"
#include "runtime/memory.h"

#define FACTORS_SCHEMA \
  "Tensor[] tables, int[] codings, Tensor[] ids, int[] row_offsets, int[] policies"
#define FACTORS_PARAMETERS                                                           \
  std::vector<Tensor> tables, std::vector<int64_t> codings, std::vector<Tensor> ids, \
      std::vector<int64_t> row_offsets, std::vector<int64_t> policies

namespace tlo {
namespace {

// The first `matched` factors must have equally many ids.
std::vector<Factor> factors_of(const std::vector<Tensor>& tables, Sizes codings,
                               const std::vector<Tensor>& ids, Sizes row_offsets, Sizes policies,
                               int64_t matched) {
  const size_t count = tables.size();
  require(matched > 0 && codings.size() == count && ids.size() == count &&
              row_offsets.size() == count && policies.size() == count,
          "each factor needs a table, ids and a rule");
  std::vector<Factor> factors;
  factors.reserve(count);
  for (size_t at = 0; at < count; ++at) {
    const Table table = table_of(View(tables[at]), codings[at]);
    const IndexRule rule = table_rule(tables[at].size(0), row_offsets[at], policies[at]);
    factors.push_back({table, indices_of(View(ids[at]), rule)});
    require(table.width == factors[0].table.width &&
                accumulator_of(table.type) == accumulator_of(factors[0].table.type) &&
                (std::cmp_greater_equal(at, matched) || ids[at].numel() == ids[0].numel()),
            "the factors do not fit each other");
  }
  return factors;
}

Tensor multiply_rows(FACTORS_PARAMETERS) {
  const auto factors = factors_of(tables, codings, ids, row_offsets, policies, std::ssize(tables));
  const Table& table = factors[0].table;
  Tensor result = allocate({ids[0].numel(), table.width}, dtype_of(accumulator_of(table.type)));
  require_accepted(row_products(factors, result.mutable_data_ptr()));
  return result;
}

Tensor multiply_and_sum_rows(FACTORS_PARAMETERS) {
  const auto factors =
      factors_of(tables, codings, ids, row_offsets, policies, std::ssize(tables) - 1);
  const Factor& last = factors.back();
  const int64_t bags = ids[0].numel(), entries = ids.back().numel();
  const int64_t length = bags ? entries / bags : 0;
  require(bags * length == entries, "the bags do not cover the ids");
  Tensor result = allocate(View(ids.back()).sizes, dtype_of(accumulator_of(last.table.type)));
  require_accepted(
      product_dots({factors.data(), factors.size() - 1}, last, length, result.mutable_data_ptr()));
  return result;
}

Tensor sum_weighted_rows(FACTORS_PARAMETERS, Tensor weights, int64_t count) {
  const Factor factor = factors_of(tables, codings, ids, row_offsets, policies, 1)[0];
  const View view(ids[0]);
  require(view.rank() > 0, "bags need an axis");
  const FloatType type = accumulator_of(factor.table.type);
  const Segments segments = segments_of(view, view, count, view.sizes.back());
  const Bags bags = bags_of(view, segments, View(weights), type, factor.ids.rule);
  Tensor result = allocate({count, factor.table.width}, dtype_of(type));
  require_accepted(pool_into(factor.table, bags, false, nullptr, type, result.mutable_data_ptr()));
  return result;
}

GroupedEntries groups_of(const View& starts, const View& sources, int64_t vectors) {
  require(indices_of(sources, {.size = vectors}).all_accepted(), "an entry has no vector");
  return {segments_of(sources, starts, starts.count - 1, -1), sources.flat_int64(sources.count)};
}

// Each vector is a source at most once. Those that are none give zeros.
Tensor multiply_matrices(Tensor table, Tensor vectors, Tensor rows, Tensor starts, Tensor sources) {
  const View view(table), inputs(vectors);
  require(view.rank() == 3 && inputs.rank() == 2 && inputs.sizes[1] == view.sizes[2],
          "the vectors do not fit the matrices");
  const FloatType type = accumulator_of(view.float_type());
  const GroupedEntries groups = groups_of(View(starts), View(sources), inputs.sizes[0]);
  const int64_t* named = View(rows).flat_int64(groups.segments.count);
  require(rises(named, groups.segments.count, view.sizes[0] - 1, true),
          "rows must rise and lie in the table");
  Tensor result = allocate({inputs.sizes[0], view.sizes[1]}, dtype_of(type));
  if (sources.numel() < inputs.sizes[0]) {
    zero_fresh(result.mutable_data_ptr(), result.numel() * size_of(type));
  }
  matrix_products({view.data, view.float_type(), view.sizes[1], view.sizes[2], view.strides[0],
                   view.strides[1], view.strides[2]},
                  named, groups, inputs.flat(type, inputs.count), result.mutable_data_ptr());
  return result;
}

Tensor sum_outer_products(Tensor left, Tensor right, Tensor starts, Tensor sources) {
  const View a(left), b(right);
  require(a.rank() == 2 && b.rank() == 2 && a.sizes[0] == b.sizes[0], "the vectors do not pair up");
  const FloatType type = accumulator_of(a.float_type());
  const GroupedEntries groups = groups_of(View(starts), View(sources), a.sizes[0]);
  Tensor result = allocate({groups.segments.count, a.sizes[1], b.sizes[1]}, dtype_of(type));
  outer_sums(type, groups, a.flat(type, a.count), a.sizes[1], b.flat(type, b.count), b.sizes[1],
             result.mutable_data_ptr());
  return result;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(torch_lookup_ops_cpu, m) {
  m.def("row_products(" FACTORS_SCHEMA ") -> Tensor");
  m.def("product_dots(" FACTORS_SCHEMA ") -> Tensor");
  m.def("weighted_sums(" FACTORS_SCHEMA ", Tensor weights, int count) -> Tensor");
  m.def(
      "matrix_products(Tensor table, Tensor vectors, Tensor rows, Tensor starts, Tensor sources) "
      "-> Tensor");
  m.def("outer_sums(Tensor left, Tensor right, Tensor starts, Tensor sources) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(torch_lookup_ops_cpu, CPU, m) {
  m.impl("row_products", TORCH_BOX(&multiply_rows));
  m.impl("product_dots", TORCH_BOX(&multiply_and_sum_rows));
  m.impl("weighted_sums", TORCH_BOX(&sum_weighted_rows));
  m.impl("matrix_products", TORCH_BOX(&multiply_matrices));
  m.impl("outer_sums", TORCH_BOX(&sum_outer_products));
}

}  // namespace tlo
