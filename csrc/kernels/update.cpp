#include "kernels/update.h"

#include <functional>

#include "kernels/pool.h"

namespace tlo {
namespace {

uint64_t mix(uint64_t bits) {
  bits = (bits ^ bits >> 31) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 29) * 0xbf58476d1ce4e5b9;
  return bits ^ bits >> 32;
}

// One row of the parameter. Its rounding noise depends only on the seed, the row and the column.
template <class T>
struct Row {
  T* data;
  uint32_t noise_seed;

  template <int N>
  TLO_INLINE auto read(int64_t at) const {
    return load<N>(data + at);
  }

  template <int N>
  TLO_INLINE void write(int64_t at, Vec<Acc<T>, N> values) const {
    if constexpr (std::is_same_v<T, Acc<T>>) {
      store<N>(data + at, values);
    } else {
      auto noise =
          (lane_numbers<uint32_t, N>() + static_cast<uint32_t>(at) + noise_seed) * 0x9e3779b1u;
      noise = (noise ^ noise >> 15) * 0x85ebca6bu;
      store_stochastic<N>(data + at, values, (noise ^ noise >> 13) * 0xc2b2ae35u);
    }
  }
};

template <class T>
class RowUpdater {
  using Value = Acc<T>;
  using Sum = Sums::Scaled<Value>;

 public:
  RowUpdater(const Update& update, const Parameter& parameter, int64_t width)
      : parameter_(parameter),
        width_(width),
        seed_(mix(update.seed)),
        sign_(update.maximize ? -1 : 1),
        lr_(update.lr),
        decay_(update.weight_decay),
        shrink_(1 - update.weight_decay),
        eps_(update.eps),
        beta1_(update.beta1),
        beta2_(update.beta2),
        gain_(update.gain),
        square_gain_(1 - update.beta2),
        correction_(update.correction),
        nesterov_(update.nesterov) {}

  template <Rule kRule>
  TLO_INLINE void prefetch_row(int64_t row) const {
    const int64_t columns = std::min<int64_t>(width_, 1024);
    prefetch<true>(static_cast<T*>(parameter_.data) + row * parameter_.row_stride,
                   columns * sizeof(T));
    if constexpr (kRule == Rule::kRowwiseAdagrad) {
      __builtin_prefetch(state(0) + row, true);
    } else {
      for (int slot = 0; slot < 3 && state(slot); ++slot) {
        prefetch<true>(state(slot) + row * width_, columns * sizeof(Value));
      }
    }
  }

  template <Rule kRule>
  TLO_INLINE void apply(int64_t number, Sum sum) const {
    sum.scale *= sign_;
    const Row<T> row{static_cast<T*>(parameter_.data) + number * parameter_.row_stride,
                     static_cast<uint32_t>(mix(seed_ + number))};
    if constexpr (kRule == Rule::kSgd) sgd(row, number * width_, sum);
    if constexpr (kRule == Rule::kAdagrad) adagrad(row, number * width_, sum);
    if constexpr (kRule == Rule::kRowwiseAdagrad) rowwise_adagrad(row, state(0)[number], sum);
    if constexpr (kRule == Rule::kAdamW) adamw(row, number * width_, sum);
  }

 private:
  Value* state(int slot) const { return static_cast<Value*>(parameter_.state[slot]); }

  template <int N>
  TLO_INLINE auto decayed_gradient(const Row<T>& row, Sum sum, int64_t at) const {
    const auto gradient = sum.template read<N>(at);
    return decay_ == 0 ? gradient : gradient + decay_ * row.template read<N>(at);
  }

  TLO_INLINE void sgd(const Row<T>& row, int64_t start, Sum sum) const {
    for_each_vector<kLanes<Value>>(width_, [&]<int N>(int64_t at) TLO_INLINE_LAMBDA {
      auto step = decayed_gradient<N>(row, sum, at);
      if (state(0)) {
        const auto velocity = beta1_ * load<N>(state(0) + start + at) + gain_ * step;
        store<N>(state(0) + start + at, velocity);
        step = nesterov_ ? step + beta1_ * velocity : velocity;
      }
      row.template write<N>(at, row.template read<N>(at) - lr_ * step);
    });
  }

