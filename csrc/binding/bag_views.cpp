#include "binding/bag_views.h"

namespace tlo {

Table table_of(const View& matrix) {
  require(matrix.rank() == 2, "the table must be a matrix");
  return {matrix.data, matrix.float_type(), Layout(matrix.sizes[0], matrix.strides[0]),
          matrix.sizes[1], matrix.strides[1]};
}

Table table_of(const View& packed, int64_t width, int64_t bits, int64_t group_size, bool is_signed,
               ScalarType dtype) {
  require(0 <= width && width <= INT32_MAX && (bits == 8 || bits == 4) && group_size > 0,
          "unknown coding");
  const Coding coding{static_cast<int>(bits), is_signed << (bits - 1), group_size};
  require(packed.dtype == aoti_torch_dtype_uint8() && packed.rank() == 2 &&
              packed.sizes[1] == coding.row_bytes(width) &&
              (packed.strides[1] == 1 || !packed.count),
          "the packed rows do not fit their coding");
  const FloatType type = dtype == ScalarType::Half       ? FloatType::kHalf
                         : dtype == ScalarType::BFloat16 ? FloatType::kBFloat16
                                                         : FloatType::kFloat32;
  return {packed.data, type, Layout(packed.sizes[0], packed.strides[0]), width, 1, coding};
}

bool rises(const int64_t* values, int64_t count, int64_t last, bool strictly) {
  if (count == 0) return true;
  std::atomic<bool> rising = values[0] >= 0 && values[count - 1] <= last;
  parallel_for(count - 1, grain_for(2), [&](int64_t begin, int64_t end) {
    int64_t falls = 0;
    for (int64_t i = begin; i < end; ++i) {
      falls |= (values[i + 1] < values[i]) | (strictly & (values[i + 1] == values[i]));
    }
    if (falls) rising = false;
  });
  return rising;
}

Segments segments_of(const View& ids, const View& starts, int64_t count, int64_t length) {
  require(0 <= count && count < INT64_MAX / 4, "the number of bags is out of range");
  if (length >= 0) {
    require(__int128{count} * length == ids.count, "the bags do not cover the ids");
    return {count, nullptr, length};
  }
  const int64_t* data = starts.flat_int64(count + 1);
  require(data[0] == 0 && data[count] == ids.count && rises(data, count + 1, ids.count, false),
          "offsets must rise from 0 to the number of ids");
  return {count, data};
}

Bags bags_of(const View& ids, const Segments& segments, const View& weights, FloatType table_type,
             const IndexRule& rule) {
  return {indices_of(ids, rule), segments,
          weights.count ? weights.flat(accumulator_of(table_type), ids.count) : nullptr};
}

}  // namespace tlo
