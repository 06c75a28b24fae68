#include "plan/vendor.h"

#include <algorithm>

namespace tilegemm::detail {

// Only where cuBLAS has a known weakness, and timings on an H100 show a clear margin. Elsewhere the
// two are too close for a model to tell, and `tune` can.
bool predicts_win(const Plan& plan, const Device& device) {
  if (device.architecture != "sm_90") return false;
  const Signature& s = plan.signature;
  const Tile& tile = *plan.choice.tile;
  const bool is_16_bit = size_of(s.type) == 2;
  const bool is_aligned = s.a.regular && s.b.regular && s.d_aligned;
  const bool is_long = plan.microseconds >= 25;
  const int64_t shorter_side = std::min(s.m, s.n), longer_side = std::max(s.m, s.n);

  // It gives each matrix of a batch a whole block.
  if (tile.family == Family::kSmall) {
    return s.outer * s.inner >= 256 && longer_side <= (is_16_bit && is_aligned ? 32 : 16) &&
           s.k <= 64 && size_of(s.type) <= 4;
  }
  // It multiplies accurate float32 on FMA units.
  if (tile.math == Math::kSplit) return is_long && shorter_side >= 64 && s.k >= 64;
  if (!is_16_bit || tile.family != Family::kWgmma || s.k < 256) return false;
  // It has no Hopper kernel for unaligned rows. On a narrow product its older ones come close, as
  // long as they can move pairs of elements.
  const int64_t a_line = s.a.major == Major::kK ? s.k : s.m,
                b_line = s.b.major == Major::kK ? s.k : s.n;
  const bool has_odd_lines = (a_line | b_line | (s.d_column_major ? s.m : s.n)) % 2;
  if (!is_aligned) return shorter_side >= 128 || (is_long && has_odd_lines);
  // PyTorch copies c to the result first.
  return s.c_bytes && !s.in_place && s.k <= 1024 && is_long;
}

}  // namespace tilegemm::detail
