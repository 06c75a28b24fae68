#include "plan/cost_model.h"

#include <algorithm>
#include <cmath>

namespace tilegemm::detail {
namespace {

double rate(const Tile& tile, DType type) {
  const int size = size_of(type);
  double native = 0;
  switch (tile.family) {
    case Family::kFma:
    case Family::kSmall: return 90.0 / (is_complex(type) ? size / 2 : size == 8 ? 2 : 1);
    case Family::kWgmma: native = 2048; break;
    default: native = 1000; break;
  }
  if (tile.math == Math::kSplit) return native / 6;
  return size == 8 ? 100 : native * 2 / size;
}

}  // namespace

double predict_microseconds(const Plan& plan, const Device& device) {
  const Signature& s = plan.signature;
  const Tile& tile = *plan.choice.tile;
  const Choice& c = plan.choice;
  const double cluster = c.cluster_m * c.cluster_n;
  const double tiles = double(s.outer) * s.inner * c.splits * cluster *
                       ceil_div(s.m, tile.block_m * c.cluster_m) *
                       ceil_div(s.n, tile.block_n * c.cluster_n);
  const double depth = round_up(std::min(s.k, plan.split_depth), tile.block_k);
  const double size = size_of(plan.a.type) * plan.a.planes;
  const double math = depth * tile.block_m * tile.block_n / rate(tile, plan.a.type);
  const double load = depth * size * (tile.block_m / c.cluster_n + tile.block_n / c.cluster_m) / 40;
  const double finish = 300 + tile.block_m * tile.block_n / (c.swap ? 8.0 : 32.0);
  const double waves = std::ceil(tiles / device.multiprocessors);
  double time = 2 + waves * (std::max(math, load) + finish) / (device.gigahertz * 850);
  const double bytes_per_microsecond = device.gigabytes_per_second * 850;
  time +=
      plan.slices * (plan.scratch.bytes ? 2 + 2 * plan.scratch.bytes / bytes_per_microsecond : 0);
  return time;
}

bool predicts_win(const Plan& plan, const Device& device) {
  return device.architecture == "sm_90" && !(plan.signature.a.regular && plan.signature.b.regular);
}

}  // namespace tilegemm::detail
