// Moves between lanes of several vectors.
#pragma once

#include "simd/vector.h"

namespace tlo {

// Lanes `First`, `First + 2`, ... of `low` followed by `high`.
template <int First, class V>
TLO_INLINE V every_other_lane(V low, V high) {
  return [&]<int... I>(std::integer_sequence<int, I...>) TLO_INLINE_LAMBDA {
    return __builtin_shufflevector(low, high, (2 * I + First)...);
  }(std::make_integer_sequence<int, kLanesOf<V>>{});
}

template <class V, int N>
TLO_INLINE void transpose(V (&rows)[N]) {
  static_assert(N == kLanesOf<V>);
#pragma GCC unroll 4
  for (int round = 1; round < N; round *= 2) {
    V next[N];
#pragma GCC unroll 8
    for (int pair = 0; pair < N / 2; ++pair) {
      next[pair] = every_other_lane<0>(rows[2 * pair], rows[2 * pair + 1]);
      next[pair + N / 2] = every_other_lane<1>(rows[2 * pair], rows[2 * pair + 1]);
    }
#pragma GCC unroll 16
    for (int row = 0; row < N; ++row) rows[row] = next[row];
  }
}

}  // namespace tlo
