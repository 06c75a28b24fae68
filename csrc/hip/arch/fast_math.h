// v_exp_f32 and v_rcp_f32: within one unit in the last place, with subnormals flushed to zero.
#pragma once

#include "tile/config.h"

namespace tilegemm::arch {

TILEGEMM_DEVICE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
TILEGEMM_DEVICE float fast_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }

}  // namespace tilegemm::arch
