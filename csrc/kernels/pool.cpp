#include "kernels/pool.h"

#include "runtime/memory.h"

namespace tlo {
namespace {

// Longer bags are summed in pieces of this many entries. That spreads one frequent id over the
// threads, and keeps a long sum accurate.
constexpr int64_t kPiece = kBlock;
constexpr int64_t kSumsBytes = 4 << 10;
constexpr int kPanelVectors = kVectorBytes == 64 ? 16 : 8;

// A block of whole bags, without the entries that name no row.
template <class Value>
struct Block {
  int64_t offsets[kBlock + RowReader<float>::kMaxAhead];
  Value weights[kBlock];
  int32_t starts[kBlock + 1];
  int32_t counts[kBlock];  // What a mean divides by.
};

// Sums `columns` columns of some bags in K registers of N lanes. The last register may overlap
// the one before it, so no width needs masks or a scalar tail.
template <int N, int K, class Reader, class Value>
void sum_panel(const Reader reader, const Block<Value>& block, int64_t first, int64_t bags,
               int64_t column, int64_t columns, int64_t width, Value* __restrict sums) {
  const int64_t last = column + columns - N;
  for (int64_t bag = first; bag < first + bags; ++bag, sums += width) {
    Vec<Value, N> totals[K] = {};
    for (int64_t i = block.starts[bag], end = block.starts[bag + 1]; i < end; ++i) {
      const int64_t offset = block.offsets[i];
      const Value weight = block.weights[i];
      reader.template prefetch_columns<N * K>(block.offsets[i + reader.ahead], column, columns);
#pragma GCC unroll 16
      for (int k = 0; k < K - 1; ++k) {
        totals[k] += reader.template read_times<N>(weight, offset, column, k * N);
      }
      totals[K - 1] += reader.template read_times<N>(weight, offset, last, 0);
    }
    Value* const panel = sums + column;
#pragma GCC unroll 16
    for (int k = 0; k < K - 1; ++k) store<N>(panel + k * N, totals[k]);
    store<N>(sums + last, totals[K - 1]);
  }
}

// Calls body<K>() for K = count.
template <int kMost, class Body>
TLO_INLINE void with_count(int64_t count, Body&& body) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_count<kMost - 1>(count, body);
  }
  body.template operator()<kMost>();
}

template <int N, class Reader, class Value>
void sum_bags(const Reader& reader, const Block<Value>& block, int64_t first, int64_t bags,
              int64_t width, Value* sums) {
  if constexpr (N > 1) {
    if (width < N || !reader.is_contiguous()) {
      return sum_bags<N / 2>(reader, block, first, bags, width, sums);
    }
  }
  constexpr int kMost = N == kLanes<Value> ? std::min(kPanelVectors, Reader::kMostVectors) : 2;
  // With several panels, a few entries at a time keep their rows' pages and lines at hand.
  for (int64_t end = first + bags; first < end; first += bags, sums += bags * width) {
    bags = end - first;
    if (width > kMost * N) {
      for (bags = 1; first + bags < end && block.starts[first + bags] - block.starts[first] < 16;) {
        ++bags;
      }
    }
    for (int64_t column = 0; column < width; column += kMost * N) {
      const int64_t from = std::min(column, width - N);
      const int64_t columns = std::min<int64_t>(kMost * N, width - from);
      with_count<kMost>(divide_up(columns, N), [&]<int K> {
        sum_panel<N, K>(reader, block, first, bags, from, columns, width, sums);
      });
    }
  }
}

template <class Reader>
class Pooling {
  using Value = typename Reader::Value;

 public:
  Pooling(const Table& table, const Reader& reader, const Bags& bags, bool mean)
      : table_(table), reader_(reader), bags_(bags), mean_(mean), width_(table.width) {}

  // Sums go to `direct` if it is given, and otherwise to the sink.
  bool run(Value* direct, SumSink sink) {
    sum_pieces();
    const int64_t row_bytes =
        table_.coding.bits ? width_ * table_.coding.bits / 8 : width_ * sizeof(Value);
    parallel_bags(bags_.segments, row_bytes,
                  [&](int64_t begin, int64_t end) { sum_range(begin, end, direct, sink); });
    return accepted_;
  }

