#include "kernels/pool.h"

#include "kernels/pool_panels.h"
#include "runtime/memory.h"

namespace tlo {
namespace {

// Longer bags are summed in pieces of this many entries. That spreads one frequent id over the
// threads, and keeps a long sum accurate.
constexpr int64_t kPiece = kBlock;
constexpr int64_t kSumsBytes = 4 << 10;

// A block of whole bags, without the entries that name no row.
template <class Value>
struct Block {
  int64_t offsets[kBlock + RowReader<float>::kMaxAhead];
  Value weights[kBlock];
  int64_t starts[kBlock + 1];
  int32_t counts[kBlock];  // What a mean divides by.
  int64_t ones = 0;        // How many weights are still 1 from earlier blocks without any.
};

template <class Reader>
class Pooling {
  using Value = typename Reader::Value;
  using Stored = typename Reader::Stored;

 public:
  Pooling(const Table& table, const Reader& reader, const Bags& bags, bool mean)
      : table_(table), reader_(reader), bags_(bags), mean_(mean), width_(table.width) {}

  // If `direct` has rows, the sink gets only the sums of long bags.
  bool run(const Destination& direct, SumSink sink) {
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
    } else if (count > block.ones) {
      std::fill(block.weights + block.ones, block.weights + count, Value{1});
      block.ones = count;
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
    int64_t kept = 0;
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

  template <int N = kLanes<Value>>
  void sum(const Block<Value>& block, int64_t first, int64_t bags, const Destination& to) const {
    if constexpr (N > 1) {
      if (!fills(N)) return sum<N / 2>(block, first, bags, to);
    }
    const ResolvedEntries<Value> entries{block.starts, block.offsets, block.weights, block.counts};
    // The gradient of a plain sum() arrives with all columns the same.
    const bool repeats = table_.column_stride == 0 && width_ > 1 && !to.is_rounded;
    sum_bags<N>(reader_, entries, first, first + bags, repeats ? 1 : width_, to);
    Value* const sums = static_cast<Value*>(to.rows);
    while (repeats && bags-- > 0) std::fill_n(sums + bags * width_, width_, Value{sums[bags]});
  }

  bool fills(int64_t lanes) const { return width_ >= lanes && reader_.is_contiguous(); }

  // While ids are resolved, no row is on its way from memory. Common calls can do without that.
  bool has_plain_entries() const {
    return !bags_.weights && bags_.ids.are_plain() && bags_.ids.layout.is_contiguous() &&
           table_.rows.is_one_run() && fills(kLanes<Value>);
  }

  template <class Index>
  bool sum_plain(int64_t first, int64_t bags, const Destination& to) const {
    const uint64_t rows = bags_.ids.rule.size, stride = table_.rows.inner_stride();
    const PlainEntries<Index> entries{bags_.segments, static_cast<const Index*>(bags_.ids.data),
                                      rows, stride};
    return sum_bags<kLanes<Value>>(reader_, entries, first, first + bags, width_, to);
  }

  int64_t sum_entries(int64_t begin, int64_t count, Value* total) {
    Block<Value> block;
    block.starts[0] = 0, block.starts[1] = count;
    fill(block, begin, 1);
    sum(block, 0, 1, {total});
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
    const Value divisor = std::max<int64_t>(count, 1);
    for (int64_t column = 0; mean_ && column < width_; ++column) total[column] /= divisor;
  }

  // How many of `most` bags from `first` on fit in a block.
  int64_t bags_in_block(int64_t first, int64_t most) const {
    const Segments& segments = bags_.segments;
    const int64_t full = segments.start(first) + kPiece;
    int64_t bags = 0;
    while (bags + 16 <= most && segments.start(first + bags + 16) < full) bags += 16;
    while (bags < most && segments.start(first + bags + 1) < full) ++bags;
    return bags;
  }

  void sum_range(int64_t bag, int64_t end, const Destination& direct, SumSink sink) {
    const Segments segments = bags_.segments;
    const int64_t batch = std::clamp<int64_t>(kSumsBytes / sizeof(Value) / width_, 1, kBlock);
    const Buffer<Value> scratch(batch * width_);
    const auto direct_from = [&](int64_t at) {
      const int64_t bytes = direct.is_rounded ? sizeof(Stored) : sizeof(Value);
      return Destination{static_cast<char*>(direct.rows) + at * width_ * bytes, direct.is_rounded,
                         mean_};
    };
    const bool sink_sums = std::is_same_v<Reader, RowReader<Value>> && reader_.is_contiguous() &&
                           !mean_ && segments.entries() < 4 * segments.count;
    bool is_plain = direct.rows && has_plain_entries();
    Block<Value> block;
    for (int64_t bags; bag < end; bag += std::max<int64_t>(bags, 1)) {
      bags = bags_in_block(bag, std::min(kBlock, end - bag));
      if (bags == 0) {
        sum_long_bag(bag, scratch.get());
        sink({bag, 1, width_, scratch.get()});
        continue;
      }
      const Destination to = direct.rows ? direct_from(bag) : direct;
      if (is_plain && segments.start(bag + bags) + reader_.ahead <= segments.entries()) {
        is_plain = bags_.ids.type == IndexType::kInt64 ? sum_plain<int64_t>(bag, bags, to)
                                                       : sum_plain<int32_t>(bag, bags, to);
        if (is_plain) continue;
      }
      const int64_t begin = segments.start(bag);
      for (int64_t at = 0; at <= bags; ++at) block.starts[at] = segments.start(bag + at) - begin;
      fill(block, begin, bags);
      if (direct.rows) {
        sum(block, 0, bags, to);
      } else if (sink_sums) {
        sink({bag, bags, width_, table_.data, block.offsets, block.starts, block.weights,
              scratch.get()});
      } else {
        for (int64_t first = 0; first < bags; first += batch) {
          const int64_t count = std::min(batch, bags - first);
          sum(block, first, count, {scratch.get(), false, mean_});
          sink({bag + first, count, width_, scratch.get()});
        }
      }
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

bool run(const Table& table, const Bags& bags, bool mean, const Destination& direct, SumSink sink) {
  if (table.width == 0) return bags.ids.all_accepted();
  return with_reader(table, [&]<class Reader>(const Reader& reader) {
    return Pooling(table, reader, bags, mean).run(direct, sink);
  });
}

}  // namespace

bool pool(const Table& table, const Bags& bags, SumSink sink) {
  return run(table, bags, false, {nullptr}, sink);
}

bool pool_into(const Table& table, const Bags& bags, bool mean, const int64_t* targets,
               FloatType result_type, void* result) {
  const int64_t width = table.width;
  const bool is_rounded = result_type != accumulator_of(result_type);
  const bool direct =
      !targets && (!is_rounded || (result_type == table.type && !table.coding.bits));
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
    return run(table, bags, mean, {direct ? result : nullptr, is_rounded}, store_rows);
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
