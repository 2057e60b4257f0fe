#include "kernels/log_softmax.h"

#include <vector>

#include "runtime/threads.h"
#include "simd/exp.h"
#include "simd/partial.h"

namespace tlo {
namespace {

// Logits are read a block at a time, first for its maximum and then, from the cache, for its sum.
constexpr int64_t kBlockBytes = 4096;
// Where classes lie apart, lanes run across this many positions, with this many classes a block.
constexpr int64_t kPanel = 256;
constexpr int64_t kPanelClasses = 16;
constexpr int64_t kFewClasses = 256;

// Passes over a NaN in `candidate`, which reaches the sum instead.
template <class V>
TLO_INLINE V larger(V largest, V candidate) {
  return candidate > largest ? candidate : largest;
}

template <class V>
TLO_INLINE auto largest_lane(V lanes) {
  if constexpr (kLanesOf<V> == 1) {
    return lanes[0];
  } else {
    return [&]<int... I>(std::integer_sequence<int, I...>) TLO_INLINE_LAMBDA {
      return largest_lane(larger(__builtin_shufflevector(lanes, lanes, I...),
                                 __builtin_shufflevector(lanes, lanes, (I + sizeof...(I))...)));
    }(std::make_integer_sequence<int, kLanesOf<V> / 2>{});
  }
}

void sort_by_label(const int64_t* labels, std::vector<int64_t>& places) {
  std::ranges::sort(places, {}, [&](int64_t at) { return std::pair(labels[at], at); });
}

template <class T>
class Softmax {
  using Value = Acc<T>;
  static constexpr int kWide = kLanes<Value>;
  // Starting from a finite maximum keeps a block of -inf from giving -inf - -inf.
  static constexpr Value kLowest = std::numeric_limits<Value>::lowest();

 public:
  explicit Softmax(const LabelledLogits& logits)
      : logits_(logits),
        data_(static_cast<const T*>(logits.data)),
        classes_(logits.classes),
        stride_(logits.layout.class_stride),
        scale_(std::min<double>(std::numbers::log2e / logits.temperature, -kLowest)) {}

  void take(Value* values, Value* norms) const {
    for_each_panel(logits_.layout, [&](int64_t first, int64_t count, const T* start, int64_t step) {
      Value largest[kPanel];
      double sums[kPanel];
      std::fill_n(largest, count, kLowest);
      std::fill_n(sums, count, 0);
      const bool is_short = 0 < classes_ && classes_ <= kFewClasses;
      if (stride_ != 1) {
        sum_across(start, count, step, largest, sums);
      } else if (is_short) {
        sum_short_rows(start, count, step, largest, sums);
      }
      for (int64_t i = 0; i < count; ++i) {
        const int64_t position = first + i, begin = position * logits_.per_position;
        const T* row = start + i * step;
        const bool wanted = is_wanted(position);
        if (wanted && stride_ == 1 && !is_short) sum_along(row, largest[i], sums[i]);
        const double log_sum = !wanted    ? 0
                               : is_short ? std::log(Value(sums[i]))
                                          : std::log(sums[i]);
        norms[2 * position] = wanted ? largest[i] : 0, norms[2 * position + 1] = log_sum;
        for (int64_t at = begin; at < begin + logits_.per_position; ++at) {
          const int64_t label = logits_.labels[at];
          const double gap = label < 0 ? 0 : double{load<1>(row + label * stride_)[0]} - largest[i];
          values[at] = label < 0 ? 0 : gap / logits_.temperature - log_sum;
        }
      }
    });
  }

  void differentiate(const Value* upstream, const Value* norms, const ClassLayout& layout,
                     T* gradient) const {
    const int64_t out_stride = layout.class_stride, out_step = layout.positions.inner_stride();
    for_each_panel(layout, [&](int64_t first, int64_t count, const T* start, int64_t step) {
      T* out = gradient + layout.positions.offset_of(first);
      Value largest[kPanel], factors[kPanel];
      for (int64_t i = 0; i < count; ++i) {
        largest[i] = norms[2 * (first + i)];
        factors[i] = -total_of(first + i, upstream) * std::exp(-norms[2 * (first + i) + 1]);
      }
      const bool along = stride_ == 1 && out_stride == 1;
      for (int64_t c = 0; !along && c < classes_; ++c) {
        const auto spread = [&]<int N>(int64_t i) TLO_INLINE_LAMBDA {
          const auto factor = load<N>(factors + i);
          const auto logit = load<N>(start + c * stride_ + i * step);
          const auto share = factor * power(logit, load<N>(largest + i), scale_);
          store<N>(out + c * out_stride + i * out_step, factor == 0 ? factor : share);
        };
        step == 1 && out_step == 1 ? for_each_vector<kWide>(count, spread)
                                   : for_each_vector<1>(count, spread);
      }
      std::vector<int64_t> order;
      for (int64_t i = 0; i < count; ++i) {
        const T* row = start + i * step;
        if (along) spread_along(row, largest[i], factors[i], out + i * out_step);
        // Labelled classes are computed again, so that half precision rounds them only once.
        for_each_label(first + i, upstream, order, [&](int64_t label, Value own) {
          const auto share = factors[i] * power(load<1>(row + label * stride_), largest[i], scale_);
          store<1>(out + i * out_step + label * out_stride, own + share);
        });
      }
    });
  }

