// Large allocations, whose page faults can cost more than the work done in them.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <memory>

namespace tlo {

// Asks for huge pages behind a large block that has not been written yet.
void advise_huge_pages(void* data, int64_t bytes);

// Zeroes a block that was just allocated.
void zero_fresh(void* data, int64_t bytes);

void* allocate_aligned(int64_t count, int64_t item_bytes);

// Uninitialised scratch memory, aligned to a cache line.
template <class T>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(int64_t count) : data_(static_cast<T*>(allocate_aligned(count, sizeof(T)))) {}

  T* get() const { return data_.get(); }
  T& operator[](int64_t at) const { return data_.get()[at]; }

 private:
  struct Free {
    void operator()(T* data) const { std::free(static_cast<void* const*>((void*)data)[-1]); }
  };
  std::unique_ptr<T, Free> data_;
};

}  // namespace tlo
