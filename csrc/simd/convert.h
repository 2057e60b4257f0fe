// Reads stored floats of any precision as float or double lanes, and rounds them back.
#pragma once

#include <bit>
#include <type_traits>

#include "simd/vector.h"

namespace tlo {

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

// The type in which values stored as T are computed and summed.
template <class T>
using Acc = std::conditional_t<std::is_same_v<T, double>, double, float>;

namespace detail {

template <int N>
using Floats = Vec<float, N>;
template <int N>
using Words = Vec<uint32_t, N>;
template <int N>
using Shorts = Vec<uint16_t, N>;

// GCC splits the generic conversion in two at full width.
template <int N>
TLO_INLINE Words<N> widen(Shorts<N> shorts) {
#if defined(__AVX512F__)
  if constexpr (N == 16) return (Words<N>)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)shorts);
#endif
#if defined(__AVX2__)
  if constexpr (N == 8) return (Words<N>)_mm256_cvtepu16_epi32((__m128i)shorts);
#endif
  return __builtin_convertvector(shorts, Words<N>);
}

template <class To, class From>
TLO_INLINE To resize_bits(From from) {
  To to{};
  std::memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}

template <int N>
TLO_INLINE Floats<N> from_half(Shorts<N> halves) {
#if defined(__AVX512F__)
  if constexpr (N == 16) return (Floats<N>)_mm512_maskz_cvtph_ps(0xffff, (__m256i)halves);
#endif
#if defined(__F16C__)
  if constexpr (N == 8) return (Floats<N>)_mm256_cvtph_ps((__m128i)halves);
  return resize_bits<Floats<N>>(_mm_cvtph_ps(resize_bits<__m128i>(halves)));
#elif defined(__aarch64__)
  return __builtin_convertvector((Vec<__fp16, N>)halves, Floats<N>);
#else
  const Words<N> bits = widen<N>(halves), magnitude = bits & 0x7fff;
  const Words<N> normal = (magnitude << 13) + (112u << 23);
  const Floats<N> tiny = __builtin_convertvector((Vec<int32_t, N>)magnitude, Floats<N>) * 0x1p-24f;
  const Words<N> finite = magnitude < 0x400 ? (Words<N>)tiny : normal;
  return (Floats<N>)((magnitude >= 0x7c00 ? normal | 0x7f800000 : finite) | (bits & 0x8000) << 16);
#endif
}

template <int N>
TLO_INLINE Shorts<N> to_half(Floats<N> values) {
#if defined(__AVX512F__)
  if constexpr (N == 16) return (Shorts<N>)_mm512_maskz_cvtps_ph(0xffff, (__m512)values, 0);
#endif
#if defined(__F16C__)
  if constexpr (N == 8) return (Shorts<N>)_mm256_cvtps_ph((__m256)values, 0);
  return resize_bits<Shorts<N>>(_mm_cvtps_ph(resize_bits<__m128>(values), 0));
#elif defined(__aarch64__)
  return (Shorts<N>)__builtin_convertvector(values, Vec<__fp16, N>);
#else
  const Words<N> bits = (Words<N>)values, magnitude = bits & 0x7fffffff;
  // Floats near 0.5 are as far apart as subnormal halves, so the addition does the rounding.
  const Words<N> tiny = (Words<N>)((Floats<N>)magnitude + 0.5f) - 0x3f000000;
  const Words<N> normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  Words<N> result = magnitude < (113u << 23) ? tiny : normal;
  result = magnitude >= (143u << 23) ? splat<N>(0x7c00u) : result;
  result = magnitude > 0x7f800000 ? splat<N>(0x7e00u) : result;
  return __builtin_convertvector(result | (bits >> 16 & 0x8000), Shorts<N>);
#endif
}

// Adds `carry` to the 16 bits that bfloat16 drops, then drops them.
template <int N>
TLO_INLINE Shorts<N> to_bfloat16(Floats<N> values, Words<N> carry) {
  const Words<N> rounded = ((Words<N>)values + carry) >> 16;
  return __builtin_convertvector(values == values ? rounded : splat<N>(0x7fc0u), Shorts<N>);
}

}  // namespace detail

template <int N, class T>
TLO_INLINE Vec<Acc<T>, N> load(const T* from) {
  using namespace detail;
  if constexpr (std::is_same_v<T, Half>) {
    return from_half<N>(load_bits<Shorts<N>>(from));
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return (Floats<N>)(widen<N>(load_bits<Shorts<N>>(from)) << 16);
  } else {
    return load_bits<Vec<T, N>>(from);
  }
}

// Rounds to nearest, ties to even.
template <int N, class T>
TLO_INLINE void store(T* to, Vec<Acc<T>, N> values) {
  using namespace detail;
  if constexpr (std::is_same_v<T, Half>) {
    store_bits(to, to_half<N>(values));
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    store_bits(to, to_bfloat16<N>(values, 0x7fff + ((Words<N>)values >> 16 & 1)));
  } else {
    store_bits(to, values);
  }
}

// Rounds up or down by chance, so that the stored value is right on average.
template <int N, class T>
TLO_INLINE void store_stochastic(T* to, Vec<float, N> values, Vec<uint32_t, N> random) {
  using namespace detail;
  if constexpr (std::is_same_v<T, BFloat16>) {
    store_bits(to, to_bfloat16<N>(values, random >> 16));
  } else {
    // Adding 2^-14 moves a subnormal half to where halves are the floats with 13 low zero bits.
    const Words<N> sign = (Words<N>)values & 0x80000000;
    const Floats<N> size = (Floats<N>)((Words<N>)values ^ sign);
    const Floats<N> lift = size < 0x1p-14f ? splat<N>(0x1p-14f) : Floats<N>{};
    const Floats<N> cut = (Floats<N>)(((Words<N>)(size + lift) + (random >> 19)) & ~0x1fffu) - lift;
    store<N>(to, values == values ? (Floats<N>)((Words<N>)cut | sign) : values);
  }
}

template <class From, class To>
TLO_INLINE void convert(const From* from, To* to, int64_t count) {
  for_each_vector<kLanes<Acc<From>>>(
      count, [&]<int N>(int64_t at) TLO_INLINE_LAMBDA { store<N>(to + at, load<N>(from + at)); });
}

}  // namespace tlo
