// Every figure is from an H100 with cuBLAS 13, and errs on the vendor's side.
#include "plan/cost/vendor.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>

namespace tilegemm::detail {
namespace {

constexpr double kTie = 0.96;
constexpr double kKeepingUp = 0.95;
constexpr double kLoss = 0.6;
constexpr double kHostLoss = 3;

// The vendor's time on the GPU, over this plan's.
double speed_over_vendor(const Plan& plan) {
  const PlanKey& s = plan.key;
  const Tile& tile = *plan.choice.tile;
  const bool is_16_bit = size_of(s.type) == 2;
  const bool is_aligned = s.a.regular && s.b.regular && s.d_aligned;
  const int64_t shorter_side = std::min(s.m, s.n), longer_side = std::max(s.m, s.n);

  // bitsandbytes decodes the weight in a pass, unless the rows are few.
  if (s.has_codes()) return is_16_bit ? 1.03 : kLoss;
  // It gives each matrix of a batch a whole block.
  if (tile.family == Family::kSmall) {
    const bool is_tiny = longer_side <= (is_16_bit && is_aligned ? 32 : 16) && s.k <= 64;
    return s.outer * s.inner >= 256 && is_tiny && size_of(s.type) <= 4 ? 1.5 : kLoss;
  }
  // It multiplies accurate float32 on FMA units.
  if (tile.math == Math::kSplit) return shorter_side >= 64 && s.k >= 64 ? 1.4 : kLoss;
  if (tile.family == Family::kFma) return kLoss;
  // It computes both triangles.
  if (plan.triangle(s.m).squares >= 8) return 1.2;
  if (s.type == DType::kInt8 || s.grouped()) return 1;
  if (!is_16_bit) return tile.family == Family::kWgmma && is_aligned ? 0.9 : kLoss;
  if (is_aligned) {
    // PyTorch copies c to the result first.
    if (s.c_bytes && !s.in_place && s.k <= 1024) return 1.1;
    return s.activation == Transform::kNone ? kTie : 0.8;
  }
  // It has no Hopper kernel for unaligned rows. On a narrow product its older ones come close, as
  // long as they can move pairs of elements.
  const int64_t a_line = s.a.major == Major::kK ? s.k : s.m,
                b_line = s.b.major == Major::kK ? s.k : s.n;
  const bool has_odd_lines = (a_line | b_line | (s.d_column_major ? s.m : s.n)) % 2;
  return tile.family == Family::kWgmma && s.k >= 256 && (shorter_side >= 128 || has_odd_lines)
             ? 1.5
             : 0.8;
}

// In microseconds. Our first launch is cheaper than a call of cuBLAS, and each further one costs.
double host_time_saved(const Plan& plan) {
  const PlanKey& s = plan.key;
  // Except in bfloat16, PyTorch waits for the groups' ends, and then makes a call for each.
  if (s.grouped() && s.type != DType::kBFloat16) return 20.0 * (1 + s.groups);
  if (s.has_codes()) return 15;  // Its kernels are launched from Python.
  const bool splits = plan.choice.tile->math == Math::kSplit;
  const int passes = (plan.a.packed || plan.b.packed) + plan.has_mirror_pass() + s.grouped() +
                     plan.reduces + splits;
  const double first = splits ? 2 : 6;  // cuBLAS starts a float32 product sooner.
  return first - 4.0 * (plan.slices * (1 + passes) - 1);
}

}  // namespace

DeviceSummary summary_of(const Gpu& gpu) {
  const Device& device = gpu.device;
  const std::string& name = device.architecture;
  // An H20, an H100 PCIe and an H200 are sm_90 too, with other rates.
  return {.is_fitted = name == "sm_90" && device.multiprocessors == 132 &&
                       std::abs(device.gigabytes_per_second - 3352) < 100 &&
                       std::ranges::count(gpu.tiles, Family::kWgmma, &Tile::family) > 0,
          .has_float8 = name.starts_with("sm_") && std::atoi(name.c_str() + 3) >= 89,
          .flushes_subnormals = name == "gfx90a"};
}

// A program waits for the host or for the GPU, and a product can't tell which. So both count.
// Short products nearly always wait for the host, so time that is lost there counts most.
bool predicts_win(const Plan& plan) {
  const double host = host_time_saved(plan);
  return plan.microseconds * (speed_over_vendor(plan) - 1) + std::min(host, kHostLoss * host) >= 0;
}

bool predicts_keeping_up(const Plan& plan) { return speed_over_vendor(plan) >= kKeepingUp; }

}  // namespace tilegemm::detail
