// Moves between lanes of several vectors.
#pragma once

#include <type_traits>

#include "simd/vector.h"

namespace tlo {

// Lanes `First`, `First + 2`, ... of `low` followed by `high`.
template <int First, class V>
TLO_INLINE V every_other_lane(V low, V high) {
  return [&]<int... I>(std::integer_sequence<int, I...>) TLO_INLINE_LAMBDA {
    return __builtin_shufflevector(low, high, (2 * I + First)...);
  }(std::make_integer_sequence<int, kLanesOf<V>>{});
}

// The first N lanes, followed by zeros if there are fewer.
template <int N, class V>
TLO_INLINE auto resize(V lanes) {
  return [&]<int... I>(std::integer_sequence<int, I...>) TLO_INLINE_LAMBDA {
    return __builtin_shufflevector(lanes, V{}, I...);
  }(std::make_integer_sequence<int, N>{});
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

// Whether pick_lanes is one instruction.
#if defined(__AVX512F__)
inline constexpr bool kPicksLanes = true;
#else
inline constexpr bool kPicksLanes = false;
#endif

template <class T>
using LaneNumbers = Vec<std::conditional_t<sizeof(T) == 4, int32_t, int64_t>, kLanes<T>>;

// The lanes that `numbers` name, of `low` followed by `high`.
template <class V, class Numbers>
TLO_INLINE V pick_lanes(V low, V high, Numbers numbers) {
#if defined(__AVX512F__)
  if constexpr (sizeof(low[0]) == 4) {
    return (V)_mm512_permutex2var_ps((__m512)low, (__m512i)numbers, (__m512)high);
  } else {
    return (V)_mm512_permutex2var_pd((__m512d)low, (__m512i)numbers, (__m512d)high);
  }
#else
  constexpr int kCount = kLanesOf<V>;
  V picked{};
  for (int lane = 0; lane < kCount; ++lane) {
    picked[lane] = numbers[lane] < kCount ? low[numbers[lane]] : high[numbers[lane] - kCount];
  }
  return picked;
#endif
}

// Whether `reordered` is one instruction, where pick_lanes is not.
#if defined(__AVX2__) && !defined(__AVX512F__)
inline constexpr bool kReordersLanes = true;
#else
inline constexpr bool kReordersLanes = false;
#endif

// Names 4-byte words, so a lane of doubles takes two.
using LaneOrder = Vec<int32_t>;

// The order in which lane i of a vector of T comes from lane source(i).
template <class T, class Source>
LaneOrder lane_order(Source&& source) {
  constexpr int kWords = sizeof(T) / 4;
  LaneOrder order{};
  for (int word = 0; word < kLanesOf<LaneOrder>; ++word) {
    order[word] = source(word / kWords) * kWords + word % kWords;
  }
  return order;
}

template <class V>
TLO_INLINE V reordered(V lanes, LaneOrder order) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return (V)_mm256_permutevar8x32_ps((__m256)lanes, (__m256i)order);
#else
  LaneOrder words = (LaneOrder)lanes;
  for (int word = 0; word < kLanesOf<LaneOrder>; ++word) order[word] = words[order[word]];
  return (V)order;
#endif
}

}  // namespace tlo
