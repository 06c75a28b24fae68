// Gives a launch its grid, and the order in which its blocks take their tiles.
#include <algorithm>
#include <cmath>

#include "plan/plan.h"

namespace tilegemm::detail {
namespace {

// Each half of Hopper's L2 cache keeps its own copy, beside the other operand and the results.
constexpr double kBandShareOfCache = 0.15;

// For a placed launch. The tile group that loads most sets the pace, and the last band is thin.
ItemOrder order_in_tile_groups(const Launch& launch, const Tile& tile) {
  ItemOrder best;
  double least = HUGE_VAL;
  for (const bool by_columns : {false, true}) {
    const uint32_t lines = by_columns ? launch.tiles_n : launch.tiles_m;
    const uint32_t length = by_columns ? launch.tiles_m : launch.tiles_n;
    const auto loads = [&](uint32_t width) {
      const double along =
          std::min<double>(length, double(kTileGroupWidth * kTileGroupLength) / width);
      return (by_columns ? width * tile.block_n + along * tile.block_m
                         : width * tile.block_m + along * tile.block_n) /
             (width * along);
    };
    for (const uint32_t width : {kTileGroupWidth, kTileGroupLength}) {
      const uint32_t band = std::min(width, lines);
      const double most = std::max(loads(band), loads((lines - 1) % band + 1));
      if (most < least) least = most, best = order_items(launch, band, by_columns);
    }
  }
  return best;
}

// A smaller matrix may be of use to the next kernel, so it keeps its claim on the cache.
void mark_streams(Launch& launch, const Device& device) {
  const double results = double(launch.m) * launch.n * launch.batch.count();
  launch.streams_outputs = results * size_of(launch.epilogue.outputs[0].type) > 2 * device.l2_bytes;
  if (launch.groups.axis != Groups::Axis::kNone) return;
  const auto is_large = [&](const Matrix& matrix, double rows, double columns) {
    const bool repeats = (launch.batch.outer > 1 && matrix.outer_stride == 0) ||
                         (launch.batch.inner > 1 && matrix.inner_stride == 0);
    const double bytes = rows * columns * launch.batch.count() * size_of(matrix.type);
    return !repeats && bytes > 0.6 * device.l2_bytes;
  };
  launch.streams_a = launch.tiles_n == 1 && is_large(launch.a, launch.m, launch.k);
  launch.streams_b = launch.tiles_m == 1 && is_large(launch.b, launch.k, launch.n);
}

// Just too much for one more block than a multiprocessor's share.
int spreading_bytes(int64_t blocks, const Tile& tile, const Device& device) {
  constexpr int kGranule = 128;
  const int64_t share = ceil_div(blocks, device.multiprocessors);
  if (share > tile.blocks_per_sm) return 0;
  const int reserved = device.reserved_shared_bytes;
  return ((device.shared_bytes + reserved) / (share + 1) / kGranule + 1) * kGranule - reserved;
}

}  // namespace

// Neighbouring blocks' loads of the same lines are served as one. So they should have in common the
// operand of which each loads more, or else the one that their clusters don't share.
bool shares_a(const Tile& tile, int cluster_m, int cluster_n) {
  return tile.block_m * cluster_m * cluster_m > tile.block_n * cluster_n * cluster_n;
}

void arrange_tiles(Launch& launch, const Tile& tile, const Device& device) {
  const int tile_m = tile.block_m * launch.cluster_m;
  const int tile_n = tile.block_n / (launch.second_b ? 2 : 1) * launch.cluster_n;
  const int cluster = launch.cluster_m * launch.cluster_n * launch.cluster_k;
  launch.tiles_m = ceil_div(launch.m, tile_m);
  launch.tiles_n = ceil_div(launch.n, tile_n);

  mark_streams(launch, device);
  if (launch.triangle.squares) {
    launch.tiles_m = launch.triangle.tiles_m();
    launch.tiles_n = launch.triangle.tiles_n();
  }

  int64_t tile_rows = launch.tiles_m * launch.batch.count() * launch.splits / launch.cluster_k;
  if (launch.groups.axis == Groups::Axis::kRows)
    tile_rows = most_tile_rows(launch.m, launch.groups.count, tile_m);
  if (launch.groups.axis == Groups::Axis::kDepth) tile_rows *= launch.groups.count;
  const int64_t items = tile_rows * launch.tiles_n;
  int64_t clusters = items;
  // A cluster that adds up splits overwrites its stages, so it takes only one tile.
  const bool persistent = tile.persistent && launch.cluster_k == 1;
  if (persistent) clusters = std::min(clusters, resident_clusters(tile, cluster, device));
  launch.blocks = clusters * cluster;
  if (!tile.persistent) launch.spreading_bytes = spreading_bytes(launch.blocks, tile, device);

  if (launch.placed) {
    launch.order = order_in_tile_groups(launch, tile);
    return;
  }
  const bool by_columns = tile.persistent && launch.groups.axis != Groups::Axis::kRows &&
                          shares_a(tile, launch.cluster_m, launch.cluster_n);

  // The tiles that share a cache read least when they form a square, unless K is so short that a
  // wider band's lines stay in the cache. Equal bands leave no thin one.
  const int across = by_columns ? tile_n : tile_m, along = by_columns ? tile_m : tile_n;
  const double square =
      std::sqrt(double(along) / across * device.multiprocessors_per_cache() / cluster);
  const double line_bytes =
      std::max<int64_t>(1, std::min(launch.k, launch.split_depth)) * size_of(launch.a.type);
  const double cached =
      tile.persistent ? kBandShareOfCache * device.l2_bytes / (across * line_bytes) : 0;
  const uint32_t lines = by_columns ? launch.tiles_n : launch.tiles_m;
  const int64_t bands = std::max<int64_t>(1, std::llround(lines / std::max(square, cached)));
  launch.order = order_items(launch, ceil_div(lines, bands), by_columns);
  launch.order.items = items;

  // A round that ends inside a line of its band leaves an operand's tile to be read from memory
  // twice. So a few blocks stay out, unless that would take one more round.
  const int64_t even = clusters - clusters % launch.order.band;
  if (launch.groups.axis == Groups::Axis::kNone && cached < square && 16 * even >= 15 * clusters &&
      ceil_div(items, even) == ceil_div(items, clusters))
    launch.blocks = even * cluster;
}

}  // namespace tilegemm::detail
