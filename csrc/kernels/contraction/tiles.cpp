#include <tuple>

#include "kernels/contraction/matrices.h"
#include "kernels/contraction/methods.h"
#include "kernels/contraction/pack.h"
#include "kernels/contraction/parts.h"
#include "kernels/contraction/tile.h"
#include "runtime/memory.h"

namespace tlo {
namespace {

constexpr int64_t kDeepestBlock = 256, kTallestBlock = 512, kWidestBlock = 1024;
constexpr int64_t kRightBlockBytes = 256 << 10;  // Stays in the second-level cache.
constexpr int64_t kGroupBytes = 8 << 10;         // Small products that are packed together.
constexpr int64_t kShortestPart = 512, kLongestPart = 16384;

int64_t round_up(int64_t count, int64_t unit) { return divide_up(count, unit) * unit; }

// How the matrices are cut into blocks, and which are copied on their way to the registers.
struct Blocking {
  Blocking(const Contraction& problem, const Matrices& matrices, int64_t parts) {
    // Not a structured binding, which clang before 16 cannot capture.
    const Nest &batch = matrices.batch, &rows = matrices.rows, &columns = matrices.columns,
               &depths = matrices.depth;
    const int64_t lanes = problem.lanes(), bytes = kVectorBytes / lanes,
                  panel = kTileVectors * lanes;
    const auto evenly = [](int64_t count, int64_t most) {
      return divide_up(count, divide_up(count, most));
    };
    depth = evenly(divide_up(depths.count(), parts), kDeepestBlock);
    width = evenly(columns.count(), std::min(kRightBlockBytes / bytes / depth, kWidestBlock));
    width = round_up(width, width > panel ? panel : lanes);
    height = evenly(rows.count(), kTallestBlock);
    // Unlike `depth`, these two do not change the rounding, so they may follow the thread count.
    const int64_t threads = rows.count() * columns.count() > 1024 ? thread_count() : 1;
    const auto tasks = [&] {
      return parts * batch.count() * divide_up(rows.count(), height) *
             divide_up(columns.count(), width);
    };
    while (tasks() % threads != 0 && tasks() < 8 * threads) {
      if (width > panel && (2 * width >= height || height <= 48)) {
        width =
            round_up(divide_up(columns.count(), divide_up(columns.count(), width - panel)), panel);
      } else if (height > 24) {
        height = evenly(rows.count(), height - 1);
      } else {
        break;
      }
    }
    row_blocks = divide_up(rows.count(), height), column_blocks = divide_up(columns.count(), width);

    const bool converts = problem.type != accumulator_of(problem.type);
    const bool is_far = depths.inner().strides[kRight] * depth * bytes > (32 << 10);
    packs_right = converts || !columns.is_contiguous(kRight) || !depths.is_one_run(kRight) ||
                  (is_far && height > kTileRows) || (!kHasMasks && columns.count() % lanes != 0);
    packs_left = converts || !depths.is_one_run(kLeft) ||
                 (depths.inner().strides[kLeft] >= 4 * lanes && width > 2 * panel);
    buffers_result = converts || !columns.is_contiguous(kResult);

    const bool is_one_block = row_blocks * column_blocks == 1 && depth == depths.count();
    const int64_t block_bytes = (depth + height) * width * bytes;
    group = is_one_block ? std::clamp<int64_t>(kGroupBytes / block_bytes, 1, batch.count()) : 1;
  }

  int64_t height, width, depth, group, row_blocks, column_blocks;
  bool packs_left, packs_right, buffers_result;
};

// One thread's work on one part of the sums.
template <class T>
class Worker {
 public:
  Worker(const Contraction& problem, const Matrices& matrices, const Blocking& blocking,
         const Part& part)
      : matrices_(matrices),
        blocking_(blocking),
        part_(part),
        sink_(problem, part),
        left_(static_cast<const T*>(problem.operands[kLeft])),
        right_(static_cast<const T*>(problem.operands[kRight])),
        next_(matrices.batch.inner().strides),
        rows_(matrices.rows, kLeft, kResult, blocking.height),
        columns_(matrices.columns, kRight, kResult, blocking.width),
        depths_(matrices.depth, kLeft, kRight, blocking.depth) {
    if (blocking.packs_left) packed_left_ = Buffer<Sum>(blocking.group * left_size());
    if (blocking.packs_right) packed_right_ = Buffer<Sum>(blocking.group * right_size());
    if (blocking.buffers_result) sums_ = Buffer<Sum>(blocking.group * result_size());
  }

