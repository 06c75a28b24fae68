// Counts where each shape went while routing was on.
#pragma once

#include "plan/problem.h"

namespace tilegemm::detail {

enum class Route : uint8_t {
  // To our kernels.
  kPredictedWin,
  kForced,
  // To the vendor's.
  kNoWin,
  kNoTile,
  kOverlap,
};

constexpr bool is_ours(Route route) { return route <= Route::kForced; }

void log_route(const Problem& problem, Route route);

}  // namespace tilegemm::detail
