#include "kernels/row_dots.h"

namespace tlo {

bool row_dots(const Table& table, const Bags& bags, const void* vectors, void* result) {
  const int64_t width = table.width;
  std::atomic<bool> accepted = true;
  with_reader(table, [&]<class Reader>(const Reader& reader) {
    using Value = typename Reader::Value;
    const auto visit = [=](int64_t bag, int64_t entry, int64_t offset) TLO_INLINE_LAMBDA {
      const Value* vector = static_cast<const Value*>(vectors) + bag * width;
      static_cast<Value*>(result)[entry] =
          offset < 0 ? 0 : dot_with_row(reader, offset, vector, width);
    };
    const int64_t grain = grain_for(width * sizeof(Value) + kCacheLine);
    parallel_for(bags.segments.entries(), grain, [&](int64_t begin, int64_t end) {
      if (!for_each_entry(table, reader, bags, begin, end, visit)) accepted = false;
    });
  });
  return accepted;
}

}  // namespace tlo
