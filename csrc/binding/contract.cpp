// One step of an einsum.
#include <vector>

#include "binding/tensors.h"
#include "kernels/contraction/contraction.h"
#include "runtime/memory.h"

namespace tlo {
namespace {

// `labels` number the axes of each operand in turn, and then those of the result.
Tensor contract_tensors(std::initializer_list<const Tensor*> operands,
                        const std::vector<int64_t>& labels) {
  Contraction problem;
  problem.operand_count = 0;
  std::vector<Axis> axes(labels.size(), Axis{-1, {}});
  auto label = labels.begin();
  const auto next_axis = [&]() -> Axis& {
    require(label != labels.end() && *label >= 0 && *label < std::ssize(axes), "labels do not fit");
    return axes[*label++];
  };
  for (const Tensor* tensor : operands) {
    const View view(*tensor);
    const int at = problem.operand_count++;
    require(at == 0 || view.float_type() == problem.type, "operands must have one dtype");
    problem.type = view.float_type(), problem.operands[at] = view.data;
    for (int64_t dim = 0; dim < view.rank(); ++dim) {
      Axis& axis = next_axis();
      require(axis.size < 0 || axis.size == view.sizes[dim], "a label has two sizes");
      axis.size = view.sizes[dim];
      if (axis.size > 1) axis.strides[at] += view.strides[dim];
    }
  }
  std::fill(problem.operands + problem.operand_count, std::end(problem.operands), nullptr);

  std::vector<int64_t> sizes(labels.end() - label);
  for (int64_t& size : sizes) size = next_axis().size;
  Tensor result = allocate(sizes, dtype_of(problem.type));
  problem.result = result.mutable_data_ptr();
  if (result.numel() == 0) return result;
  int64_t count = 1, terms = 1;
  for (size_t dim = sizes.size(); dim-- > 0; count *= sizes[dim]) {
    axes[*--label].strides[kResult] += count;
  }

  for (const Axis& axis : axes) {
    if (axis.size < 0 || terms == 0) continue;
    require(!__builtin_mul_overflow(terms, axis.size, &terms), "the sum has more than 2^63 terms");
    (axis.strides[kResult] != 0 ? problem.kept : problem.summed).append(axis);
  }
  if (terms == 0 || problem.kept.count() < count) {
    require(terms == 0 || problem.summed.rank() == 0, "a diagonal is written after the sums");
    zero_fresh(problem.result, count * size_of(problem.type));
  }
  if (terms > 0) contract(problem);
  return result;
}

Tensor contract1(std::vector<int64_t> labels, Tensor a) { return contract_tensors({&a}, labels); }

Tensor contract2(std::vector<int64_t> labels, Tensor a, Tensor b) {
  return contract_tensors({&a, &b}, labels);
}

Tensor contract3(std::vector<int64_t> labels, Tensor a, Tensor b, Tensor c) {
  return contract_tensors({&a, &b, &c}, labels);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(torch_lookup_ops_cpu, m) {
  m.def("contract1(int[] labels, Tensor a) -> Tensor");
  m.def("contract2(int[] labels, Tensor a, Tensor b) -> Tensor");
  m.def("contract3(int[] labels, Tensor a, Tensor b, Tensor c) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(torch_lookup_ops_cpu, CPU, m) {
  m.impl("contract1", TORCH_BOX(&contract1));
  m.impl("contract2", TORCH_BOX(&contract2));
  m.impl("contract3", TORCH_BOX(&contract3));
}

}  // namespace tlo
