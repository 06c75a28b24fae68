// v_mfma: a wave of 64 lanes adds a 16 x K by K x 16 product to `d`. gfx90a, gfx942 and gfx950.
#pragma once

#include <type_traits>

#include "hip/arch/vector.h"

namespace tilegemm::arch {

// gfx90a flushes subnormal inputs and results of these two to zero.
template <class T>
TILEGEMM_DEVICE void mfma_16x16x16(Array<float, 4>& d, const Array<T, 4>& a, const Array<T, 4>& b) {
  using detail::assign, detail::native;
  if constexpr (std::is_same_v<T, Half>) {
    assign(d, __builtin_amdgcn_mfma_f32_16x16x16f16(native<_Float16>(a), native<_Float16>(b),
                                                    native<float>(d), 0, 0, 0));
  } else {
    assign(d, __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(native<short>(a), native<short>(b),
                                                        native<float>(d), 0, 0, 0));
  }
}

// gfx950 only. Compilers that predate it still parse this, as the arguments depend on T.
template <class T>
TILEGEMM_DEVICE void mfma_16x16x32(Array<float, 4>& d, const Array<T, 8>& a, const Array<T, 8>& b) {
  using detail::assign, detail::native;
  if constexpr (std::is_same_v<T, Half>) {
    assign(d, __builtin_amdgcn_mfma_f32_16x16x32_f16(native<_Float16>(a), native<_Float16>(b),
                                                     native<float>(d), 0, 0, 0));
  } else {
    assign(d, __builtin_amdgcn_mfma_f32_16x16x32_bf16(native<__bf16>(a), native<__bf16>(b),
                                                      native<float>(d), 0, 0, 0));
  }
}

template <class T>
TILEGEMM_DEVICE void mfma_16x16x4(Array<T, 4>& d, const Array<T, 1>& a, const Array<T, 1>& b) {
  using detail::assign, detail::native;
  if constexpr (std::is_same_v<T, float>) {
    assign(d, __builtin_amdgcn_mfma_f32_16x16x4f32(a[0], b[0], native<T>(d), 0, 0, 0));
  } else {
    assign(d, __builtin_amdgcn_mfma_f64_16x16x4f64(a[0], b[0], native<T>(d), 0, 0, 0));
  }
}

}  // namespace tilegemm::arch
