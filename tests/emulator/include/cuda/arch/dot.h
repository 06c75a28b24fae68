#pragma once

#include <cstdint>

namespace tilegemm::arch {

inline uint32_t dot_bytes(uint32_t a, uint32_t b, uint32_t c) {
  for (int shift = 0; shift < 32; shift += 8) c += (a >> shift & 255) * (b >> shift & 255);
  return c;
}

}  // namespace tilegemm::arch
