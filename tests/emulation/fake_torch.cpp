#include "fake_torch.h"

#include <algorithm>
#include <numeric>

// Name and size in bytes.
// clang-format off
#define DTYPES(X)                                                                              \
  X(bool, 1) X(int8, 1) X(int16, 2) X(int32, 4) X(int64, 8) X(uint8, 1) X(uint16, 2)           \
  X(uint32, 4) X(uint64, 8) X(float16, 2) X(bfloat16, 2) X(float32, 4) X(float64, 8)           \
  X(complex32, 4) X(complex64, 8) X(complex128, 16) X(float8_e4m3fn, 1) X(float8_e4m3fnuz, 1)  \
  X(float8_e5m2, 1) X(float8_e5m2fnuz, 1)
// clang-format on

namespace fake_torch {

const std::vector<Dtype>& dtypes() {
#define ENTRY(name, bytes) {#name, bytes},
  static const std::vector<Dtype> all{DTYPES(ENTRY)};
  return all;
}

int32_t dtype_named(const std::string& name) {
  return std::ranges::find(dtypes(), name, &Dtype::name) - dtypes().begin();
}

std::map<std::string, Kernel>& kernels() {
  static std::map<std::string, Kernel> all;
  return all;
}

int64_t Tensor::count() const {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies{});
}

char* Tensor::data() const { return storage->data() + offset * dtypes()[dtype].bytes; }

extern "C" {

#define DTYPE_CODE(name, bytes) \
  int32_t aoti_torch_dtype_##name() { return dtype_named(#name); }
DTYPES(DTYPE_CODE)

#define CONSTANT(name, value) \
  int64_t name() { return value; }
CONSTANT(torch_dtype_float4_e2m1fn_x2, -1)
CONSTANT(torch_dtype_float8_e8m0fnu, -1)
CONSTANT(aoti_torch_abi_version, 0)
CONSTANT(aoti_torch_device_type_cpu, 0)
CONSTANT(aoti_torch_layout_strided, 0)
CONSTANT(aoti_torch_library_init_fragment, 0)
CONSTANT(aoti_torch_library_init_impl, 0)
CONSTANT(aoti_torch_library_def, 0)
CONSTANT(aoti_torch_delete_library_object, 0)

#define GETTER(name, Result, value) \
  int32_t name(Tensor* tensor, Result* result) { return *result = value, 0; }
GETTER(aoti_torch_get_device_type, int32_t, 0)
GETTER(aoti_torch_get_layout, int32_t, 0)
GETTER(aoti_torch_is_defined, bool, true)
GETTER(aoti_torch_get_dim, int64_t, tensor->sizes.size())
GETTER(aoti_torch_get_dtype, int32_t, tensor->dtype)
GETTER(aoti_torch_get_numel, int64_t, tensor->count())
GETTER(aoti_torch_get_sizes, int64_t*, tensor->sizes.data())
GETTER(aoti_torch_get_strides, int64_t*, tensor->strides.data())
GETTER(aoti_torch_get_storage_offset, int64_t, tensor->offset)
GETTER(aoti_torch_get_storage_size, int64_t, tensor->storage->size())
GETTER(aoti_torch_new_tensor_handle, Tensor*, new Tensor(*tensor))
GETTER(torch_get_const_data_ptr, void*, tensor->data())
GETTER(torch_get_mutable_data_ptr, void*, tensor->data())

size_t aoti_torch_dtype_element_size(int32_t dtype) { return dtypes()[dtype].bytes; }
int32_t aoti_torch_delete_tensor_object(Tensor* tensor) { return delete tensor, 0; }

int32_t aoti_torch_get_size(Tensor* tensor, int64_t axis, int64_t* size) {
  return *size = tensor->sizes.at(axis < 0 ? axis + tensor->sizes.size() : axis), 0;
}

int32_t aoti_torch_empty_strided(int64_t rank, const int64_t* sizes, const int64_t* strides,
                                 int32_t dtype, int32_t, int32_t, Tensor** result) {
  Tensor tensor{nullptr, dtype, 0, {sizes, sizes + rank}, {strides, strides + rank}};
  tensor.storage = std::make_shared<Bytes>(tensor.count() * dtypes()[dtype].bytes, 0x55);
  return *result = new Tensor(tensor), 0;
}

int32_t aoti_torch_aten_narrow(Tensor* tensor, int64_t axis, int64_t start, int64_t length,
                               Tensor** result) {
  *result = new Tensor(*tensor);
  (*result)->offset += start * tensor->strides[axis];
  (*result)->sizes[axis] = length;
  return 0;
}

int32_t torch_list_size(List* list, size_t* size) { return *size = list->size(), 0; }
int32_t torch_list_get_item(List* list, size_t at, uint64_t* item) {
  return *item = (*list)[at], 0;
}
int32_t torch_delete_list(List* list) { return delete list, 0; }

int32_t torch_library_impl(void*, const char* name, Kernel kernel, uint64_t) {
  return kernels()[name] = kernel, 0;
}

// Work is cut as for two threads, and done one part after the other.
int32_t torch_get_num_threads(uint32_t* count) { return *count = 2, 0; }

int32_t torch_parallel_for(int64_t begin, int64_t end, int64_t,
                           void (*body)(int64_t, int64_t, void*), void* context) {
  const int64_t middle = (begin + end + 1) / 2;
  if (middle < end) body(middle, end, context);
  return body(begin, middle, context), 0;
}

}  // extern "C"
}  // namespace fake_torch