  void run(int64_t first_task, int64_t end_task) {
    const Blocking& b = blocking_;
    for (int64_t task = first_task; task < end_task; ++task) {
      const int64_t row = task % b.row_blocks * b.height, rest = task / b.row_blocks;
      const int64_t column = rest % b.column_blocks * b.width,
                    first = rest / b.column_blocks * b.group;
      rows_.move_to(row, std::min(b.height, matrices_.rows.count() - row));
      columns_.move_to(column, std::min(b.width, matrices_.columns.count() - column));
      matrices_.batch.for_each_run(first, std::min(first + b.group, matrices_.batch.count()),
                                   [&](const Offsets& at, int64_t repeats) {
                                     for (int64_t k = part_.begin; k < part_.end; k += b.depth) {
                                       depths_.move_to(k, std::min(b.depth, part_.end - k));
                                       multiply_block(at, repeats);
                                     }
                                     if (b.buffers_result) write_sums(at[kResult], repeats);
                                   });
    }
  }

 private:
  using Sum = Acc<T>;
  static constexpr int64_t kWide = kLanesFor<T>, kPanel = kTileVectors * kWide;
  static constexpr int64_t kPackedRows = (kTileRows + kWide - 1) / kWide * kWide;

  int64_t left_size() const { return kPackedRows * round_up(blocking_.depth, kWide); }
  int64_t right_size() const { return blocking_.depth * blocking_.width; }
  int64_t result_size() const { return blocking_.height * blocking_.width; }

  void multiply_block(const Offsets& at, int64_t repeats) {
    if (blocking_.packs_right) pack_right(right_ + at[kRight], repeats);
    Tile<Sum> tile;
    tile.depth = depths_.count(), tile.repeats = repeats, tile.adds = depths_.begin() > part_.begin;
    const int most = tile_rows_for(divide_up(columns_.count(), kWide));
    for (int64_t row = 0, rows; row < rows_.count(); row += rows) {
      const int64_t left = rows_.count() - row;
      rows = left >= 2 * most ? most : left > most ? (left + 1) / 2 : left;
      place_left(left_ + at[kLeft], row, rows, tile);
      Sum* const result = place_result(at[kResult], row, rows, tile);
      for (int64_t column = 0; column < columns_.count(); column += kPanel) {
        tile.width = std::min(kPanel, columns_.count() - column), tile.result = result + column;
        place_right(right_ + at[kRight], column, tile);
        multiply_tile(tile, rows);
      }
    }
  }

  void pack_right(const T* right, int64_t repeats) {
    const std::tuple wanted{right, columns_.begin(), depths_.begin(), repeats};
    if (std::exchange(packed_block_, wanted) == wanted) return;
    for (int64_t repeat = 0; repeat < repeats; ++repeat, right += next_[kRight]) {
      for (int64_t column = 0; column < columns_.count(); column += kPanel) {
        const int64_t width = std::min(kPanel, columns_.count() - column);
        pack(right, depths_.in(kRight), columns_.in(kRight).slice(column, width),
             &packed_right_[repeat * right_size() + column * depths_.count()],
             round_up(width, kWide));
      }
    }
  }

  void place_right(const T* right, int64_t column, Tile<Sum>& tile) const {
    if (blocking_.packs_right) {
      tile.right = &packed_right_[column * tile.depth];
      tile.right_step = round_up(tile.width, kWide), tile.right_next = right_size();
    } else if constexpr (std::is_same_v<T, Sum>) {
      tile.right = right + depths_.in(kRight).offsets[0] + columns_.begin() + column;
      tile.right_step = matrices_.depth.inner().strides[kRight], tile.right_next = next_[kRight];
    }
  }

