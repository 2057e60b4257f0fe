// Operators that consume a grouped gradient: RowSums in torch_lookup_ops/backends/types.py.
#include "binding/bag_views.h"
#include "kernels/pool.h"
#include "kernels/update.h"
#include "runtime/memory.h"

#define SUMS_SCHEMA "Tensor values, Tensor starts, Tensor sources, Tensor weights"
#define SUMS_PARAMETERS Tensor values, Tensor starts, Tensor sources, Tensor weights

namespace tlo {
namespace {

struct RowSums {
  Table table;
  Bags bags;

  RowSums(SUMS_PARAMETERS)
      : table(table_of(View(values))),
        bags(bags_of(View(sources),
                     segments_of(View(sources), View(starts), starts.numel() - 1, -1),
                     View(weights), table.type, {.size = values.size(0)})) {}

  int64_t count() const { return bags.segments.count; }

  const int64_t* targets(const Tensor& rows, int64_t row_limit) const {
    const int64_t* data = View(rows).flat_int64(count());
    require(rises(data, count(), row_limit - 1, true), "rows must rise and lie in the table");
    return data;
  }

  FloatType sum_type() const { return accumulator_of(table.type); }
};

Tensor sums_compact(SUMS_PARAMETERS) {
  const RowSums sums(values, starts, sources, weights);
  Tensor result = allocate({sums.count(), sums.table.width}, dtype_of(sums.sum_type()));
  require_accepted(
      pool_into(sums.table, sums.bags, false, nullptr, sums.sum_type(), result.mutable_data_ptr()));
  return result;
}

Tensor sums_squared(SUMS_PARAMETERS) {
  const RowSums sums(values, starts, sources, weights);
  Tensor result = allocate({sums.table.width ? sums.count() : 0}, dtype_of(sums.sum_type()));
  require_accepted(pool_squares(sums.table, sums.bags, result.mutable_data_ptr()));
  return result;
}

// The result has the dtype of `like`.
Tensor sums_dense(SUMS_PARAMETERS, Tensor rows, int64_t row_limit, Tensor like) {
  const RowSums sums(values, starts, sources, weights);
  const FloatType type = View(like).float_type();
  require(accumulator_of(type) == sums.sum_type(), "the values do not fit the result's dtype");
  Tensor result = allocate({row_limit, sums.table.width}, dtype_of(type));
  const int64_t* targets = sums.targets(rows, row_limit);
  void* data = result.mutable_data_ptr();
  zero_fresh(data, result.numel() * size_of(type));
  require_accepted(pool_into(sums.table, sums.bags, false, targets, type, data));
  return result;
}

void sums_update(SUMS_PARAMETERS, Tensor rows, Tensor table, Tensor state0, Tensor state1,
                 Tensor state2, int64_t rule, double lr, double weight_decay, double eps,
                 double beta1, double beta2, double gain, double correction, bool maximize,
                 bool nesterov, int64_t seed) {
  const RowSums sums(values, starts, sources, weights);
  const View view(table);
  const Table target = table_of(view);
  require(0 <= rule && rule <= static_cast<int>(Rule::kAdamW), "unknown rule");
  require(target.width == sums.table.width && accumulator_of(target.type) == sums.sum_type(),
          "the gradient does not fit the table");
  if (view.count == 0) return;
  require((target.width == 1 || target.column_stride == 1) &&
              (view.sizes[0] == 1 || view.strides[0] >= target.width),
          "the table's rows must be contiguous and apart");
  const Update update{static_cast<Rule>(rule),
                      lr,
                      weight_decay,
                      eps,
                      beta1,
                      beta2,
                      gain,
                      correction,
                      maximize,
                      nesterov,
                      static_cast<uint64_t>(seed)};
  Parameter parameter{table.mutable_data_ptr(), target.type, view.strides[0], {}};
  const int needed = update.rule == Rule::kSgd ? 0 : update.rule == Rule::kAdamW ? 2 : 1;
  const Tensor* states[] = {&state0, &state1, &state2};
  for (int slot = 0; slot < 3; ++slot) {
    if (slot >= needed && states[slot]->numel() == 0) break;
    View(*states[slot])
        .flat(sums.sum_type(), update.rule == Rule::kRowwiseAdagrad ? view.sizes[0] : view.count);
    parameter.state[slot] = states[slot]->mutable_data_ptr();
  }
  const int64_t* targets = sums.targets(rows, view.sizes[0]);
  require_accepted(sums.bags.ids.all_accepted());
  update_rows(update, parameter, sums.table, sums.bags, targets);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(torch_lookup_ops_cpu, m) {
  m.def("sums_compact(" SUMS_SCHEMA ") -> Tensor");
  m.def("sums_squared(" SUMS_SCHEMA ") -> Tensor");
  m.def("sums_dense(" SUMS_SCHEMA ", Tensor rows, int row_limit, Tensor like) -> Tensor");
  m.def("sums_update(" SUMS_SCHEMA
        ", Tensor rows, Tensor(a!) table, Tensor(b!) state0, Tensor(c!) state1, Tensor(d!) state2, "
        "int rule, float lr, float weight_decay, float eps, float beta1, float beta2, float gain, "
        "float correction, bool maximize, bool nesterov, int seed) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(torch_lookup_ops_cpu, CPU, m) {
  m.impl("sums_compact", TORCH_BOX(&sums_compact));
  m.impl("sums_squared", TORCH_BOX(&sums_squared));
  m.impl("sums_dense", TORCH_BOX(&sums_dense));
  m.impl("sums_update", TORCH_BOX(&sums_update));
}

}  // namespace tlo
