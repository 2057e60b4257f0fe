// Large allocations, whose page faults and cache misses can cost more than the work done in them.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <memory>

namespace tlo {

// Asks for huge pages behind a large block that has not been written yet.
void advise_huge_pages(void* data, int64_t bytes);

// Zeroes a block that was just allocated.
void zero_fresh(void* data, int64_t bytes);

// Asks early for the lines of a result that is stored in order. That makes copies a third faster on
// a Skylake server, and up to a tenth slower on Zen 3.
class ResultPrefetcher {
 public:
  bool helps() const { return helps_; }

  void operator()(const void* to) const {
    const uintptr_t later = reinterpret_cast<uintptr_t>(to) + 1024;
    if (helps_) __builtin_prefetch(reinterpret_cast<const void*>(later), 1);
  }

 private:
#if defined(__x86_64__)
  const bool helps_ = __builtin_cpu_is("intel");
#else
  const bool helps_ = false;
#endif
};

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
