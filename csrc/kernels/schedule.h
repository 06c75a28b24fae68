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

  TILEGEMM_HOST_DEVICE bool next_grouped(WorkItem& item) {
    const Groups& groups = launch_.groups;
    if (index_ >= launch_.order.items) return false;
    GroupRows rows{0, uint32_t(launch_.m)};
    uint32_t tiles_m = launch_.tiles_m;
    item.k_begin = 0, item.k_end = launch_.k;
    if (groups.axis == Groups::Axis::kRows) {
      rows = groups.tile_rows[index_ / launch_.tiles_n];
      if (rows.begin == rows.end) return false;
      tiles_m = (rows.end - rows.begin + tile_m_ - 1) / tile_m_;
    } else {
      rows.group = index_ / launch_.order.tiles;
      rows.first_tile_row = rows.group * tiles_m;
      item.k_begin = groups.begin_of(rows.group), item.k_end = groups.safe_ends[rows.group];
    }
    item.blank = rows.group == groups.count;
    if (item.blank) item.k_end = 0;
    item.inner = item.blank ? 0 : rows.group;
    item.outer = item.split = 0;
    place(item, index_ - rows.first_tile_row * launch_.tiles_n, tiles_m, rows.begin, rows.end,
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
    uint32_t down = order.bands_of_columns ? along : line;
    uint32_t across = order.bands_of_columns ? line : along;
    if (launch_.triangle.squares) [[unlikely]]
      launch_.triangle.unfold(down, across);
    const uint32_t row = row_begin + down * tile_m_, column = across * tile_n_;
    item.row = row;
    item.column = column;
    item.rows = smaller(tile_m_, row_end - row);
    item.columns = smaller(tile_n_, uint32_t(launch_.n) - column);
  }

  const Launch& launch_;
  uint32_t tile_m_, tile_n_, index_, step_;
};

}  // namespace tilegemm::detail
