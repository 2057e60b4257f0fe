#include "kernels/dequantize.h"

namespace tlo {
namespace {

template <class Reader, class T>
TLO_INLINE void write_row(const Reader& reader, int64_t offset, int64_t width, T* __restrict row) {
  if (offset < 0) return static_cast<void>(std::memset(row, 0, width * sizeof(T)));
  const auto write = [&]<int N>(int64_t at) TLO_INLINE_LAMBDA {
    store<N>(row + at, reader.template read<N>(offset, at));
  };
  constexpr int kWide = kLanes<float>;
  if (width < kWide) return for_each_vector<kWide / 2>(width, write);
  int64_t at = 0;
  for (; at + 4 * kWide <= width; at += 4 * kWide) {
    Vec<float> values[4];  // All are read before any is stored, so the scale is read once.
    for (int k = 0; k < 4; ++k) values[k] = reader.template read<kWide>(offset, at, k * kWide);
    for (int k = 0; k < 4; ++k) store<kWide>(row + at + k * kWide, values[k]);
  }
  if (at == width) return;
  for (; at < width - kWide; at += kWide) write.template operator()<kWide>(at);
  write.template operator()<kWide>(width - kWide);  // It may overlap the vector before it.
}

template <class Reader, class T>
__attribute__((noinline)) bool write_rows(const Table& table, const Reader reader, const Bags& all,
                                          int64_t begin, int64_t end, T* __restrict result) {
  const int64_t width = table.width;
  return for_each_entry(table, reader, all, begin, end,
                        [&](int64_t, int64_t entry, int64_t offset) TLO_INLINE_LAMBDA {
                          write_row(reader, offset, width, result + entry * width);
                        });
}

}  // namespace

bool dequantize_rows(const Table& table, const Indices& ids, void* result) {
  if (table.width == 0) return ids.all_accepted();
  const int64_t count = ids.layout.count();
  const Bags all{ids, {1, nullptr, count}};
  std::atomic<bool> accepted = true;
  with_code_reader(table, [&](const auto& reader) {
    dispatch(table.type, [&]<class T> {
      if constexpr (!std::is_same_v<T, double>) {
        const int64_t grain = grain_for(table.width * sizeof(T) / 2 + 16);
        parallel_for(count, grain, [&](int64_t begin, int64_t end) {
          if (!write_rows(table, reader, all, begin, end, static_cast<T*>(result)))
            accepted = false;
        });
      }
    });
  });
  return accepted;
}

}  // namespace tlo
