// From tensors to the plain views that kernels take. The checks here keep kernels inside their
// buffers. Their messages are terse, because Python explains a refused call to the user.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <span>

#include "kernels/resolve.h"
#include "runtime/refuse.h"

namespace tlo {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using Sizes = std::span<const int64_t>;

inline void require(bool condition, const char* need) {
  if (!condition) refuse(need);
}

inline void require_accepted(bool accepted) {
  if (!accepted) refuse("an index is out of range");
}

// A dense CPU tensor that really has the memory its shape claims.
struct View {
  explicit View(const Tensor& tensor);

  int64_t rank() const { return sizes.size(); }
  Layout layout(int64_t first_axis = 0) const;
  FloatType float_type() const;
  IndexType index_type() const;
  bool has_sizes(Sizes wanted) const { return std::ranges::equal(sizes, wanted); }

  // The elements of a contiguous tensor of this type and length.
  const void* flat(FloatType type, int64_t length) const;
  const int64_t* flat_int64(int64_t length) const;

  const void* data;
  Sizes sizes, strides;
  int64_t count;
  int64_t element_bytes;
  int32_t dtype;
};

int32_t dtype_of(FloatType type);

// A contiguous tensor, on huge pages if it is large.
Tensor allocate(Sizes sizes, int32_t dtype);

inline Tensor allocate(std::initializer_list<int64_t> sizes, int32_t dtype) {
  return allocate(Sizes(sizes.begin(), sizes.size()), dtype);
}

Policy policy_of(int64_t code);

// The rule for the ids of a table.
IndexRule table_rule(int64_t rows, int64_t row_offset, int64_t policy, bool has_padding = false,
                     int64_t padding = 0);

inline Indices indices_of(const View& ids, const IndexRule& rule) {
  return {ids.data, ids.index_type(), ids.layout(), rule};
}

}  // namespace tlo
