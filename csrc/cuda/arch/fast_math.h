// ex2.approx and rcp.approx: within two units in the last place, with subnormals flushed to zero.
#pragma once

#include "tile/config.h"

namespace tilegemm::arch {

TILEGEMM_DEVICE float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

TILEGEMM_DEVICE float fast_reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

}  // namespace tilegemm::arch
