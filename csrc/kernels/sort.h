// A stable radix sort on a range of bits. Being stable, it gives one order at any thread count.
#pragma once

#include "runtime/threads.h"

namespace tlo {

using Key = uint64_t;

// Cuts keys into at most one even part per thread. Each phase that uses the same cut finds its
// part in its own core's cache.
struct Parts {
  static constexpr int64_t kKeysPerThread = 2048;

  int64_t keys;
  int64_t count;

  explicit Parts(int64_t keys)
      : keys(keys),
        count(keys < 2 * kKeysPerThread ? 1 : std::min(keys / kKeysPerThread, thread_count())) {}

  int64_t start(int64_t part) const { return part_start(keys, count, part); }

  // Calls body(part, begin, end) in parallel.
  template <class Body>
  void run(const Body& body) const {
    parallel_for(count, 1, [&](int64_t first, int64_t end) {
      for (int64_t part = first; part < end; ++part) body(part, start(part), start(part + 1));
    });
  }
};

// Sorts by bits [low, high). The keys must rise in the bits below, and agree in those above.
// `spare` is scratch memory for as many keys.
void sort_keys(Key* keys, Key* spare, int64_t count, int low, int high);

}  // namespace tlo
