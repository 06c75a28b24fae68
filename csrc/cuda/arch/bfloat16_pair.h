// Arithmetic on two bfloat16 values in one register.
#pragma once

#include <cstdint>

#include "tile/config.h"

namespace tilegemm::detail::sm90 {

TILEGEMM_DEVICE uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// The larger magnitudes, with any signs. A NaN loses.
TILEGEMM_DEVICE uint32_t larger_magnitudes(uint32_t a, uint32_t b) {
  uint32_t result;
  asm("max.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  return result;
}

}  // namespace tilegemm::detail::sm90