  void place_left(const T* left, int64_t row, int64_t count, Tile<Sum>& tile) {
    const Places rows = rows_.in(kLeft).slice(row, count), &depths = depths_.in(kLeft);
    if (blocking_.packs_left) {
      const int64_t row_stride = rows.is_contiguous ? 1 : round_up(depths.count, kWide);
      for (int64_t repeat = 0; repeat < tile.repeats; ++repeat, left += next_[kLeft]) {
        Sum* const to = &packed_left_[repeat * left_size()];
        rows.is_contiguous ? pack(left, depths, rows, to, kPackedRows)
                           : pack(left, rows, depths, to, row_stride);
      }
      for (int at = 0; at < count; ++at) packed_rows_[at] = at * row_stride;
      tile.left = packed_left_.get(), tile.left_rows = packed_rows_;
      tile.left_step = rows.is_contiguous ? kPackedRows : 1, tile.left_next = left_size();
    } else if constexpr (std::is_same_v<T, Sum>) {
      tile.left = left + depths.offsets[0], tile.left_rows = rows.offsets;
      tile.left_step = matrices_.depth.inner().strides[kLeft], tile.left_next = next_[kLeft];
    }
  }

  Sum* place_result(int64_t offset, int64_t row, int64_t count, Tile<Sum>& tile) {
    if constexpr (std::is_same_v<T, Sum>) {
      if (!blocking_.buffers_result) {
        tile.result_rows = rows_.in(kResult).offsets + row, tile.result_next = next_[kResult];
        return sink_.result + offset + columns_.begin();
      }
    }
    for (int at = 0; at < count; ++at) buffered_rows_[at] = (row + at) * blocking_.width;
    tile.result_rows = buffered_rows_, tile.result_next = result_size();
    return sums_.get();
  }

  void write_sums(int64_t offset, int64_t repeats) const {
    const Places &rows = rows_.in(kResult), &columns = columns_.in(kResult);
    for (int64_t repeat = 0; repeat < repeats; ++repeat, offset += next_[kResult]) {
      for (int64_t i = 0; i < rows.count; ++i) {
        const Sum* const sums = &sums_[repeat * result_size() + i * blocking_.width];
        const int64_t row = offset + rows.offsets[i];
        if (columns.is_contiguous) {
          sink_.put_row(row + columns.offsets[0], 1, sums, columns.count);
        } else {
          for (int64_t j = 0; j < columns.count; ++j) sink_.put(row + columns.offsets[j], sums[j]);
        }
      }
    }
  }

  const Matrices& matrices_;
  const Blocking& blocking_;
  const Part& part_;
  const Sink<T> sink_;
  const T *const left_, *const right_;
  const Offsets next_;
  BlockAxis rows_, columns_, depths_;
  Buffer<Sum> packed_left_, packed_right_, sums_;
  std::tuple<const T*, int64_t, int64_t, int64_t> packed_block_{};
  int64_t packed_rows_[kTileRows], buffered_rows_[kTileRows];
};

double cost_of(const Contraction& problem, const Matrices& matrices, int right) {
  const auto& [batch, rows, columns, depths] = matrices;
  if (rows.count() == 1 && columns.count() == 1) return kUnfit;
  if (depths.count() == 1 && columns.count() > problem.lanes()) return kUnfit;  // Nothing to sum.
  const double height = rows.count(), width = columns.count(), depth = depths.count();
  const double vectors = divide_up(columns.count(), problem.lanes());
  const double packing =
      cost_of_pack({nullptr, depths.count(), depths.is_contiguous(right)},
                   {nullptr, columns.count(), columns.is_contiguous(right)}, problem.lanes());
  const double stores = columns.is_contiguous(kResult) ? 2 * vectors : 2 * width;
  return 1000 +
         batch.count() * (10 + packing + depth * (0.6 * height * vectors + 1) + height * stores);
}

}  // namespace

double cost_of_tiles(const Contraction& problem, int right) {
  return cost_of(problem, Matrices(problem, 1 - right, right), right);
}

void contract_by_tiles(Contraction& problem, int right) {
  if (right != kRight) problem.swap_operands(kLeft, kRight);
  const Matrices matrices(problem, kLeft, kRight);
  const int64_t independent = matrices.batch.count() * divide_up(matrices.rows.count(), 48) *
                              divide_up(matrices.columns.count(), 64);
  const Split split =
      split_sums(problem, matrices.depth.count(), independent, kShortestPart, kLongestPart);
  const Blocking blocking(problem, matrices, split.parts);
  const int64_t tasks = divide_up(matrices.batch.count(), blocking.group) * blocking.row_blocks *
                        blocking.column_blocks;
  run_in_parts(problem, split, tasks, cost_of(problem, matrices, kRight),
               [&](int64_t first, int64_t end, const Part& part) {
                 dispatch(problem.type, [&]<class T> {
                   Worker<T>(problem, matrices, blocking, part).run(first, end);
                 });
               });
}

}  // namespace tlo
