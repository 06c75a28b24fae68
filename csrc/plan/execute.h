// Runs a plan.
#pragma once

#include "plan/backend.h"
#include "plan/plan.h"

namespace tilegemm::detail {

void execute(const Problem&, const Plan&, const Device&, const Stream&, ScratchSource&);

}  // namespace tilegemm::detail
