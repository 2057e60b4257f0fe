#include "kernels/row_matrices.h"

#include "simd/shuffle.h"

namespace tlo {
namespace {

// A tile of sums fills half of the registers. At an edge, it repeats the last row or overlaps the
// columns before it, so there are no loops for remainders.
constexpr int kTileRows = kVectorBytes == 64 ? 4 : 2;
constexpr int kTileColumns = 4;
// Long sums are cut into pieces of this many terms, which keeps them accurate and in the cache.
constexpr int64_t kPiece = 128;
constexpr int64_t kBlockInputs = 256 * kLanes<float>, kBlockOutputs = 512;
constexpr int64_t kPrefetchBytes = 4096;
constexpr int64_t kVectorsAhead = 8;

// Calls body<N>() for the most lanes that fit in `count`.
template <int N, class Body>
TLO_INLINE void with_lanes(int64_t count, Body&& body) {
  if constexpr (N > 1) {
    if (count < N) return with_lanes<(N > 4 ? N / 2 : 1)>(count, body);
  }
  body.template operator()<N>();
}

// Calls body(0) to body(kCount - 1). Unlike a loop, this always leaves a tile in registers.
template <int kCount, class Body>
TLO_INLINE void unrolled(Body&& body) {
  [&]<int... I>(std::integer_sequence<int, I...>)
      TLO_INLINE_LAMBDA { (body(I), ...); }(std::make_integer_sequence<int, kCount>{});
}

// Sums neighbouring lanes of `a`, and then of `b`.
template <class V>
TLO_INLINE V fold(V a, V b) {
  return every_other_lane<0>(a, b) + every_other_lane<1>(a, b);
}

// The sum of each of four vectors' lanes, with fewer shuffles than one at a time.
template <class V>
TLO_INLINE auto sum_each(V a, V b, V c, V d) {
  if constexpr (kLanesOf<V> < 4) {
    return Vec<decltype(sum_lanes(a)), 4>{sum_lanes(a), sum_lanes(b), sum_lanes(c), sum_lanes(d)};
  } else {
    V all = fold(fold(a, b), fold(c, d));
    for (int lanes = kLanesOf<V>; lanes > 4; lanes /= 2) all = fold(all, all);
    return resize<4>(all);
  }
}

// results[m][column] = the sum over k of weight(m, k) * row(k)[column], added to what is there
// if it `adds`. Only single lanes honour `column_stride`. A single sum is limited by memory, so it
// prefetches `ahead` elements beyond all that it reads.
template <int N, int M, class Value, class Weight, class Row>
TLO_INLINE void combine_rows(int64_t terms, int64_t width, int64_t column_stride, int64_t ahead,
                             Weight weight, Row row, bool adds, Value* const* results) {
  for (int64_t first = 0; first < width; first += kTileColumns * N) {
    int64_t columns[kTileColumns];
    Vec<Value, N> sums[M * kTileColumns] = {};
    unrolled<kTileColumns>(
        [&](int c) TLO_INLINE_LAMBDA { columns[c] = std::min(first + c * N, width - N); });
    for (int64_t k = 0; k < terms; ++k) {
      const auto* start = row(k);
      unrolled<kTileColumns>([&](int c) TLO_INLINE_LAMBDA {
        const auto* from = start + columns[c] * (N == 1 ? column_stride : 1);
        if (M == 1) __builtin_prefetch(from + ahead);
        const auto lanes = load<N>(from);
        unrolled<M>([&](int m)
                        TLO_INLINE_LAMBDA { sums[m * kTileColumns + c] += weight(m, k) * lanes; });
      });
    }
    const auto place = [&](int at) TLO_INLINE_LAMBDA {
      return results[at / kTileColumns] + columns[at % kTileColumns];
    };
    if (adds) {
      // Columns that an earlier tile has finished must not be added to twice.
      const auto is_done = lane_numbers<Value, N>() < static_cast<Value>(first - columns[0]);
      unrolled<M * kTileColumns>([&](int at) TLO_INLINE_LAMBDA {
        sums[at] = is_done ? load<N>(place(at)) : load<N>(place(at)) + sums[at];
      });
    }
    unrolled<M * kTileColumns>([&](int at) TLO_INLINE_LAMBDA { store<N>(place(at), sums[at]); });
  }
}

// For a matrix whose inputs lie side by side: a dot product for each output.
template <int N, int M, class T>
void times_by_dots(const Matrices& shape, const T* matrix, int64_t ahead,
                   const Acc<T>* const* vectors, Acc<T>* const* results) {
  using Lanes = Vec<Acc<T>, N>;
  const int64_t inputs = shape.inputs, whole = inputs / N * N, outputs = shape.outputs;
  const auto is_new = lane_numbers<Acc<T>, N>() >= static_cast<Acc<T>>(N - (inputs - whole));
  for (int64_t next = 0; next < outputs; next += 4) {
    const int64_t first = std::max<int64_t>(std::min(next, outputs - 4), 0);
    const T* rows[4];
    unrolled<4>([&](int r) TLO_INLINE_LAMBDA {
      rows[r] = matrix + std::min(first + r, outputs - 1) * shape.output_stride;
    });
    Lanes sums[M][4] = {};
    const auto add = [&](int64_t at, auto keep) TLO_INLINE_LAMBDA {
      unrolled<4>([&](int r) TLO_INLINE_LAMBDA {
        if (M == 1) __builtin_prefetch(rows[r] + at + ahead);
        const Lanes row = keep(load<N>(rows[r] + at));
        unrolled<M>([&](int m)
                        TLO_INLINE_LAMBDA { sums[m][r] += row * keep(load<N>(vectors[m] + at)); });
      });
    };
    for (int64_t at = 0; at < whole; at += N) add(at, [](Lanes lanes) { return lanes; });
    if (whole < inputs) add(inputs - N, [&](Lanes lanes) { return is_new ? lanes : Lanes{}; });
    unrolled<M>([&](int m) TLO_INLINE_LAMBDA {
      const auto four = sum_each(sums[m][0], sums[m][1], sums[m][2], sums[m][3]);
      if (outputs >= 4) return store<4>(results[m] + first, four);
      results[m][0] = four[0];
      if (outputs > 1) results[m][1] = four[1];
      if (outputs > 2) results[m][2] = four[2];
    });
  }
}

// For any other matrix: a weighted sum of its columns.
template <int N, int M, class T>
void times_by_columns(const Matrices& shape, const T* matrix, int64_t ahead,
                      const Acc<T>* const* vectors, Acc<T>* const* results) {
  const int64_t stride = shape.input_stride;
  for (int64_t first = 0; first == 0 || first < shape.inputs; first += kPiece) {
    combine_rows<N, M>(
        std::min(kPiece, shape.inputs - first), shape.outputs, shape.output_stride, ahead,
        [=](int m, int64_t k) { return vectors[m][first + k]; },
        [=](int64_t k) { return matrix + (first + k) * stride; }, first > 0, results);
  }
}

template <class T>
using Times = void (*)(const Matrices&, const T*, int64_t, const Acc<T>* const*, Acc<T>* const*);

template <int M, class T>
Times<T> times_for(const Matrices& shape);

// For a matrix with very many inputs: the products of its blocks, added up in double.
template <int M, class T>
void times_by_blocks(const Matrices& shape, const T* matrix, int64_t ahead,
                     const Acc<T>* const* vectors, Acc<T>* const* results) {
  Matrices block = shape;
  for (int64_t output = 0; output < shape.outputs; output += kBlockOutputs) {
    block.outputs = std::min(kBlockOutputs, shape.outputs - output);
    double totals[M][kBlockOutputs] = {};
    for (int64_t input = 0; input < shape.inputs; input += kBlockInputs) {
      block.inputs = std::min(kBlockInputs, shape.inputs - input);
      const Acc<T>* from[M];
      Acc<T>* to[M];
      for (int m = 0; m < M; ++m) from[m] = vectors[m] + input, to[m] = results[m] + output;
      const T* corner = matrix + output * shape.output_stride + input * shape.input_stride;
      times_for<M, T>(block)(block, corner, ahead, from, to);
      for (int m = 0; m < M; ++m) {
        for (int64_t at = 0; at < block.outputs; ++at) totals[m][at] += to[m][at];
      }
    }
    for (int m = 0; m < M; ++m) std::copy_n(totals[m], block.outputs, results[m] + output);
  }
}

template <int M, class T>
Times<T> times_for(const Matrices& shape) {
  if (shape.inputs > kBlockInputs) return times_by_blocks<M, T>;
  constexpr int kWide = kLanes<Acc<T>>;
  Times<T> times;
  if (shape.input_stride == 1) {
    with_lanes<kWide>(shape.inputs, [&]<int N> { times = times_by_dots<N, M, T>; });
  } else {
    with_lanes<kWide>(shape.output_stride == 1 ? shape.outputs : 1,
                      [&]<int N> { times = times_by_columns<N, M, T>; });
  }
  return times;
}

template <class T>
void multiply_groups(const Matrices& shape, const int64_t* rows, const GroupedEntries& groups,
                     const Acc<T>* vectors, Acc<T>* result) {
  const Times<T> times_tile = times_for<kTileRows, T>(shape), times_one = times_for<1, T>(shape);
  const Segments& segments = groups.segments;
  const T* data = static_cast<const T*>(shape.data);
  const int64_t bytes = shape.outputs * shape.inputs * sizeof(T);
  const int64_t entries = segments.entries();
  const int64_t groups_ahead = divide_up(kPrefetchBytes, std::max<int64_t>(bytes, 128));
  const int64_t tasks = std::min(divide_up(entries, grain_for(bytes / 2)), 4 * thread_count());
  parallel_tasks(tasks, [&](int64_t task) {
    int64_t at = part_start(entries, tasks, task);
    const int64_t end = part_start(entries, tasks, task + 1);
    for (int64_t group = segments.bag_of(at); at < end; ++group) {
      const T* matrix = data + rows[group] * shape.row_stride;
      const int64_t later_row = rows[std::min(group + groups_ahead, segments.count - 1)];
      const int64_t ahead = (later_row - rows[group]) * shape.row_stride;
      for (const int64_t stop = std::min(end, segments.start(group + 1)); at < stop;) {
        const int count = stop - at >= kTileRows ? kTileRows : 1;
        const Acc<T>* inputs[kTileRows];
        Acc<T>* outputs[kTileRows];
        for (int m = 0; m < count; ++m, ++at) {
          const int64_t later = groups.sources[std::min(at + kVectorsAhead, entries - 1)];
          prefetch(vectors + later * shape.inputs, shape.inputs * sizeof(Acc<T>));
          prefetch<true>(result + later * shape.outputs, shape.outputs * sizeof(Acc<T>));
          inputs[m] = vectors + groups.sources[at] * shape.inputs;
          outputs[m] = result + groups.sources[at] * shape.outputs;
        }
        (count == 1 ? times_one : times_tile)(shape, matrix, ahead, inputs, outputs);
      }
    }
  });
}

// Rows [first, end) of one group's sum.
template <int N, class Value>
void sum_outer_rows(const int64_t* sources, int64_t entries, const Value* left, int64_t left_width,
                    const Value* right, int64_t right_width, int64_t first, int64_t end,
                    Value* sum) {
  for (int64_t done = 0; done == 0 || done < entries; done += kPiece, sources += kPiece) {
    for (int64_t i = first; i < end; i += kTileRows) {
      int64_t places[kTileRows];
      Value* results[kTileRows];
      for (int m = 0; m < kTileRows; ++m) {
        places[m] = std::min(i + m, end - 1), results[m] = sum + places[m] * right_width;
      }
      combine_rows<N, kTileRows>(
          std::min(kPiece, entries - done), right_width, 1, 0,
          [&](int m, int64_t k) { return left[sources[k] * left_width + places[m]]; },
          [=](int64_t k) { return right + sources[k] * right_width; }, done > 0, results);
    }
  }
}

template <class Value>
void sum_outer_products(const GroupedEntries& groups, const Value* left, int64_t left_width,
                        const Value* right, int64_t right_width, Value* result) {
  const Segments& segments = groups.segments;
  const int64_t size = left_width * right_width;
  // A few large groups are shared out by rows of their sums.
  const int64_t tiles = divide_up(left_width, kTileRows);
  const int64_t parts = std::min(tiles, divide_up(2 * thread_count(), segments.count));
  const auto sum_groups = [&](int64_t begin, int64_t end, int64_t first_row, int64_t end_row) {
    with_lanes<kLanes<Value>>(right_width, [&]<int N> {
      for (int64_t group = begin; group < end; ++group) {
        const int64_t start = segments.start(group);
        sum_outer_rows<N>(groups.sources + start, segments.start(group + 1) - start, left,
                          left_width, right, right_width, first_row, end_row,
                          result + group * size);
      }
    });
  };
  if (parts == 1 || segments.entries() < 2 * grain_for(size)) {
    return parallel_bags(
        segments, size, [&](int64_t begin, int64_t end) { sum_groups(begin, end, 0, left_width); });
  }
  parallel_tasks(segments.count * parts, [&](int64_t task) {
    const auto row_of = [&](int64_t part) {
      return std::min(part_start(tiles, parts, part) * kTileRows, left_width);
    };
    sum_groups(task / parts, task / parts + 1, row_of(task % parts), row_of(task % parts + 1));
  });
}

}  // namespace

void matrix_products(const Matrices& matrices, const int64_t* rows, const GroupedEntries& groups,
                     const void* vectors, void* result) {
  if (matrices.outputs == 0) return;
  dispatch(matrices.type, [&]<class T> {
    multiply_groups<T>(matrices, rows, groups, static_cast<const Acc<T>*>(vectors),
                       static_cast<Acc<T>*>(result));
  });
}

void outer_sums(FloatType type, const GroupedEntries& groups, const void* left, int64_t left_width,
                const void* right, int64_t right_width, void* result) {
  if (groups.segments.count == 0 || left_width == 0 || right_width == 0) return;
  dispatch(type, [&]<class T> {
    sum_outer_products(groups, static_cast<const Acc<T>*>(left), left_width,
                       static_cast<const Acc<T>*>(right), right_width,
                       static_cast<Acc<T>*>(result));
  });
}

}  // namespace tlo
