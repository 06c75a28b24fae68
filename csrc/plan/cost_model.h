// Predicts how long a plan takes, so that shapes which nobody has timed still get a good one.
#pragma once

#include "plan/plan.h"

namespace tilegemm::detail {

double predict_microseconds(const Plan&, const Device&);

}  // namespace tilegemm::detail
