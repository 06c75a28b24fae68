// v_wmma: a wave of 32 lanes adds a 16 x 16 by 16 x 16 product to `d`. gfx11 and gfx12.
#pragma once

#include <type_traits>

#include "hip/arch/vector.h"

namespace tilegemm::arch {

// Lanes 16 to 31 must repeat the a and b of lanes 0 to 15.
template <class T>
TILEGEMM_DEVICE void wmma_gfx11(Array<float, 8>& d, const Array<T, 16>& a, const Array<T, 16>& b) {
  using detail::assign, detail::native;
  if constexpr (std::is_same_v<T, Half>) {
    assign(d, __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(native<_Float16>(a), native<_Float16>(b),
                                                         native<float>(d)));
  } else {
    assign(d, __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(native<short>(a), native<short>(b),
                                                          native<float>(d)));
  }
}

template <class T>
TILEGEMM_DEVICE void wmma_gfx12(Array<float, 8>& d, const Array<T, 8>& a, const Array<T, 8>& b) {
  using detail::assign, detail::native;
  if constexpr (std::is_same_v<T, Half>) {
    assign(d, __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(
                  native<_Float16>(a), native<_Float16>(b), native<float>(d)));
  } else {
    assign(d, __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(native<short>(a), native<short>(b),
                                                                native<float>(d)));
  }
}

}  // namespace tilegemm::arch
