// The exponential of lanes, for softmax.
#pragma once

#include <array>
#include <limits>
#include <numbers>
#include <type_traits>

#include "simd/vector.h"

namespace tlo {

// 2 to the power of each lane, for lanes of at most 0. NaN stays NaN, 0 gives exactly 1, and a
// result below the smallest normal number gives exactly 0.
template <class V>
TLO_INLINE V exp2_lanes(V powers) {
  using T = std::remove_cvref_t<decltype(powers[0])>;
  using Bits = Vec<std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>, kLanesOf<V>>;
  constexpr int kMantissa = std::numeric_limits<T>::digits - 1;
  constexpr T kBias = std::numeric_limits<T>::max_exponent - 1;
  // Adding this rounds to an integer, and leaves that integer's exponent field in the low bits.
  constexpr T kShift = T{3} * (uint64_t{1} << (kMantissa - 1)) + kBias;
  // On [-0.5, 0.5], the next term of the Taylor series is about one unit in the last place.
  constexpr auto kSeries = [] {
    std::array<T, sizeof(T) == 4 ? 7 : 13> terms{};
    double term = 1;
    for (size_t k = 0; k < terms.size(); term *= std::numbers::ln2 / ++k) terms[k] = term;
    return terms;
  }();

  const V lowest = splat<kLanesOf<V>>(-kBias);
  powers = powers < lowest ? lowest : powers;
  const V shifted = powers + kShift, fraction = powers - (shifted - kShift);
  V series = splat<kLanesOf<V>>(kSeries.back());
  for (size_t k = kSeries.size() - 1; k-- > 0;) series = series * fraction + kSeries[k];
  return series * (V)((Bits)shifted << kMantissa);
}

}  // namespace tlo
