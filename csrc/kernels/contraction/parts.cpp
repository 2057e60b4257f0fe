#include "kernels/contraction/parts.h"

#include <bit>

#include "runtime/memory.h"

namespace tlo {
namespace {

constexpr int64_t kEnoughTasks = 16;
constexpr int64_t kMostPartialSums = 8 << 20;
// Below this, waking another thread costs more than it saves.
constexpr double kCyclesPerThread = 6000;

template <class T>
void add_parts(const Acc<T>* partial, int64_t parts, int64_t count, T* result) {
  constexpr int64_t kStrip = 256;
  const auto add_strips = [&](int64_t first, int64_t last) {
    for (int64_t begin = first * kStrip; begin < std::min(last * kStrip, count); begin += kStrip) {
      const int64_t width = std::min(kStrip, count - begin);
      double totals[kStrip];
      std::fill_n(totals, width, 0.0);
      for (int64_t part = 0; part < parts; ++part) {
        for (int64_t at = 0; at < width; ++at) totals[at] += partial[part * count + begin + at];
      }
      Acc<T> rounded[kStrip];
      std::copy_n(totals, width, rounded);
      convert(rounded, result + begin, width);
    }
  };
  parallel_for(divide_up(count, kStrip), grain_for(parts * kStrip * sizeof(Acc<T>)), add_strips);
}

}  // namespace

Split split_sums(const Contraction& problem, int64_t length, int64_t independent_tasks,
                 int64_t shortest, int64_t longest) {
  if (length < 2 * shortest && length <= longest) return {length, 1};
  const int64_t for_threads = std::bit_floor<uint64_t>(
      std::min(divide_up(kEnoughTasks, independent_tasks), length / shortest));
  const int64_t for_accuracy = divide_up(length, longest);
  const int64_t even = for_accuracy > 1 ? for_accuracy + for_accuracy % 2 : 1;
  const int64_t most = std::min(length, kMostPartialSums / problem.kept.count());
  return {length, std::max<int64_t>(1, std::min(std::max(for_threads, even), most))};
}

void run_in_parts(const Contraction& problem, Split split, int64_t tasks, double cycles,
                  FunctionRef<void(int64_t, int64_t, const Part&)> body) {
  const int64_t length = split.length, parts = split.parts, count = problem.kept.count();
  const int64_t grain = std::max(1.0, kCyclesPerThread / cycles * parts * tasks);
  if (parts == 1) {
    return parallel_for(
        tasks, grain, [&](int64_t begin, int64_t end) { body(begin, end, {0, length, nullptr}); });
  }
  const int64_t part_bytes = count * size_of(accumulator_of(problem.type));
  const Buffer<char> partial(parts * part_bytes);
  parallel_for(parts * tasks, grain, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin / tasks; part * tasks < end; ++part) {
      body(std::max<int64_t>(begin - part * tasks, 0), std::min(end - part * tasks, tasks),
           {part_start(length, parts, part), part_start(length, parts, part + 1),
            partial.get() + part * part_bytes});
    }
  });
  dispatch(problem.type, [&]<class T> {
    add_parts(reinterpret_cast<const Acc<T>*>(partial.get()), parts, count,
              static_cast<T*>(problem.result));
  });
}

}  // namespace tlo
