// How a kernel turns a call down.
#pragma once

#include <stdexcept>
#include <string>

namespace tlo {

// torch's releases differ in the Python type that they give a C++ exception, so
// backends/cpu/calls.py goes by the message.
[[noreturn]] inline __attribute__((cold, noinline)) void refuse(const char* reason) {
  throw std::runtime_error(std::string("torch_lookup_ops: ") + reason);
}

}  // namespace tlo