 private:
  // Fills `block` from the entries that start at `begin`, given its starts. The offsets of the
  // entries after it follow, to be prefetched.
  void fill(Block<Value>& block, int64_t begin, int64_t bags) {
    const int64_t count = block.starts[bags], ahead = std::max(reader_.ahead, Sums::kAhead);
    const int64_t known = std::min(count + ahead, bags_.segments.entries() - begin);
    const Found found =
        known ? locate_rows(table_, bags_.ids, begin, known, block.offsets) : Found::kAll;
    std::fill(block.offsets + known, block.offsets + count + ahead, 0);
    if (found == Found::kRefused) accepted_ = false;
    if (bags_.weights) {
      std::copy_n(static_cast<const Value*>(bags_.weights) + begin, count, block.weights);
    } else {
      std::fill_n(block.weights, count, Value{1});
    }
    for (int64_t bag = 0; bag < bags; ++bag) {
      block.counts[bag] = block.starts[bag + 1] - block.starts[bag];
    }
    if (found == Found::kAll) return;
    drop_absent(block, bags);
    std::transform(block.offsets + count, block.offsets + count + ahead,
                   block.offsets + block.starts[bags],
                   [](int64_t offset) { return std::max<int64_t>(offset, 0); });
  }

  static void drop_absent(Block<Value>& block, int64_t bags) {
    int32_t kept = 0;
    for (int64_t bag = 0, i = 0; bag < bags; ++bag) {
      int32_t padded = 0;
      for (const int64_t end = block.starts[bag + 1]; i < end; ++i) {
        const int64_t offset = block.offsets[i];
        block.offsets[kept] = offset, block.weights[kept] = block.weights[i];
        kept += offset >= 0, padded += offset == kPadding;
      }
      block.starts[bag + 1] = kept, block.counts[bag] -= padded;
    }
  }

  void sum(const Block<Value>& block, int64_t first, int64_t bags, Value* sums) const {
    if (table_.column_stride != 0 || width_ == 1) {
      return sum_bags<kLanes<Value>>(reader_, block, first, bags, width_, sums);
    }
    // The gradient of a plain sum() arrives with all columns the same.
    sum_bags<1>(reader_, block, first, bags, 1, sums);
    for (int64_t bag = bags; bag-- > 0;) std::fill_n(sums + bag * width_, width_, Value{sums[bag]});
  }

  int64_t sum_entries(int64_t begin, int64_t count, Value* total) {
    Block<Value> block;
    block.starts[0] = 0, block.starts[1] = count;
    fill(block, begin, 1);
    sum(block, 0, 1, total);
    return block.counts[0];
  }

  // Each whole piece holds one entry whose position is a multiple of kPiece, which numbers it.
  void sum_pieces() {
    const Segments& segments = bags_.segments;
    if (segments.entries() < kPiece || (!segments.starts && segments.length < kPiece)) return;
    const int64_t pieces = divide_up(segments.entries(), kPiece);
    piece_sums_ = Buffer<Value>(pieces * width_);
    piece_counts_ = Buffer<int64_t>(pieces);
    const int64_t tasks = std::clamp<int64_t>(pieces / grain_for(kPiece * (width_ + 16)), 1, 256);
    parallel_tasks(tasks, [&](int64_t task) {
      for (int64_t piece = part_start(pieces, tasks, task);
           piece < part_start(pieces, tasks, task + 1); ++piece) {
        const int64_t bag = segments.bag_of(piece * kPiece), start = segments.start(bag);
        const int64_t begin = start + (piece * kPiece - start) / kPiece * kPiece;
        if (begin + kPiece > segments.start(bag + 1)) continue;
        piece_counts_[piece] = sum_entries(begin, kPiece, &piece_sums_[piece * width_]);
      }
    });
  }

  void sum_long_bag(int64_t bag, Value* total) {
    const int64_t start = bags_.segments.start(bag), length = bags_.segments.start(bag + 1) - start;
    const int64_t whole = length / kPiece, first = divide_up(start, kPiece);
    int64_t count = sum_entries(start + whole * kPiece, length % kPiece, total);
    for (int64_t piece = first; piece < first + whole; ++piece) {
      const Value* part = &piece_sums_[piece * width_];
      for (int64_t column = 0; column < width_; ++column) total[column] += part[column];
      count += piece_counts_[piece];
    }
    if (mean_) divide(total, count);
  }

  void divide(Value* total, int64_t count) const {
    const Value divisor = std::max<int64_t>(count, 1);
    for_each_vector<kLanes<Value>>(width_, [&]<int N>(int64_t at) TLO_INLINE_LAMBDA {
      store<N>(total + at, load<N>(total + at) / divisor);
    });
  }

