// Rounds to bfloat16, to nearest even: one instruction on gfx950, and otherwise four for each
// value.
#pragma once

#include <cstdint>

#include "tile/config.h"

namespace tilegemm::arch {

TILEGEMM_DEVICE uint32_t floats_to_bfloat16_pair(float low, float high) {
#if defined(__gfx950__)
  using Wide = float __attribute__((ext_vector_type(2)));
  using Narrow = __bf16 __attribute__((ext_vector_type(2)));
  return __builtin_bit_cast(uint32_t, __builtin_convertvector(Wide{low, high}, Narrow));
#else
  const auto in_high_half = [](float value) TILEGEMM_INLINE_LAMBDA {
    const auto bits = __builtin_bit_cast(uint32_t, value);
    return value != value ? 0x7fff0000 : bits + 0x7fff + __builtin_amdgcn_ubfe(bits, 16, 1);
  };
  return __builtin_amdgcn_perm(in_high_half(high), in_high_half(low), 0x07060302);
#endif
}

}  // namespace tilegemm::arch
