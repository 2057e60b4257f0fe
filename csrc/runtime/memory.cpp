#include "runtime/memory.h"

#include <cstring>
#include <new>

#include "runtime/threads.h"
#include "simd/vector.h"

#if defined(__linux__)
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace tlo {
namespace {

constexpr int64_t kHugePagesFrom = 4 << 20;
// From this size on, malloc maps new pages for every block instead of recycling old ones.
constexpr int64_t kAlwaysFreshFrom = 32 << 20;
// memset is quicker only on lines that are in the cache.
constexpr int64_t kUncachedFrom = 8 << 20;

#if defined(__linux__)
struct Pages {
  char *begin, *end;
};

Pages whole_pages(void* data, int64_t bytes) {
  static const uintptr_t mask = sysconf(_SC_PAGESIZE) - 1;
  const auto start = reinterpret_cast<uintptr_t>(data);
  return {reinterpret_cast<char*>((start + mask) & ~mask),
          reinterpret_cast<char*>((start + bytes) & ~mask)};
}
#endif

}  // namespace

void advise_huge_pages([[maybe_unused]] void* data, int64_t bytes) {
  if (bytes < kHugePagesFrom) return;
#if defined(__linux__)
  const auto [begin, end] = whole_pages(data, bytes);
  madvise(begin, end - begin, MADV_HUGEPAGE);
#endif
}

void zero_fresh(void* data, int64_t bytes) {
  char* start = static_cast<char*>(data);
#if defined(__linux__)
  // Linux zeroes dropped pages on first use, which fresh pages would pay for anyway.
  if (bytes >= kAlwaysFreshFrom) {
    const auto [begin, end] = whole_pages(data, bytes);
    if (madvise(begin, end - begin, MADV_DONTNEED) == 0) {
      std::memset(start, 0, begin - start);
      std::memset(end, 0, start + bytes - end);
      return;
    }
  }
#endif
  parallel_for(bytes, 4 * kBytesPerThread, [=](int64_t at, int64_t end) {
    const ResultPrefetcher prefetch_result;
    const bool by_lines = bytes >= kUncachedFrom && prefetch_result.helps();
    for (; by_lines && at + kCacheLine <= end; at += kCacheLine) {
      prefetch_result(start + at);
      std::memset(opaque(start + at), 0, kCacheLine);
    }
    std::memset(start + at, 0, end - at);
  });
}

// Aligns by hand, and keeps malloc's pointer just before the block: aligned_alloc is several
// times slower on small blocks.
void* allocate_aligned(int64_t count, int64_t item_bytes) {
  constexpr uintptr_t kAlignment = 64;
  int64_t bytes;
  if (__builtin_mul_overflow(count, item_bytes, &bytes)) throw std::bad_alloc();
  void* block = std::malloc(bytes + kAlignment);
  if (block == nullptr) throw std::bad_alloc();
  const uintptr_t aligned = (reinterpret_cast<uintptr_t>(block) + kAlignment) & ~(kAlignment - 1);
  void** data = reinterpret_cast<void**>(aligned);
  data[-1] = block;
  advise_huge_pages(data, bytes);
  return data;
}

}  // namespace tlo
