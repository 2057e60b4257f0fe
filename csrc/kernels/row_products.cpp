#include "kernels/row_products.h"

#include "kernels/row_dots.h"
#include "runtime/memory.h"

namespace tlo {
namespace {

// Factors take turns on a few positions at a time, whose products stay in the first-level cache.
// Any number of factors of any stored types thus need only one loop per type.
constexpr int64_t kChunkBytes = 4096;
constexpr int64_t kMaxChunk = RowReader<float>::kMaxAhead;

// The offsets of a factor's rows at one block of positions, and at a few more to prefetch.
struct Located {
  int64_t offsets[kBlock + 1 + kMaxChunk];

  bool fill(const Factor& factor, int64_t begin, int64_t count) {
    const int64_t known = std::min(count + kMaxChunk, factor.ids.layout.count() - begin);
    const Found found = locate_rows(factor.table, factor.ids, begin, known, offsets);
    std::fill(offsets + known, offsets + count + kMaxChunk, 0);
    return found != Found::kRefused;
  }
};

// Calls body(reader) for a table that is known to be computed as Value.
template <class Value, class Body>
TLO_INLINE void with_reader_of(const Table& table, Body&& body) {
  with_reader(table, [&]<class Reader>(const Reader& reader) {
    if constexpr (std::is_same_v<typename Reader::Value, Value>) body(reader);
  });
}

// Makes products[i] point to itself times row i, or to that row if it `is_first`. What has to be
// stored for this goes to row i of `scratch`.
template <class Reader, class Value>
void multiply(const Reader reader, const int64_t* offsets, int64_t count, int64_t width,
              bool is_first, bool must_store, const Value** products, Value* scratch,
              int64_t scratch_stride) {
  for (int64_t i = 0; i < count; ++i, scratch += scratch_stride) {
    const int64_t offset = offsets[i];
    const Value* before = products[i];
    reader.prefetch_row(std::max<int64_t>(offsets[i + reader.ahead], 0));
    products[i] = scratch;
    if (offset < 0) {
      std::fill_n(scratch, width, Value{0});
      continue;
    }
    if constexpr (std::is_same_v<Reader, RowReader<Value>>) {
      if (is_first && !must_store && reader.is_contiguous()) {
        products[i] = reader.data + offset;
        continue;
      }
    }
    reader.for_each_column(width, [=]<int N>(int64_t at) TLO_INLINE_LAMBDA {
      const auto row = reader.template read<N>(offset, at);
      store<N>(scratch + at, is_first ? row : row * load<N>(before + at));
    });
  }
}

// Entry i belongs to bag (skipped + i) / length.
template <class Reader, class Value>
void dots(const Reader reader, const int64_t* offsets, int64_t count, int64_t width,
          int64_t skipped, int64_t length, const Value* const* products, Value* result) {
  for (int64_t i = 0, bag_end = length - skipped; i < count; bag_end += length) {
    const Value* vector = *products++;
    for (const int64_t end = std::min(bag_end, count); i < end; ++i) {
      reader.prefetch_row(std::max<int64_t>(offsets[i + reader.ahead], 0));
      result[i] = offsets[i] < 0 ? 0 : dot_with_row(reader, offsets[i], vector, width);
    }
  }
}

// One thread's progress through the factors.
template <class Value>
class Products {
 public:
  explicit Products(std::span<const Factor> factors)
      : factors_(factors),
        width_(factors[0].table.width),
        chunk_(std::clamp<int64_t>(kChunkBytes / sizeof(Value) / (width_ + !width_), 2, kMaxChunk)),
        located_(factors.size()) {}

  int64_t chunk() const { return chunk_; }

  bool locate(int64_t begin, int64_t count) {
    bool accepted = true;
    for (size_t f = 0; f < factors_.size(); ++f) {
      accepted &= located_[f].fill(factors_[f], begin, count);
    }
    return accepted;
  }

  // The products at `count` positions, from the `first` that was located on.
  const Value* const* compute(int64_t first, int64_t count, bool must_store, Value* scratch,
                              int64_t scratch_stride) {
    for (size_t f = 0; f < factors_.size(); ++f) {
      with_reader_of<Value>(factors_[f].table, [&](const auto& reader) {
        multiply(reader, located_[f].offsets + first, count, width_, f == 0,
                 must_store && factors_.size() == 1, products_, scratch, scratch_stride);
      });
    }
    return products_;
  }

 private:
  const std::span<const Factor> factors_;
  const int64_t width_, chunk_;
  Buffer<Located> located_;
  const Value* products_[kMaxChunk] = {};
};

template <class Value>
bool store_products(std::span<const Factor> factors, Value* result) {
  const int64_t width = factors[0].table.width;
  const int64_t grain = grain_for(factors.size() * (width * sizeof(Value) + kCacheLine));
  std::atomic<bool> accepted = true;
  parallel_for(factors[0].ids.layout.count(), grain, [&](int64_t begin, int64_t end) {
    Products<Value> products(factors);
    for (; begin < end; begin += kBlock) {
      const int64_t count = std::min(kBlock, end - begin);
      if (!products.locate(begin, count)) accepted = false;
      for (int64_t at = 0; at < count; at += products.chunk()) {
        products.compute(at, std::min(products.chunk(), count - at), true,
                         result + (begin + at) * width, width);
      }
    }
  });
  return accepted;
}

template <class Value>
bool store_dots(std::span<const Factor> factors, const Factor& last, int64_t length,
                Value* result) {
  const int64_t width = last.table.width, rows_read = 1 + factors.size() / length;
  const int64_t grain = grain_for(rows_read * (width * sizeof(Value) + kCacheLine));
  std::atomic<bool> accepted = true;
  parallel_for(last.ids.layout.count(), grain, [&](int64_t begin, int64_t end) {
    Products<Value> products(factors);
    const int64_t stride = divide_up(width, kLanes<Value>) * kLanes<Value>;
    const Buffer<Value> scratch(products.chunk() * stride);
    Located located;
    for (; begin < end; begin += kBlock) {
      const int64_t stop = std::min(begin + kBlock, end);
      const int64_t first_bag = begin / length, end_bag = divide_up(stop, length);
      if (!products.locate(first_bag, end_bag - first_bag)) accepted = false;
      if (!located.fill(last, begin, stop - begin)) accepted = false;
      for (int64_t bag = first_bag; bag < end_bag; bag += products.chunk()) {
        const int64_t bags = std::min(products.chunk(), end_bag - bag);
        const auto* vectors = products.compute(bag - first_bag, bags, false, scratch.get(), stride);
        const int64_t from = std::max(begin, bag * length);
        const int64_t count = std::min(stop, (bag + bags) * length) - from;
        with_reader_of<Value>(last.table, [&](const auto& reader) {
          dots(reader, located.offsets + (from - begin), count, width, from - bag * length, length,
               vectors, result + from);
        });
      }
    }
  });
  return accepted;
}

}  // namespace

bool row_products(std::span<const Factor> factors, void* result) {
  return factors[0].table.type == FloatType::kFloat64
             ? store_products(factors, static_cast<double*>(result))
             : store_products(factors, static_cast<float*>(result));
}

bool product_dots(std::span<const Factor> factors, const Factor& last, int64_t length,
                  void* result) {
  if (length == 0) return true;
  return last.table.type == FloatType::kFloat64
             ? store_dots(factors, last, length, static_cast<double*>(result))
             : store_dots(factors, last, length, static_cast<float*>(result));
}

}  // namespace tlo
