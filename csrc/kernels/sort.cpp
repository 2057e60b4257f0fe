// Threads split their own keys into buckets by the top bits, then sort whole buckets in the cache.
// Keys pass between cores only once, and are read there in order.
#include "kernels/sort.h"

#include <bit>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "runtime/memory.h"

namespace tlo {
namespace {

using Piece = std::span<const Key>;

constexpr int kMaxDigitBits = 10;
constexpr int64_t kFewKeys = 48;
constexpr int64_t kKeysPerBucket = 2048;

// Writes the pieces' keys to `to`, ordered by bits [low, high). Leaves each digit's end in `ends`.
void distribute(std::span<const Piece> pieces, int low, int high, Key* __restrict to,
                int64_t* __restrict ends) {
  const Key mask = (Key{1} << (high - low)) - 1;
  std::fill_n(ends, mask + 1, 0);
  for (const Piece piece : pieces) {
#pragma GCC unroll 4
    for (const Key key : piece) ++ends[key >> low & mask];
  }
  std::exclusive_scan(ends, ends + mask + 1, ends, int64_t{0});
  for (const Piece piece : pieces) {
#pragma GCC unroll 4
    for (const Key key : piece) to[ends[key >> low & mask]++] = key;
  }
}

void concatenate(std::span<const Piece> pieces, Key* to) {
  for (const Piece piece : pieces) to = std::copy(piece.begin(), piece.end(), to);
}

// `to` and `spare` each have room for the pieces' `count` keys.
void sort_serially(std::span<const Piece> pieces, int64_t count, int low, int high, Key* to,
                   Key* spare) {
  if (count <= kFewKeys) {
    concatenate(pieces, to);
    return std::sort(to, to + count);
  }
  const int digit_bits = std::min<int>(std::bit_width<uint64_t>(count), kMaxDigitBits);
  const int passes = divide_up(high - low, digit_bits);
  int64_t ends[1 << kMaxDigitBits];
  if (passes % 2 == 0) std::swap(to, spare);
  Piece last;
  for (int pass = 0; pass < passes; ++pass, std::swap(to, spare)) {
    distribute(pass ? std::span(&last, 1) : pieces, low + part_start(high - low, passes, pass),
               low + part_start(high - low, passes, pass + 1), to, ends);
    last = Piece(to, count);
  }
}

}  // namespace

void sort_keys(Key* keys, Key* spare, int64_t count, int low, int high) {
  if (count <= kFewKeys) return std::sort(keys, keys + count);
  const Parts parts(count);
  const int64_t wanted = std::max(count / kKeysPerBucket, 8 * parts.count);
  const int bits =
      std::min({high - low, kMaxDigitBits, static_cast<int>(std::bit_width<uint64_t>(wanted))});
  const int middle = high - bits;
  const int64_t buckets = int64_t{1} << bits, stride = buckets + 8;  // Apart by a cache line.

  const Buffer<int64_t> ends(parts.count * stride);
  parts.run([&](int64_t part, int64_t begin, int64_t end) {
    const Piece own(keys + begin, keys + end);
    distribute({&own, 1}, middle, high, spare + begin, &ends[part * stride]);
  });
  std::vector<int64_t> starts(buckets + 1);
  for (int64_t part = 0; part < parts.count; ++part) {
    for (int64_t bucket = 0; bucket < buckets; ++bucket)
      starts[bucket + 1] += ends[part * stride + bucket];
  }

  // A bucket that would keep the other threads waiting is sorted by all of them afterwards.
  const auto is_crowded = [&](int64_t size) {
    return low < middle && size > std::max(2 * count / parts.count, 16 * kKeysPerBucket);
  };
  parts.run([&](int64_t, int64_t begin, int64_t end) {
    std::vector<Piece> pieces(parts.count);
    Buffer<Key> scratch;
    int64_t room = 0;
    for (int64_t bucket = 0; bucket < buckets; ++bucket) {
      const int64_t size = starts[bucket + 1] - starts[bucket], centre = starts[bucket] + size / 2;
      if (size == 0 || centre < begin || centre >= end) continue;
      for (int64_t part = 0; part < parts.count; ++part) {
        const int64_t* own = &ends[part * stride + bucket];
        const Key* base = spare + parts.start(part);
        pieces[part] = Piece(base + (bucket ? own[-1] : 0), base + *own);
      }
      if (is_crowded(size) || low == middle) {
        concatenate(pieces, keys + starts[bucket]);
        continue;
      }
      if (size > room) scratch = Buffer<Key>(room = std::min(2 * size, count));
      sort_serially(pieces, size, low, middle, keys + starts[bucket], scratch.get());
    }
  });
  for (int64_t bucket = 0; bucket < buckets; ++bucket) {
    const int64_t start = starts[bucket], size = starts[bucket + 1] - start;
    if (is_crowded(size)) sort_keys(keys + start, spare + start, size, low, middle);
  }
}

}  // namespace tlo
