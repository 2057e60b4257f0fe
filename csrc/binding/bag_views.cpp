#include "binding/bag_views.h"

namespace tlo {

Table table_of(const View& matrix, int64_t coding) {
  require(matrix.rank() == 2, "the table must be a matrix");
  const Layout rows(matrix.sizes[0], matrix.strides[0]);
  if (coding == 0)
    return {matrix.data, matrix.float_type(), rows, matrix.sizes[1], matrix.strides[1]};

  const auto field = [&](int first, int bits) { return coding >> first & ((1 << bits) - 1); };
  const int bits = field(0, 1) ? 8 : 4;
  const Coding codes{bits, field(1, 1) ? 1 << (bits - 1) : 0, field(4, 29)};
  const FloatType type = static_cast<FloatType>(field(2, 2));
  const int64_t width = field(33, 29);
  require(codes.group_size > 0 && type != FloatType::kFloat64 &&
              matrix.dtype == aoti_torch_dtype_uint8() &&
              matrix.sizes[1] == codes.row_bytes(width) &&
              (matrix.strides[1] == 1 || matrix.count == 0),
          "the packed rows do not fit their coding");
  return {matrix.data, type, rows, width, 1, codes};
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

Segments segments_at(const int64_t* starts, int64_t count, int64_t entries) {
  require(starts[0] == 0 && starts[count] == entries && rises(starts, count + 1, entries, false),
          "offsets must rise from 0 to the number of ids");
  return {count, starts};
}

Segments segments_of(const View& ids, const View& starts, int64_t count, int64_t length) {
  require(0 <= count && count < INT64_MAX / 4, "the number of bags is out of range");
  if (length >= 0) {
    require(__int128{count} * length == ids.count, "the bags do not cover the ids");
    return {count, nullptr, length};
  }
  return segments_at(starts.flat_int64(count + 1), count, ids.count);
}

Bags bags_of(const View& ids, const Segments& segments, const View& weights, FloatType table_type,
             const IndexRule& rule) {
  return {indices_of(ids, rule), segments,
          weights.count ? weights.flat(accumulator_of(table_type), ids.count) : nullptr};
}

}  // namespace tlo
