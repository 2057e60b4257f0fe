// The log-probabilities of labels, and their gradient. Each reads the logits once.
#pragma once

#include "kernels/resolve.h"

namespace tlo {

// Where the classes of each position lie, in elements.
struct ClassLayout {
  Layout positions;
  int64_t class_stride;
};

struct LabelledLogits {
  const void* data;
  FloatType type;
  ClassLayout layout;
  int64_t classes;
  double temperature;
  const int64_t* labels;  // `per_position` each: a class, or a negative number to ignore.
  int64_t per_position;
};

// Writes one value per label and two norms per position: the largest logit, and the logarithm of
// the sum of exp((logit - largest) / temperature). Both are contiguous, in the accumulator type.
void log_softmax_take(const LabelledLogits& logits, void* values, void* norms);

// Writes every element of `gradient`, which has the logits' type.
void log_softmax_gradient(const LabelledLogits& logits, const void* upstream, const void* norms,
                          const ClassLayout& gradient_layout, void* gradient);

}  // namespace tlo
