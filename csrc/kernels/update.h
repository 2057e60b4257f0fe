// Optimizer steps on the rows of a table, applied to each row's gradient as soon as it is summed.
#pragma once

#include "kernels/bags.h"

namespace tlo {

// In the order of Rule in torch_lookup_ops/backends/types.py, which documents the fields below.
enum class Rule { kSgd, kAdagrad, kRowwiseAdagrad, kAdamW };

struct Update {
  Rule rule;
  double lr, weight_decay, eps, beta1, beta2, gain, correction;
  bool maximize, nesterov;
  uint64_t seed;
};

// Rows are contiguous. State is contiguous and in the accumulator type; unused slots are null.
struct Parameter {
  void* data;
  FloatType type;
  int64_t row_stride;
  void* state[3];
};

// Updates row targets[bag] with the sum of that bag of `values`. The targets are distinct.
void update_rows(const Update& update, const Parameter& parameter, const Table& values,
                 const Bags& bags, const int64_t* targets);

}  // namespace tlo
