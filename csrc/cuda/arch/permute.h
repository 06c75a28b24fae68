// prmt: any four of eight bytes.
#pragma once

#include <cstdint>

#include "tile/config.h"

namespace tilegemm::detail::sm90 {

// Each of the low four nibbles of `places` is below 8, and numbers a byte of `first` and `second`.
TILEGEMM_DEVICE uint32_t pick_bytes(uint32_t first, uint32_t second, uint32_t places) {
  uint32_t bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(first), "r"(second), "r"(places));
  return bytes;
}

}  // namespace tilegemm::detail::sm90
