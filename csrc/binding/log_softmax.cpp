// Log-probabilities of labels. Classes and labels lie along the last axis.
#include "kernels/log_softmax.h"

#include <vector>

#include "binding/tensors.h"
#include "runtime/memory.h"
#include "runtime/threads.h"

namespace tlo {
namespace {

ClassLayout class_layout(const View& view) {
  Layout positions;
  for (int64_t axis = 0; axis + 1 < view.rank(); ++axis) {
    positions.append(view.sizes[axis], view.count ? view.strides[axis] : 0);
  }
  return {positions, view.strides.back()};
}

// Checked logits, and the classes that their labels name.
struct Call {
  Call(const View& view, const View& labels, double temperature, int64_t ignore_index)
      : classes(labels.count) {
    const int64_t last = view.rank() - 1;
    require(last >= 0 && labels.rank() == view.rank() &&
                std::ranges::equal(view.sizes.first(last), labels.sizes.first(last)),
            "each position needs its own labels");
    require(temperature > 0 && std::isfinite(temperature), "the temperature must be positive");
    const Indices indices =
        indices_of(labels, {view.sizes[last], Policy::kError, 0, false, ignore_index});
    std::atomic<bool> accepted = true;
    parallel_for(labels.count, grain_for(8), [&](int64_t begin, int64_t end) {
      for (; begin < end; begin += kBlock) {
        const Found found = indices.resolve(begin, std::min(kBlock, end - begin), &classes[begin]);
        if (found == Found::kRefused) accepted = false;
      }
    });
    require_accepted(accepted);
    logits = {view.data,   view.float_type(), class_layout(view), view.sizes[last],
              temperature, classes.get(),     labels.sizes[last]};
  }

  Buffer<int64_t> classes;
  LabelledLogits logits;
};

std::tuple<Tensor, Tensor> take_labels(Tensor logits, Tensor labels, double temperature,
                                       int64_t ignore_index) {
  const View label_view(labels);
  const Call call(View(logits), label_view, temperature, ignore_index);
  const int32_t dtype = dtype_of(accumulator_of(call.logits.type));
  std::vector<int64_t> sizes(label_view.sizes.begin(), label_view.sizes.end());
  Tensor values = allocate(sizes, dtype);
  sizes.back() = 2;
  Tensor norms = allocate(sizes, dtype);
  log_softmax_take(call.logits, values.mutable_data_ptr(), norms.mutable_data_ptr());
  return {values, norms};
}

void write_gradient(Tensor logits, Tensor labels, double temperature, int64_t ignore_index,
                    Tensor upstream, Tensor norms, Tensor out) {
  const View view(logits), label_view(labels), gradient(out);
  const Call call(view, label_view, temperature, ignore_index);
  require(gradient.has_sizes(view.sizes) && gradient.dtype == view.dtype,
          "the gradient must be like the logits");
  if (view.count == 0) return;
  const FloatType type = accumulator_of(call.logits.type);
  advise_huge_pages(out.mutable_data_ptr(), gradient.count * gradient.element_bytes);
  log_softmax_gradient(call.logits, View(upstream).flat(type, label_view.count),
                       View(norms).flat(type, 2 * call.logits.layout.positions.count()),
                       class_layout(gradient), out.mutable_data_ptr());
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(torch_lookup_ops_cpu, m) {
  m.def(
      "log_softmax_take(Tensor logits, Tensor labels, float temperature, int ignore_index) -> "
      "(Tensor, Tensor)");
  m.def(
      "log_softmax_gradient(Tensor logits, Tensor labels, float temperature, int ignore_index, "
      "Tensor upstream, Tensor norms, Tensor(a!) out) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(torch_lookup_ops_cpu, CPU, m) {
  m.impl("log_softmax_take", TORCH_BOX(&take_labels));
  m.impl("log_softmax_gradient", TORCH_BOX(&write_gradient));
}

}  // namespace tlo
