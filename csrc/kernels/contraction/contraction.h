// Sums of products of up to three strided tensors: one step of an einsum.
#pragma once

#include "kernels/contraction/nest.h"
#include "kernels/dtype.h"

namespace tlo {

// For each position of `kept`, the result is the sum over `summed` of the operands' product.
// If anything is summed, the positions of `kept` fill the result without gaps.
struct Contraction {
  FloatType type;
  int operand_count;
  const void* operands[kMaxOperands];
  void* result;
  Nest kept, summed;

  void swap_operands(int first, int second) {
    std::swap(operands[first], operands[second]);
    kept.swap_tensors(first, second), summed.swap_tensors(first, second);
  }

  // The operand, or kResult, with the most elements.
  int largest_tensor() const;

  int64_t lanes() const { return kVectorBytes / size_of(accumulator_of(type)); }
};

// Runs the cheapest method for these sizes and strides, with the same bits at any thread count.
void contract(Contraction& problem);

}  // namespace tlo
