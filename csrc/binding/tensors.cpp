#include "binding/tensors.h"

#include <torch/csrc/stable/ops.h>

#include <vector>

#include "runtime/memory.h"

namespace tlo {

View::View(const Tensor& tensor) {
  int32_t layout;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_layout(tensor.get(), &layout));
  require(tensor.defined() && tensor.is_cpu() && layout == aoti_torch_layout_strided(),
          "tensors must be dense and on the CPU");
  const auto shape = tensor.sizes();
  sizes = {shape.data(), shape.size()};
  strides = {tensor.strides().data(), shape.size()};
  count = tensor.numel();
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &dtype));
  element_bytes = aoti_torch_dtype_element_size(dtype);
  data = nullptr;
  if (count == 0) return;
  // FSDP and others free a tensor's storage while keeping its shape.
  int64_t stored, last = tensor.storage_offset();
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor.get(), &stored));
  for (int64_t axis = 0; axis < rank(); ++axis) last += (sizes[axis] - 1) * strides[axis];
  require((last + 1) * element_bytes <= stored, "a tensor's storage was freed or shrunk");
  data = tensor.const_data_ptr();
  require(data != nullptr, "a tensor has no data");
}

Layout View::layout(int64_t first_axis) const {
  Layout result(count > 0, 0);
  for (int64_t axis = first_axis; axis < rank(); ++axis) result.append(sizes[axis], strides[axis]);
  return result;
}

int32_t dtype_of(FloatType type) {
  static const int32_t dtypes[] = {aoti_torch_dtype_float32(), aoti_torch_dtype_float64(),
                                   aoti_torch_dtype_float16(), aoti_torch_dtype_bfloat16()};
  return dtypes[static_cast<int>(type)];
}

FloatType View::float_type() const {
  for (int code = 0; code <= static_cast<int>(FloatType::kBFloat16); ++code) {
    if (dtype == dtype_of(FloatType{code})) return FloatType{code};
  }
  refuse("values must be float32, float64, float16 or bfloat16");
}

IndexType View::index_type() const {
  static const int32_t dtypes[] = {aoti_torch_dtype_int8(),   aoti_torch_dtype_int16(),
                                   aoti_torch_dtype_int32(),  aoti_torch_dtype_int64(),
                                   aoti_torch_dtype_uint8(),  aoti_torch_dtype_uint16(),
                                   aoti_torch_dtype_uint32(), aoti_torch_dtype_uint64()};
  const auto* found = std::ranges::find(dtypes, dtype);
  require(found != std::end(dtypes), "indices must be integers");
  return static_cast<IndexType>(found - dtypes);
}

const void* View::flat(FloatType type, int64_t length) const {
  require(dtype == dtype_of(type) && count == length && layout().is_contiguous(),
          "a tensor has the wrong type, length or strides");
  return data;
}

const int64_t* View::flat_int64(int64_t length) const {
  require(dtype == aoti_torch_dtype_int64() && count == length && layout().is_contiguous(),
          "an index has the wrong type, length or strides");
  return static_cast<const int64_t*>(data);
}

Tensor allocate(Sizes sizes, int32_t dtype) {
  int64_t bytes = aoti_torch_dtype_element_size(dtype), stride = 1;
  std::vector<int64_t> strides(sizes.size());
  for (size_t axis = sizes.size(); axis-- > 0;) {
    strides[axis] = stride;
    require(sizes[axis] >= 0, "sizes must not be negative");
    require(!__builtin_mul_overflow(stride, std::max<int64_t>(sizes[axis], 1), &stride) &&
                !__builtin_mul_overflow(bytes, sizes[axis], &bytes),
            "the result would have more than 2^63 bytes");
  }
  AtenTensorHandle handle;
  if (aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), dtype,
                               aoti_torch_device_type_cpu(), 0, &handle) != AOTI_TORCH_SUCCESS) {
    throw std::runtime_error("not enough memory for a result of " + std::to_string(bytes) +
                             " bytes");
  }
  Tensor tensor(handle);
  advise_huge_pages(tensor.mutable_data_ptr(), bytes);
  return tensor;
}

Policy policy_of(int64_t code) {
  require(0 <= code && code <= static_cast<int>(Policy::kWrap), "unknown out-of-range policy");
  return static_cast<Policy>(code);
}

IndexRule table_rule(int64_t rows, int64_t row_offset, int64_t policy, bool has_padding,
                     int64_t padding) {
  require(rows >= 0, "rows must not be negative");
  return {rows, policy_of(policy), row_offset, false,
          has_padding ? std::optional(padding) : std::nullopt};
}

namespace {

void use_huge_pages(Tensor tensor) {
  const View view(tensor);
  if (view.layout().is_contiguous()) {
    advise_huge_pages(const_cast<void*>(view.data), view.count * view.element_bytes);
  }
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(torch_lookup_ops_cpu, m) {
  m.def("use_huge_pages(Tensor fresh) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(torch_lookup_ops_cpu, CPU, m) {
  m.impl("use_huge_pages", TORCH_BOX(&use_huge_pages));
}

}  // namespace tlo
