// The formula in plain ATen, for CPU tensors.
#pragma once

#include "torch/checks.h"

namespace tilegemm::detail {

void run_with_aten(const Call& call, const Outline& outline, const Outputs& outputs);

}  // namespace tilegemm::detail