  void sum_range(int64_t bag, int64_t end, Value* direct, SumSink sink) {
    const Segments segments = bags_.segments;
    const int64_t batch =
        direct ? kBlock : std::clamp<int64_t>(kSumsBytes / sizeof(Value) / width_, 1, kBlock);
    const auto scratch = direct ? Buffer<Value>() : Buffer<Value>(batch * width_);
    const auto sums_for = [&](int64_t at) { return direct ? direct + at * width_ : scratch.get(); };
    const bool sink_sums = std::is_same_v<Reader, RowReader<Value>> && reader_.is_contiguous() &&
                           !direct && !mean_ && segments.entries() < 4 * segments.count;
    Block<Value> block;
    while (bag < end) {
      const int64_t begin = segments.start(bag), most = std::min(kBlock, end - bag);
      int64_t bags = 0;
      block.starts[0] = 0;
      for (int64_t stop; bags < most && (stop = segments.start(bag + bags + 1) - begin) < kPiece;) {
        block.starts[++bags] = stop;
      }
      if (bags == 0) {
        sum_long_bag(bag, sums_for(bag));
        if (!direct) sink({bag, 1, width_, scratch.get()});
        ++bag;
        continue;
      }
      fill(block, begin, bags);
      if (sink_sums)
        sink({bag, bags, width_, table_.data, block.offsets, block.starts, block.weights,
              scratch.get()});
      for (int64_t first = 0; !sink_sums && first < bags; first += batch) {
        const int64_t count = std::min(batch, bags - first);
        Value* sums = sums_for(bag + first);
        sum(block, first, count, sums);
        for (int64_t i = 0; mean_ && i < count; ++i)
          divide(sums + i * width_, block.counts[first + i]);
        if (!direct) sink({bag + first, count, width_, sums});
      }
      bag += bags;
    }
  }

  const Table& table_;
  const Reader reader_;
  const Bags& bags_;
  const bool mean_;
  const int64_t width_;
  Buffer<Value> piece_sums_;
  Buffer<int64_t> piece_counts_;
  std::atomic<bool> accepted_ = true;
};

bool run(const Table& table, const Bags& bags, bool mean, void* direct, SumSink sink) {
  if (table.width == 0) return bags.ids.all_accepted();
  return with_reader(table, [&]<class Reader>(const Reader& reader) {
    return Pooling(table, reader, bags, mean)
        .run(static_cast<typename Reader::Value*>(direct), sink);
  });
}

}  // namespace

bool pool(const Table& table, const Bags& bags, SumSink sink) {
  return run(table, bags, false, nullptr, sink);
}

bool pool_into(const Table& table, const Bags& bags, bool mean, const int64_t* targets,
               FloatType result_type, void* result) {
  const int64_t width = table.width;
  const bool direct = !targets && result_type == accumulator_of(result_type);
  return dispatch(result_type, [&]<class T> {
    const auto store_rows = [=](const Sums sums) {
      T* const rows = static_cast<T*>(result);
      if (!targets && !sums.offsets) {
        return convert(sums.get<Acc<T>>(0).row, rows + sums.first * width, sums.count * width);
      }
      for (int64_t i = 0; i < sums.count; ++i) {
        T* const row = rows + (targets ? targets[sums.first + i] : sums.first + i) * width;
        for_each_vector<kLanes<Acc<T>>>(
            width, [=, sum = sums.get<Acc<T>>(i)]<int N>(int64_t at)
                       TLO_INLINE_LAMBDA { store<N>(row + at, sum.template read<N>(at)); });
      }
    };
    return run(table, bags, mean, direct ? result : nullptr, store_rows);
  });
}

bool pool_squares(const Table& table, const Bags& bags, void* result) {
  return dispatch(table.type, [&]<class T> {
    return pool(table, bags, [=](const Sums sums) {
      for (int64_t i = 0; i < sums.count; ++i) {
        const auto square = [sum = sums.get<Acc<T>>(i)]<int N>(int64_t at) TLO_INLINE_LAMBDA {
          return sum.template read<N>(at) * sum.template read<N>(at);
        };
        static_cast<Acc<T>*>(result)[sums.first + i] = sum_of<Acc<T>>(sums.width, square);
      }
    });
  });
}

}  // namespace tlo
