// cvt: float32 to e4m3, from sm_89 on.
#pragma once

#include <cstdint>

#include "tile/config.h"

namespace tilegemm::arch {

// Saturates, infinities too.
TILEGEMM_DEVICE uint16_t floats_to_e4m3_pair(float low, float high) {
  uint16_t bits;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(high), "f"(low));
  return bits;
}

}  // namespace tilegemm::arch
