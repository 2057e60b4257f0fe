// The one rule for indices: offset, counting from the end, padding and the out-of-range policy.
#pragma once

#include <optional>

#include "kernels/dtype.h"
#include "kernels/layout.h"

namespace tlo {

// In the order of POLICIES in torch_lookup_ops/indexing.py.
enum class Policy { kError, kZero, kClamp, kWrap };

// What an index resolves to when it names no row.
inline constexpr int64_t kMissing = -1;
inline constexpr int64_t kPadding = -2;

// Kernels resolve this many indices at a time, into a buffer that stays in the first-level cache.
// Their loops therefore see only int64 rows, whatever the indices' type and strides.
inline constexpr int64_t kBlock = 512;

struct IndexRule {
  int64_t size;
  Policy policy = Policy::kError;
  int64_t offset = 0;
  bool counts_from_end = false;
  std::optional<int64_t> padding = std::nullopt;

  bool can_refuse() const {
    return policy == Policy::kError || (size == 0 && policy != Policy::kZero);
  }
};

// Ordered from best to worst.
enum class Found { kAll, kSome, kRefused };

struct Indices {
  const void* data;
  IndexType type;
  Layout layout;
  IndexRule rule;

  // Writes the rows that `count` indices from position `begin` on name. A refused index gives
  // kMissing, so that a kernel may run to its end before the caller raises.
  Found resolve(int64_t begin, int64_t count, int64_t* rows) const;

  bool all_accepted() const;

  // Whether they are int32 or int64, and one from 0 to the size names just that row.
  bool are_plain() const {
    const bool is_common = type == IndexType::kInt64 || type == IndexType::kInt32;
    return is_common && rule.offset == 0 && !rule.padding;
  }
};

}  // namespace tlo
