// The product of a contraction's operands, as vectors along one axis.
#pragma once

#include "kernels/contraction/contraction.h"
#include "simd/partial.h"

namespace tlo {

// The first `Vectors` operands are contiguous along the axis, and the others constant. There are
// such others only if `Scaled`. With no `Vectors`, the operands have any strides.
template <class T, int Vectors, bool Scaled>
class Product {
 public:
  using Element = T;
  static constexpr int kWide = kLanesFor<T>;

  Product(const Contraction& problem, const Axis& axis)
      : count_(problem.operand_count), strides_(axis.strides) {
    for (int at = 0; at < kMaxOperands; ++at)
      data_[at] = static_cast<const T*>(problem.operands[at]);
  }

  // The product along the axis, from some offsets on.
  class Line {
   public:
    static constexpr bool kIsStrided = Vectors == 0;

    TLO_INLINE Line(const Product& product, const Offsets& offsets) : product_(product) {
      for (int at = 0; at < (Vectors > 0 ? Vectors : kMaxOperands); ++at) {
        data_[at] = product.data_[at] + offsets[at];
      }
      if constexpr (Scaled) {
        scale_ = load<1>(product.data_[Vectors] + offsets[Vectors])[0];
        if (Vectors == 1 && product.count_ == 3)
          scale_ *= load<1>(product.data_[2] + offsets[2])[0];
      }
    }

    TLO_INLINE Lanes<T> whole(int64_t at) const {
      if constexpr (Vectors == 0) return gathered(at, kWide);
      return multiply([&](const T* data) TLO_INLINE_LAMBDA { return load<kWide>(data + at); });
    }

    // The other lanes are zero.
    TLO_INLINE Lanes<T> first(int64_t at, const FirstLanes<T>& lanes) const {
      if constexpr (Vectors == 0) return gathered(at, lanes.count());
      const auto product =
          multiply([&](const T* data) TLO_INLINE_LAMBDA { return lanes.load(data + at); });
      return Scaled ? lanes.keep(product) : product;  // Zero times an infinite scale is not zero.
    }

    // For operands with any strides, which are read sooner one by one than as lanes.
    TLO_INLINE Acc<T> sum_one_by_one(int64_t length) const {
      const Offsets& strides = product_.strides_;
      const auto element = [&](int operand, int64_t at) TLO_INLINE_LAMBDA {
        return load<1>(data_[operand] + at * strides[operand])[0];
      };
      Acc<T> sum = 0;
      for (int64_t at = 0; at < length; ++at) {
        Acc<T> product = element(0, at);
        if (product_.count_ > 1) product *= element(1, at);
        if (product_.count_ > 2) product *= element(2, at);
        sum += product;
      }
      return sum;
    }

   private:
    template <class Read>
    TLO_INLINE Lanes<T> multiply(Read&& read) const {
      Lanes<T> product = read(data_[0]);
      for (int at = 1; at < Vectors; ++at) product *= read(data_[at]);
      return Scaled ? product * scale_ : product;
    }

    __attribute__((noinline)) Lanes<T> gathered(int64_t at, int count) const {
      const FirstLanes<T> lanes(count);
      Lanes<T> product = splat<kWide>(Acc<T>{1});
      for (int operand = 0; operand < product_.count_; ++operand) {
        const int64_t stride = product_.strides_[operand];
        const T* from = data_[operand] + at * stride;
        if (stride == 1) {
          product *= lanes.load(from);
        } else if (stride == 0) {
          product *= load<1>(from)[0];
        } else {
          product *= gather(from, stride, count, std::make_integer_sequence<int, kWide>{});
        }
      }
      return lanes.keep(product);
    }

    // Loading lanes one by one beats the gather instruction.
    template <int... I>
    static TLO_INLINE Lanes<T> gather(const T* from, int64_t stride, int count,
                                      std::integer_sequence<int, I...>) {
      if (count == kWide) return Lanes<T>{load<1>(from + I * stride)[0]...};
      return Lanes<T>{load<1>(from + std::min(I, count - 1) * stride)[0]...};
    }

    const Product& product_;
    const T* data_[kMaxOperands];
    Acc<T> scale_ = 1;
  };

  TLO_INLINE Line line(const Offsets& offsets) const { return {*this, offsets}; }

 private:
  const T* data_[kMaxOperands];
  int count_;
  Offsets strides_;
};

// How many operands are contiguous along `axis`, or 0 if one must be gathered.
inline int count_vectors(const Contraction& problem, const Axis& axis) {
  int vectors = 0;
  for (int at = 0; at < problem.operand_count; ++at) {
    if (axis.strides[at] > 1) return 0;
    vectors += axis.strides[at];
  }
  return vectors;
}

// The cycles that the product takes along the whole of `axis`.
inline double cost_of_line(const Contraction& problem, const Axis& axis) {
  const int64_t vectors = (axis.size - 1) / problem.lanes() + 1;
  if (count_vectors(problem, axis) > 0) return 0.5 * vectors * (problem.operand_count + 1);
  double cost = 8.0 * vectors;
  for (int at = 0; at < problem.operand_count; ++at) {
    if (axis.strides[at] > 1) cost += 1.0 * vectors * problem.lanes();
  }
  return cost;
}

// Moves the operands that are contiguous along `axis` to the front.
inline void put_vectors_first(Contraction& problem, Axis& axis) {
  for (int at = 0, front = 0; at < problem.operand_count; ++at) {
    if (axis.strides[at] != 1) continue;
    if (at != front)
      problem.swap_operands(at, front), std::swap(axis.strides[at], axis.strides[front]);
    ++front;
  }
}

// Calls body<Product<...>>() for the form that the operands have, after put_vectors_first.
template <class Body>
auto dispatch_product(const Contraction& problem, const Axis& axis, Body&& body) {
  const int vectors = count_vectors(problem, axis);
  const bool scaled = vectors < problem.operand_count;
  return dispatch(problem.type, [&]<class T> {
    const auto with = [&]<int Vectors, bool Scaled> {
      return body.template operator()<Product<T, Vectors, Scaled>>();
    };
    switch (2 * vectors + scaled) {
      case 2:
        return with.template operator()<1, false>();
      case 3:
        return with.template operator()<1, true>();
      case 4:
        return with.template operator()<2, false>();
      case 5:
        return with.template operator()<2, true>();
      case 6:
        return with.template operator()<3, false>();
      default:
        return with.template operator()<0, false>();
    }
  });
}

}  // namespace tlo
