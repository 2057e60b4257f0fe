// Splits work over threads. The binding supplies the pool, so kernels need no torch.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

namespace tlo {

// A borrowed callable: unlike std::function it never allocates.
template <class Signature>
class FunctionRef;

template <class Result, class... Args>
class FunctionRef<Result(Args...)> {
 public:
  template <class F>
  FunctionRef(const F& function)
      : function_(&function), call_([](const void* f, Args... args) -> Result {
          return (*static_cast<const F*>(f))(args...);
        }) {}

  Result operator()(Args... args) const { return call_(function_, args...); }

 private:
  const void* function_;
  Result (*call_)(const void*, Args...);
};

int64_t thread_count();

// Calls body(begin, end) on at most one slice of [0, count) per thread.
void run_on_pool(int64_t count, int64_t grain, FunctionRef<void(int64_t, int64_t)> body);

inline int64_t divide_up(int64_t a, int64_t b) { return a / b + (a % b != 0); }

// Where part `part` starts when `count` items are cut into `parts` even parts.
inline int64_t part_start(int64_t count, int64_t parts, int64_t part) {
  return count / parts * part + std::min(part, count % parts);
}

// Below this many bytes moved, waking another thread costs more than it saves.
inline constexpr int64_t kBytesPerThread = 64 << 10;

// The fewest items worth a thread, when each costs as much as moving `item_bytes`.
inline int64_t grain_for(int64_t item_bytes) {
  return divide_up(kBytesPerThread, std::max<int64_t>(item_bytes, 1));
}

template <class Body>
void parallel_for(int64_t count, int64_t grain, const Body& body) {
  if (count >= 2 * grain) {
    run_on_pool(count, grain, body);
  } else if (count > 0) {
    body(int64_t{0}, count);
  }
}

// Calls body(task) for each task. Threads take tasks as they come free, which evens out skew.
template <class Body>
void parallel_tasks(int64_t tasks, const Body& body) {
  std::atomic<int64_t> next = 0;
  parallel_for(tasks, 1, [&](int64_t, int64_t) {
    for (int64_t task; (task = next.fetch_add(1, std::memory_order_relaxed)) < tasks;) body(task);
  });
}

}  // namespace tlo
