// Where the vendor's library is weak, which is what `enable()` routes by.
#pragma once

#include "plan/plan.h"

namespace tilegemm::detail {

// Whether the vendor's library is expected to be slower than this plan.
bool predicts_win(const Plan&, const Device&);

}  // namespace tilegemm::detail
