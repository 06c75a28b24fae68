// Hands a launch's work to its blocks, for every kernel family: dense, batched, split or grouped.
#pragma once

#include <cstdint>

#include "kernels/params.h"
#include "tile/config.h"

namespace tilegemm::detail {

// One tile of one matrix, over one range of K.
struct WorkItem {
  int64_t row;
  int64_t column;
  int64_t k_begin;
  int64_t k_end;
  int rows;  // How much of the tile lies inside the matrix, or inside its group.
  int columns;
  uint32_t outer;
  uint32_t inner;  // The group, in a grouped launch.
  uint32_t split;
  bool blank;  // Rows past the last group, which become zero whatever the epilogue.
};

// Element (0, 0) of the item's matrix of a batch.
template <class T, class Item>
TILEGEMM_HOST_DEVICE T* origin(const Matrix& matrix, const Item& item) {
  return static_cast<T*>(matrix.data) + item.outer * matrix.outer_stride +
         item.inner * matrix.inner_stride;
}

// Which row of a column reduction's partials belongs to the `height` rows from `row` on. A group
// starts anywhere, so each may need one more than its share.
template <class Item>
TILEGEMM_HOST_DEVICE int64_t piece_of_rows(const Launch& launch, const Item& item, uint32_t row,
                                           int height) {
  return row / height + (launch.groups.axis == Groups::Axis::kRows ? item.inner : 0);
}

// Yields items first, first + step, and so on. Everything is 32-bit, to be quick on a GPU: the
// planner slices a problem that has more than 2^30 of anything.
class WorkQueue {
 public:
  TILEGEMM_HOST_DEVICE WorkQueue(const Launch& launch, int tile_m, int tile_n, uint32_t first,
                                 uint32_t step)
      : launch_(launch), tile_m_(tile_m), tile_n_(tile_n), index_(first), step_(step) {}

  TILEGEMM_HOST_DEVICE bool next(WorkItem& item) {
    return launch_.groups.axis == Groups::Axis::kNone ? next_dense(item) : next_grouped(item);
  }

  // `rank_along_k` is the block's, in a cluster that shares out the splits.
  TILEGEMM_HOST_DEVICE bool next_dense(WorkItem& item, uint32_t rank_along_k = 0) {
    const ItemOrder& order = launch_.order;
    if (index_ >= order.items) return false;
    const uint32_t pass = index_ / order.tiles, matrix = pass / order.splits;
    item.split = pass - matrix * order.splits;
    item.outer = matrix / order.inner;
    item.inner = matrix - item.outer * order.inner;
    const uint32_t k = launch_.k, depth = launch_.split_depth;
    const uint32_t k_begin = (item.split + rank_along_k) * depth;
    item.k_begin = k_begin;
    item.k_end = launch_.splits == 1 ? k : smaller(k_begin + depth, k);
    item.blank = false;
    place(item, index_ - pass * order.tiles, launch_.tiles_m, 0, launch_.m,
          [&](uint32_t) { return order.last_band; });
    index_ += step_;
    return true;
  }

  // Indices only grow, so the walk over the groups resumes where it stopped.
  TILEGEMM_HOST_DEVICE bool next_grouped(WorkItem& item) {
    const Groups& groups = launch_.groups;
    const bool by_rows = groups.axis == Groups::Axis::kRows;
    const uint32_t total = by_rows ? launch_.m : launch_.k;
    while (index_ >= end_index_) {
      // One more group than the caller's holds the rows past the last end.
      if (next_group_ >= groups.count + (by_rows && groups.fills_rest)) return false;
      begin_ = end_;
      // Clamping keeps bad offsets from causing any access out of bounds.
      const int64_t end =
          next_group_ == groups.count ? groups.first_row + total : groups.end_of(next_group_);
      if (end > groups.first_row + begin_) end_ = smaller<int64_t>(end - groups.first_row, total);
      tiles_m_ = by_rows ? (end_ - begin_ + tile_m_ - 1) / tile_m_ : launch_.tiles_m;
      end_index_ += tiles_m_ * launch_.tiles_n;
      ++next_group_;
    }
    item.blank = next_group_ > groups.count;
    item.inner = item.blank ? 0 : next_group_ - 1;
    item.outer = item.split = 0;
    item.k_begin = by_rows ? 0 : begin_;
    item.k_end = item.blank ? 0 : by_rows ? launch_.k : end_;
    const uint32_t tile = index_ - (end_index_ - tiles_m_ * launch_.tiles_n);
    place(item, tile, tiles_m_, by_rows ? begin_ : 0, by_rows ? end_ : launch_.m,
          [](uint32_t lines_left) { return lines_left; });
    index_ += step_;
    return true;
  }

 private:
  // Odd bands run backwards, to start on the part of an operand that is still in the L2 cache.
  template <class LastWidth>
  TILEGEMM_HOST_DEVICE void place(WorkItem& item, uint32_t tile, uint32_t tiles_m,
                                  uint32_t row_begin, uint32_t row_end,
                                  LastWidth last_width) const {
    const ItemOrder& order = launch_.order;
    const uint32_t lines = order.bands_of_columns ? launch_.tiles_n : tiles_m;
    const uint32_t length = order.bands_of_columns ? tiles_m : launch_.tiles_n;
    const uint32_t band = tile / order.band_tiles, within = tile - band * order.band_tiles;
    const uint32_t first_line = band * order.band, lines_left = lines - first_line;
    using Width = decltype(last_width(0));
    const Width width = lines_left < order.band ? last_width(lines_left) : Width(order.band);
    const uint32_t steps = within / width, line = first_line + within - steps * width;
    const uint32_t along = band % 2 ? length - 1 - steps : steps;
    const uint32_t row = row_begin + (order.bands_of_columns ? along : line) * tile_m_;
    const uint32_t column = (order.bands_of_columns ? line : along) * tile_n_;
    item.row = row;
    item.column = column;
    item.rows = smaller(tile_m_, row_end - row);
    item.columns = smaller(tile_n_, uint32_t(launch_.n) - column);
  }

  const Launch& launch_;
  uint32_t tile_m_, tile_n_, index_, step_;
  // The group in hand: its range along the cut axis, its rows of tiles, and where its items end.
  uint32_t begin_ = 0, end_ = 0;
  uint32_t tiles_m_ = 0, end_index_ = 0, next_group_ = 0;
};

}  // namespace tilegemm::detail