 private:
  template <class V, class Largest>
  static TLO_INLINE V power(V logits, Largest largest, Value scale) {
    return exp2_lanes((logits - largest) * scale);
  }

  // Calls body(first position, count, its logits, step between positions), in parallel, on
  // positions that are evenly spaced both in the logits and in `other`.
  template <class Body>
  void for_each_panel(const ClassLayout& other, const Body& body) const {
    const Layout &ours = logits_.layout.positions, &theirs = other.positions;
    const int64_t positions = ours.count(), grain = grain_for((classes_ + 32) * sizeof(Value));
    // Short tasks even out runs of ignored positions.
    const int64_t task_size = std::max(grain, stride_ == 1 ? 1 : kPanel);
    parallel_tasks(divide_up(positions, task_size), [&](int64_t task) {
      const int64_t end = std::min(positions, (task + 1) * task_size);
      for (int64_t first = task * task_size, count; first < end; first += count) {
        count = std::min({kPanel, end - first, ours.inner_size() - first % ours.inner_size(),
                          theirs.inner_size() - first % theirs.inner_size()});
        body(first, count, data_ + ours.offset_of(first), ours.inner_stride());
      }
    });
  }

  bool is_wanted(int64_t position) const {
    const int64_t* labels = logits_.labels + position * logits_.per_position;
    return std::any_of(labels, labels + logits_.per_position, [](int64_t c) { return c >= 0; });
  }

  void sum_along(const T* row, Value& row_largest, double& row_sum) const {
    constexpr int64_t kCount = kBlockBytes / sizeof(T);
    const Value scale = scale_;
    Value largest = kLowest;
    double sum = 0;
    for (int64_t first = 0; first < classes_; first += kCount, row += kCount) {
      const int64_t count = std::min(kCount, classes_ - first);
      const Value before = largest;
      largest = largest_of(row, count, largest);
      if (largest > before && first > 0) sum *= std::exp2((double{before} - largest) * scale);
      sum += sum_of<Value>(count, [&]<int N>(int64_t at) TLO_INLINE_LAMBDA {
        __builtin_prefetch(row + at + kCount);
        return power(load<N>(row + at), largest, scale);
      });
    }
    row_largest = largest, row_sum = sum;
  }

  // In two passes over all the rows, so that the work on one need not wait for its maximum.
  void sum_short_rows(const T* start, int64_t count, int64_t step, Value* largest,
                      double* sums) const {
    const int64_t whole = (classes_ - 1) / kWide * kWide;
    const FirstLanes<T> rest(classes_ - whole);
    const Value scale = scale_;
    const auto nothing = splat<kWide>(-std::numeric_limits<Value>::infinity());
    for (int64_t i = 0; i < count; ++i) {
      const T* row = start + i * step;
      auto lanes = larger(splat<kWide>(kLowest), rest.keep(rest.load(row + whole), nothing));
      for (int64_t at = 0; at < whole; at += kWide) lanes = larger(lanes, load<kWide>(row + at));
      largest[i] = largest_lane(lanes);
    }
    for (int64_t i = 0; i < count; ++i) {
      const T* row = start + i * step;
      auto lanes = power(rest.keep(rest.load(row + whole), nothing), largest[i], scale);
      for (int64_t at = 0; at < whole; at += kWide) {
        lanes += power(load<kWide>(row + at), largest[i], scale);
      }
      sums[i] = sum_lanes(lanes);
    }
  }

