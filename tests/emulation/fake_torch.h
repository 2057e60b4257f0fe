// Just enough of libtorch's C interface to run csrc/ where there is no torch.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace fake_torch {

using Bytes = std::vector<char>;
using List = std::vector<uint64_t>;
using Kernel = void (*)(uint64_t* stack, uint64_t arguments, uint64_t results);

struct Tensor {
  std::shared_ptr<Bytes> storage;
  int32_t dtype;
  int64_t offset;
  std::vector<int64_t> sizes, strides;

  int64_t count() const;
  char* data() const;
};

struct Dtype {
  const char* name;
  int64_t bytes;
};

// A dtype's code is its place here.
const std::vector<Dtype>& dtypes();
int32_t dtype_named(const std::string& name);

std::map<std::string, Kernel>& kernels();

}  // namespace fake_torch