  TLO_INLINE void adagrad(const Row<T>& row, int64_t start, Sum sum) const {
    for_each_vector<kLanes<Value>>(width_, [&]<int N>(int64_t at) TLO_INLINE_LAMBDA {
      const auto gradient = decayed_gradient<N>(row, sum, at);
      const auto squares = load<N>(state(0) + start + at) + gradient * gradient;
      store<N>(state(0) + start + at, squares);
      row.template write<N>(
          at, row.template read<N>(at) - lr_ * gradient / (sqrt_lanes(squares) + eps_));
    });
  }

  TLO_INLINE void rowwise_adagrad(const Row<T>& row, Value& squares, Sum sum) const {
    squares += sum_of<Value>(width_,
                             [&]<int N>(int64_t at) TLO_INLINE_LAMBDA {
                               const auto gradient = decayed_gradient<N>(row, sum, at);
                               return gradient * gradient;
                             }) /
               width_;
    const Value rate = lr_ / (std::sqrt(squares) + eps_);
    for_each_vector<kLanes<Value>>(width_, [&]<int N>(int64_t at) TLO_INLINE_LAMBDA {
      row.template write<N>(at,
                            row.template read<N>(at) - rate * decayed_gradient<N>(row, sum, at));
    });
  }

  TLO_INLINE void adamw(const Row<T>& row, int64_t start, Sum sum) const {
    for_each_vector<kLanes<Value>>(width_, [&]<int N>(int64_t at) TLO_INLINE_LAMBDA {
      const auto gradient = sum.template read<N>(at);
      const auto mean = beta1_ * load<N>(state(0) + start + at) + gain_ * gradient;
      auto square = beta2_ * load<N>(state(1) + start + at) + square_gain_ * gradient * gradient;
      store<N>(state(0) + start + at, mean);
      store<N>(state(1) + start + at, square);
      if (state(2)) {
        const auto largest = load<N>(state(2) + start + at);
        square = square < largest ? largest : square;
        store<N>(state(2) + start + at, square);
      }
      const auto step = lr_ * mean / (sqrt_lanes(square) * correction_ + eps_);
      row.template write<N>(at, shrink_ * row.template read<N>(at) - step);
    });
  }

  const Parameter parameter_;
  const int64_t width_;
  const uint64_t seed_;
  const Value sign_, lr_, decay_, shrink_, eps_, beta1_, beta2_, gain_, square_gain_, correction_;
  const bool nesterov_;
};

template <class T, Rule kRule>
void run(const Update& update, const Parameter& parameter, const Table& values, const Bags& bags,
         const int64_t* targets) {
  const int64_t width = values.width, last = bags.segments.count - 1;
  const int64_t streams =
      kRule == Rule::kRowwiseAdagrad
          ? 1
          : 1 + std::count_if(parameter.state, parameter.state + 3, std::identity{});
  const int64_t ahead = std::clamp<int64_t>(4096 / (streams * width * sizeof(T)), 2, 48);
  pool(values, bags, [&](const Sums sums) {
    // Local copies let the compiler keep these in registers across stores.
    const RowUpdater<T> updater(update, parameter, width);
    const int64_t *const rows = targets + sums.first, lead = ahead, limit = last - sums.first;
    for (int64_t i = 0; i < sums.count; ++i) {
      updater.template prefetch_row<kRule>(rows[std::min(i + lead, limit)]);
      updater.template apply<kRule>(rows[i], sums.get<Acc<T>>(i));
    }
  });
}

}  // namespace

void update_rows(const Update& update, const Parameter& parameter, const Table& values,
                 const Bags& bags, const int64_t* targets) {
  if (values.width == 0) return;
  dispatch(parameter.type, [&]<class T> {
    constexpr decltype(&run<T, Rule::kSgd>) kRules[] = {run<T, Rule::kSgd>, run<T, Rule::kAdagrad>,
                                                        run<T, Rule::kRowwiseAdagrad>,
                                                        run<T, Rule::kAdamW>};
    kRules[static_cast<int>(update.rule)](update, parameter, values, bags, targets);
  });
}

}  // namespace tlo
