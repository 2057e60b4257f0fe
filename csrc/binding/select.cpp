// Lookup and take, and their transposes.
#include <vector>

#include "binding/tensors.h"
#include "kernels/gather.h"
#include "kernels/scatter.h"
#include "runtime/memory.h"

namespace tlo {
namespace {

struct Shape {
  Sizes sizes, strides;
};

// A selection that owns its axes.
struct Plan {
  std::vector<SelectionAxis> axes;
  std::vector<int64_t> result_sizes;
  const View& indices;
  IndexRule rule;
  int64_t axis;
  int64_t axis_stride;

  Plan(const Shape& array, const View& indices, const IndexRule& rule, int64_t axis)
      : indices(indices), rule(rule), axis(axis), axis_stride(array.strides[axis]) {
    axes.reserve(array.sizes.size() + indices.rank());
    result_sizes.reserve(axes.capacity());
  }

  void add_axis(int64_t size, int64_t index_stride, int64_t array_stride) {
    axes.push_back({size, index_stride, array_stride, 0});
    result_sizes.push_back(size);
  }

  Selection selection() const {
    return {axes, indices.data, indices.index_type(), rule, axis_stride};
  }
  void check_indices() const { require_accepted(indices_of(indices, rule).all_accepted()); }
};

Plan plan_lookup(const Shape& table, const View& ids, int64_t row_offset, int64_t policy,
                 bool has_padding = false, int64_t padding = 0) {
  require(!table.sizes.empty(), "the table needs an axis");
  Plan plan(table, ids, table_rule(table.sizes[0], row_offset, policy, has_padding, padding), 0);
  for (int64_t axis = 0; axis < ids.rank(); ++axis)
    plan.add_axis(ids.sizes[axis], ids.strides[axis], 0);
  for (size_t axis = 1; axis < table.sizes.size(); ++axis) {
    plan.add_axis(table.sizes[axis], 0, table.strides[axis]);
  }
  return plan;
}

Plan plan_take(const Shape& x, const View& indices, int64_t along, bool broadcast, int64_t policy) {
  const int64_t rank = x.sizes.size();
  require(rank == indices.rank() && -rank <= along && along < rank, "ranks or axis do not fit");
  if (along < 0) along += rank;
  Plan plan(x, indices,
            {.size = x.sizes[along], .policy = policy_of(policy), .counts_from_end = true}, along);
  for (int64_t axis = 0; axis < rank; ++axis) {
    const int64_t have = x.sizes[axis], want = indices.sizes[axis];
    if (axis == along || (broadcast && have == 1)) {
      plan.add_axis(want, indices.strides[axis], 0);
    } else if (broadcast && want == 1) {
      plan.add_axis(have, 0, x.strides[axis]);
    } else {
      require(broadcast ? want == have : want <= have, "shapes do not fit");
      plan.add_axis(want, indices.strides[axis], x.strides[axis]);
    }
  }
  return plan;
}

void run_gather(const Plan& plan, const View& array, const Tensor& result) {
  if (result.numel() == 0) return plan.check_indices();
  require_accepted(
      gather(plan.selection(), array.data, array.element_bytes, result.mutable_data_ptr()));
}

Tensor gather_new(const Plan& plan, const View& array) {
  Tensor result = allocate(plan.result_sizes, array.dtype);
  run_gather(plan, array, result);
  return result;
}

bool overlaps(const View& a, const View& b) {
  if (a.count == 0 || b.count == 0) return false;
  const auto start = [](const View& view) { return reinterpret_cast<uintptr_t>(view.data); };
  const auto end = [&](const View& view) {
    return start(view) + (view.layout().offset_of(view.count - 1) + 1) * view.element_bytes;
  };
  return start(a) < end(b) && start(b) < end(a);
}

// Returns false, with nothing written, if `out` is strided or shares memory with an input.
bool gather_into(const Plan& plan, const View& array, const Tensor& out) {
  const View view(out);
  require(view.dtype == array.dtype && view.has_sizes(plan.result_sizes), "out does not fit");
  if (!view.layout().is_contiguous() || overlaps(view, array) || overlaps(view, plan.indices)) {
    return false;
  }
  plan.check_indices();
  run_gather(plan, array, out);
  return true;
}

template <class MakePlan>
Tensor scatter_new(const Tensor& values, Sizes sizes, const MakePlan& make_plan) {
  const View source(values);
  const FloatType type = source.float_type();
  Tensor result = allocate(sizes, source.dtype);
  const View array(result);
  Plan plan = make_plan(Shape{array.sizes, array.strides});
  require(source.has_sizes(plan.result_sizes), "the gradient has the wrong shape");
  void* data = result.mutable_data_ptr();
  if (source.count == 0 || array.count == 0) {
    plan.check_indices();
    zero_fresh(data, array.count * array.element_bytes);
    return result;
  }
  for (int64_t axis = 0; axis < source.rank(); ++axis)
    plan.axes[axis].result_stride = source.strides[axis];
  const ScatterTarget target{data, array.count / plan.rule.size / plan.axis_stride,
                             plan.axis_stride};
  require_accepted(scatter_sum(plan.selection(), type, source.data, target));
  return result;
}

Tensor lookup(Tensor table, Tensor ids, int64_t row_offset, int64_t policy) {
  const View array(table), indices(ids);
  return gather_new(plan_lookup({array.sizes, array.strides}, indices, row_offset, policy), array);
}

bool lookup_into(Tensor table, Tensor ids, int64_t row_offset, int64_t policy, Tensor out) {
  const View array(table), indices(ids);
  return gather_into(plan_lookup({array.sizes, array.strides}, indices, row_offset, policy), array,
                     out);
}

Tensor lookup_transpose(Tensor values, Tensor ids, int64_t rows, int64_t row_offset, int64_t policy,
                        bool has_padding, int64_t padding) {
  const View indices(ids), source(values);
  require(source.rank() >= indices.rank(), "the gradient has the wrong rank");
  std::vector<int64_t> sizes{rows};
  sizes.insert(sizes.end(), source.sizes.begin() + indices.rank(), source.sizes.end());
  return scatter_new(values, sizes, [&](const Shape& table) {
    return plan_lookup(table, indices, row_offset, policy, has_padding, padding);
  });
}

Tensor take(Tensor x, Tensor indices, int64_t axis, bool broadcast, int64_t policy) {
  const View array(x), view(indices);
  return gather_new(plan_take({array.sizes, array.strides}, view, axis, broadcast, policy), array);
}

bool take_into(Tensor x, Tensor indices, int64_t axis, bool broadcast, int64_t policy, Tensor out) {
  const View array(x), view(indices);
  return gather_into(plan_take({array.sizes, array.strides}, view, axis, broadcast, policy), array,
                     out);
}

Tensor take_transpose(Tensor values, Tensor indices, std::vector<int64_t> sizes, int64_t axis,
                      bool broadcast, int64_t policy) {
  const View view(indices);
  return scatter_new(values, sizes,
                     [&](const Shape& x) { return plan_take(x, view, axis, broadcast, policy); });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(torch_lookup_ops_cpu, m) {
  m.def("lookup(Tensor table, Tensor ids, int row_offset, int policy) -> Tensor");
  m.def(
      "lookup_into(Tensor table, Tensor ids, int row_offset, int policy, Tensor(a!) out) -> bool");
  m.def(
      "lookup_transpose(Tensor values, Tensor ids, int rows, int row_offset, int policy, "
      "bool has_padding, int padding) -> Tensor");
  m.def("take(Tensor x, Tensor indices, int axis, bool broadcast, int policy) -> Tensor");
  m.def(
      "take_into(Tensor x, Tensor indices, int axis, bool broadcast, int policy, Tensor(a!) out) "
      "-> bool");
  m.def(
      "take_transpose(Tensor values, Tensor indices, int[] sizes, int axis, bool broadcast, "
      "int policy) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(torch_lookup_ops_cpu, CPU, m) {
  m.impl("lookup", TORCH_BOX(&lookup));
  m.impl("lookup_into", TORCH_BOX(&lookup_into));
  m.impl("lookup_transpose", TORCH_BOX(&lookup_transpose));
  m.impl("take", TORCH_BOX(&take));
  m.impl("take_into", TORCH_BOX(&take_into));
  m.impl("take_transpose", TORCH_BOX(&take_transpose));
}

}  // namespace tlo
