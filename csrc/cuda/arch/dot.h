// dp4a.
#pragma once

#include <cstdint>

#include "tile/config.h"

namespace tilegemm::arch {

// The sum of `c` and the four products of unsigned bytes.
TILEGEMM_DEVICE uint32_t dot_bytes(uint32_t a, uint32_t b, uint32_t c) {
  asm("dp4a.u32.u32 %0, %1, %2, %3;" : "=r"(c) : "r"(a), "r"(b), "r"(c));
  return c;
}

}  // namespace tilegemm::arch
