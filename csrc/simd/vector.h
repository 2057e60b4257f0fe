// Lanes of numbers as compiler vector extensions, at the target's native width or narrower.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#define TLO_INLINE inline __attribute__((always_inline))
#define TLO_INLINE_LAMBDA __attribute__((always_inline))

namespace tlo {

#if defined(__AVX512F__)
inline constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
inline constexpr int kVectorBytes = 32;
#else
inline constexpr int kVectorBytes = 16;
#endif

template <class T>
inline constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(sizeof(T) * N)));
};

template <class T, int N = kLanes<T>>
using Vec = typename VectorOf<T, N>::type;

template <class V>
inline constexpr int kLanesOf = sizeof(V) / sizeof(std::declval<V>()[0]);

template <class V>
TLO_INLINE V load_bits(const void* from) {
  V lanes;
  std::memcpy(&lanes, from, sizeof lanes);
  return lanes;
}

template <class V>
TLO_INLINE void store_bits(void* to, V lanes) {
  std::memcpy(to, &lanes, sizeof lanes);
}

template <int N, class T>
TLO_INLINE Vec<T, N> splat(T value) {
  return value - Vec<T, N>{};  // Unlike adding zero, this keeps the sign of -0.
}

template <class T, int N>
TLO_INLINE Vec<T, N> lane_numbers() {
  return []<int... I>(std::integer_sequence<int, I...>) {
    return Vec<T, N>{I...};
  }(std::make_integer_sequence<int, N>{});
}

template <class V>
TLO_INLINE auto sum_lanes(V lanes) {
  if constexpr (kLanesOf<V> == 1) {
    return lanes[0];
  } else {
    return [&]<int... I>(std::integer_sequence<int, I...>) TLO_INLINE_LAMBDA {
      return sum_lanes(__builtin_shufflevector(lanes, lanes, I...) +
                       __builtin_shufflevector(lanes, lanes, (I + sizeof...(I))...));
    }(std::make_integer_sequence<int, kLanesOf<V> / 2>{});
  }
}

template <class V>
TLO_INLINE V sqrt_lanes(V lanes) {
  for (int lane = 0; lane < kLanesOf<V>; ++lane) lanes[lane] = std::sqrt(lanes[lane]);
  return lanes;
}

// Covers [at, count) with calls of body<lanes>(position): vectors of N, then ever narrower ones.
template <int N, class Body>
TLO_INLINE void for_each_vector(int64_t count, Body&& body, int64_t at = 0) {
  for (; at + N <= count; at += N) body.template operator()<N>(at);
  if constexpr (N > 1) {
    if (at < count) for_each_vector<N / 2>(count, body, at);
  }
}

// The sum of all lanes of term<lanes>(position) over [0, count). A lane may be asked for twice.
template <class T, class Term>
TLO_INLINE T sum_of(int64_t count, Term&& term) {
  constexpr int kWide = kLanes<T>;
  if (count < kWide) {
    T total = 0;
    for_each_vector<kWide / 2>(count, [&]<int N>(int64_t at) TLO_INLINE_LAMBDA {
      total += sum_lanes(term.template operator()<N>(at));
    });
    return total;
  }
  Vec<T> even{}, odd{};
  int64_t at = 0;
  for (; at + 2 * kWide <= count; at += 2 * kWide) {
    even += term.template operator()<kWide>(at);
    odd += term.template operator()<kWide>(at + kWide);
  }
  if (at + kWide <= count) even += term.template operator()<kWide>(at), at += kWide;
  if (at < count) {
    const auto is_new = lane_numbers<T, kWide>() >= T(kWide - count % kWide);
    odd += is_new ? term.template operator()<kWide>(count - kWide) : Vec<T> {};
  }
  return sum_lanes(even + odd);
}

inline constexpr int64_t kCacheLine = 64;
// An array this small stays in the second-level cache, where prefetching only costs time.
inline constexpr int64_t kCachedBytes = 512 << 10;

// Hides how an address was made. Otherwise GCC keeps a register for each constant that a loop adds
// to it, and runs out of them.
template <class Address>
TLO_INLINE Address opaque(Address address) {
  asm("" : "+r"(address));
  return address;
}

// `address` need not lie in any object.
TLO_INLINE void prefetch_line(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address));
}

// Memory that will be written is best fetched as such, or other cores must be asked for it twice.
template <bool kForWriting = false>
TLO_INLINE void prefetch(const void* start, int64_t bytes) {
  const char* first = static_cast<const char*>(start);
  for (int64_t at = 0; at < bytes; at += kCacheLine) __builtin_prefetch(first + at, kForWriting);
  // An unaligned row reaches into one more line.
  __builtin_prefetch(first + bytes - 1, kForWriting);
}

}  // namespace tlo
