// Loads and stores of the first lanes of a vector, which touch no memory beyond them.
#pragma once

#include "simd/convert.h"

namespace tlo {

// Whether a partial load costs about as much as a whole one.
#if defined(__AVX512F__)
inline constexpr bool kHasMasks = true;
#else
inline constexpr bool kHasMasks = false;
#endif

template <class T>
using Lanes = Vec<Acc<T>>;

template <class T>
inline constexpr int kLanesFor = kLanes<Acc<T>>;

// The first `count` lanes.
template <class T>
class FirstLanes {
 public:
  explicit FirstLanes(int64_t count) : count_(count) {}

  int count() const { return count_; }

  // The other lanes are zero.
  TLO_INLINE Lanes<T> load(const T* from) const {
#if defined(__AVX512F__)
    if constexpr (std::is_same_v<T, float>) {
      return (Lanes<T>)_mm512_maskz_loadu_ps(bits_, from);
    } else if constexpr (std::is_same_v<T, double>) {
      return (Lanes<T>)_mm512_maskz_loadu_pd(bits_, from);
    } else {
      const __m256i shorts = _mm256_maskz_loadu_epi16(bits_, from);
      return tlo::load<kCount>(reinterpret_cast<const T*>(&shorts));
    }
#else
    if (count_ == kCount) return tlo::load<kCount>(from);
#if defined(__AVX2__)
    if constexpr (std::is_same_v<T, Acc<T>>) {
      return (Lanes<T>)_mm256_maskload_ps(reinterpret_cast<const float*>(from), (__m256i)mask());
    } else {
      // Masks select pairs of halves, so an odd last one is put in afterwards.
      using Shorts = Vec<uint16_t, kCount>;
      const auto pairs = lane_numbers<int32_t, kCount / 2>() < count_ / 2;
      auto shorts = (Shorts)_mm_maskload_epi32(reinterpret_cast<const int*>(from), (__m128i)pairs);
      if (count_ % 2 != 0) {
        const auto is_last = lane_numbers<uint16_t, kCount>() == static_cast<uint16_t>(count_ - 1);
        shorts |= (Shorts)is_last & from[count_ - 1].bits;
      }
      return tlo::load<kCount>(reinterpret_cast<const T*>(&shorts));
    }
#else
    return load_one_by_one(from);
#endif
#endif
  }

  TLO_INLINE void store(T* to, Lanes<T> values) const {
#if defined(__AVX512F__)
    if constexpr (std::is_same_v<T, float>) {
      _mm512_mask_storeu_ps(to, bits_, (__m512)values);
    } else if constexpr (std::is_same_v<T, double>) {
      _mm512_mask_storeu_pd(to, bits_, (__m512d)values);
    } else {
      __m256i shorts;
      tlo::store<kCount>(reinterpret_cast<T*>(&shorts), values);
      _mm256_mask_storeu_epi16(to, bits_, shorts);
    }
#else
    count_ == kCount ? tlo::store<kCount>(to, values) : store_in_pieces(to, values);
#endif
  }

  TLO_INLINE Lanes<T> keep(Lanes<T> values, Lanes<T> others = Lanes<T>{}) const {
    return mask() ? values : others;
  }

 private:
  static constexpr int kCount = kLanesFor<T>;

  TLO_INLINE auto mask() const { return lane_numbers<Acc<T>, kCount>() < Acc<T>(count_); }

  __attribute__((noinline)) Lanes<T> load_one_by_one(const T* from) const {
    T stored[kCount] = {};
    for (int lane = 0; lane < kCount; ++lane) {
      if (lane < count_) stored[lane] = from[lane];
    }
    return tlo::load<kCount>(stored);
  }

  TLO_INLINE void store_in_pieces(T* to, Lanes<T> values) const {
    T stored[kCount];
    tlo::store<kCount>(stored, values);
    int at = 0;
#pragma GCC unroll 4
    for (int piece = kCount / 2; piece > 0; piece /= 2) {
      if (count_ & piece) std::memcpy(to + at, stored + at, piece * sizeof(T)), at += piece;
    }
  }

  int count_;
  uint16_t bits_ = (1u << count_) - 1;
};

}  // namespace tlo
