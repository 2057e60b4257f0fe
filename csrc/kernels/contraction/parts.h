// Cuts long sums into parts, which keeps them accurate and gives threads work when results are few.
#pragma once

#include "kernels/contraction/contraction.h"
#include "runtime/threads.h"
#include "simd/partial.h"

namespace tlo {

// Some terms of every sum. Their sums go to `partial`, which is laid out as the result but has the
// accumulator's type, or to the result itself if `partial` is null.
struct Part {
  int64_t begin, end;
  void* partial;
};

// `length` terms in so many `parts`.
struct Split {
  int64_t length, parts;
};

// Parts of `shortest` to `longest` terms. They follow from sizes alone, so rounding does too.
Split split_sums(const Contraction& problem, int64_t length, int64_t independent_tasks,
                 int64_t shortest, int64_t longest);

// Calls body(first task, end task, part) until every part has had all tasks, and adds the parts up.
void run_in_parts(const Contraction& problem, Split split, int64_t tasks, double cycles,
                  FunctionRef<void(int64_t, int64_t, const Part&)> body);

// Writes the sums of a part to where they belong.
template <class T>
struct Sink {
  Sink(const Contraction& problem, const Part& part)
      : result(static_cast<T*>(problem.result)), partial(static_cast<Acc<T>*>(part.partial)) {
    if constexpr (std::is_same_v<T, Acc<T>>) {
      if (partial != nullptr) result = partial;
    }
  }

  template <class Body>
  TLO_INLINE void visit(Body&& body) const {
    if constexpr (!std::is_same_v<T, Acc<T>>) {
      if (partial != nullptr) return body(partial);
    }
    body(result);
  }

  TLO_INLINE void put(int64_t offset, Acc<T> sum) const {
    visit([&](auto* to) TLO_INLINE_LAMBDA { store<1>(to + offset, Vec<Acc<T>, 1>{sum}); });
  }

  TLO_INLINE void put_row(int64_t offset, int64_t stride, const Acc<T>* sums, int64_t count) const {
    if (stride != 1) {
      for (int64_t at = 0; at < count; ++at) put(offset + at * stride, sums[at]);
      return;
    }
    visit([&]<class To>(To* to) {
      constexpr int kWide = kLanesFor<T>;
      int64_t at = 0;
      for (; at + kWide < count; at += kWide)
        store<kWide>(to + offset + at, load<kWide>(sums + at));
      FirstLanes<To>(count - at).store(to + offset + at, load<kWide>(sums + at));
    });
  }

  T* result;
  Acc<T>* partial;
};

}  // namespace tlo
