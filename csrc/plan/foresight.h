// Each tile is one more kernel for a program to compile, in the middle of a run whose lengths vary.
// So once a call comes with a second number of rows, those that it may need next are compiled
// ahead, side by side. That changes no plan.
#pragma once

#include "plan/plan.h"

namespace tilegemm::detail {

// For a call whose plan is about to run for the first time. It may run Python.
void foresee_kernels(const Problem&, const Gpu&, int device);

}  // namespace tilegemm::detail