  static TLO_INLINE Value largest_of(const T* from, int64_t count, Value largest) {
    constexpr int kChains = 4;
    int64_t at = 0;
    if (count >= kChains * kWide) {
      Vec<Value> chains[kChains];
      for (auto& chain : chains) chain = splat<kWide>(largest);
      while (at + kChains * kWide <= count) {
        for (auto& chain : chains) chain = larger(chain, load<kWide>(from + at)), at += kWide;
      }
      largest = largest_lane(larger(larger(chains[0], chains[1]), larger(chains[2], chains[3])));
    }
    const auto rest = [&]<int N>(int64_t i) TLO_INLINE_LAMBDA {
      largest = larger(largest, largest_lane(load<N>(from + i)));
    };
    for_each_vector<kWide>(count, rest, at);
    return largest;
  }

  void sum_across(const T* start, int64_t count, int64_t step, Value* largest, double* sums) const {
    for (int64_t first = 0; first < classes_; first += kPanelClasses) {
      const int64_t end = std::min(classes_, first + kPanelClasses);
      const auto add = [&]<int N>(int64_t i) TLO_INLINE_LAMBDA {
        const T* column = start + i * step;
        const auto before = load<N>(largest + i);
        Vec<Value, N> now = before, sum{};
        for (int64_t c = first; c < end; ++c) now = larger(now, load<N>(column + c * stride_));
        for (int64_t c = first; c < end; ++c) {
          sum += power(load<N>(column + c * stride_), now, scale_);
        }
        const auto kept = power(before, now, scale_);
        for (int lane = 0; lane < N; ++lane)
          sums[i + lane] = sums[i + lane] * kept[lane] + sum[lane];
        store<N>(largest + i, now);
      };
      step == 1 ? for_each_vector<kWide>(count, add) : for_each_vector<1>(count, add);
    }
  }

  void spread_along(const T* row, Value largest, Value factor, T* out) const {
    if (factor == 0) return void(std::fill_n(out, classes_, T{}));
    const Value scale = scale_;
    int64_t at = 0;
    for (const int64_t classes = classes_; at + kWide <= classes; at += kWide) {
      __builtin_prefetch(row + at + kBlockBytes / 2 / sizeof(T));
      store<kWide>(out + at, factor * power(load<kWide>(row + at), largest, scale));
    }
    if (at == classes_) return;
    const FirstLanes<T> rest(classes_ - at);
    const auto logits = rest.keep(rest.load(row + at), splat<kWide>(largest));
    rest.store(out + at, factor * power(logits, largest, scale));
  }

  // The upstream gradients of a position's labels, summed and divided by the temperature.
  double total_of(int64_t position, const Value* upstream) const {
    const int64_t begin = position * logits_.per_position;
    double total = 0;
    for (int64_t at = begin; at < begin + logits_.per_position; ++at) {
      if (logits_.labels[at] >= 0) total += upstream[at];
    }
    return total / logits_.temperature;
  }

  // Calls body(label, its part of total_of) for each distinct label of a position.
  template <class Body>
  void for_each_label(int64_t position, const Value* upstream, std::vector<int64_t>& order,
                      const Body& body) const {
    const int64_t* labels = logits_.labels;
    order.clear();
    for (int64_t k = 0, at = position * logits_.per_position; k < logits_.per_position; ++k, ++at) {
      if (labels[at] >= 0) order.push_back(at);
    }
    if (order.size() > 1) sort_by_label(labels, order);
    for (size_t i = 0; i < order.size();) {
      const int64_t label = labels[order[i]];
      double total = 0;
      for (; i < order.size() && labels[order[i]] == label; ++i) total += upstream[order[i]];
      body(label, total / logits_.temperature);
    }
  }

  const LabelledLogits& logits_;
  const T* data_;
  const int64_t classes_, stride_;
  const Value scale_;
};

}  // namespace

void log_softmax_take(const LabelledLogits& logits, void* values, void* norms) {
  dispatch(logits.type, [&]<class T> {
    Softmax<T>(logits).take(static_cast<Acc<T>*>(values), static_cast<Acc<T>*>(norms));
  });
}

void log_softmax_gradient(const LabelledLogits& logits, const void* upstream, const void* norms,
                          const ClassLayout& gradient_layout, void* gradient) {
  dispatch(logits.type, [&]<class T> {
    Softmax<T>(logits).differentiate(static_cast<const Acc<T>*>(upstream),
                                     static_cast<const Acc<T>*>(norms), gradient_layout,
                                     static_cast<T*>(gradient));
  });
}

}  // namespace tlo
