// v_wmma: a wave of 32 lanes adds a 16 x 16 by 16 x 16 product to `d`. gfx11 and gfx12.
#pragma once

#include <cstdint>
#include <type_traits>

#include "hip/arch/vector.h"

namespace tilegemm::arch {

#define TILEGEMM_WMMA(name, Part) \
  assign(d, __builtin_amdgcn_wmma_##name(native<Part>(a), native<Part>(b), native<Sum>(d)))

// Both operands are signed, and the sums wrap rather than saturate.
#define TILEGEMM_INTEGER_WMMA(name)                                                  \
  assign(d, __builtin_amdgcn_wmma_##name(true, native<int>(a), true, native<int>(b), \
                                         native<Sum>(d), false))

// gfx11. Lanes 16 to 31 must repeat the a and b of lanes 0 to 15.
template <class Sum, class T>
TILEGEMM_DEVICE void wmma(Array<Sum, 8>& d, const Array<T, 16>& a, const Array<T, 16>& b) {
  using detail::assign, detail::native;
  if constexpr (std::is_same_v<T, Half>) TILEGEMM_WMMA(f32_16x16x16_f16_w32, _Float16);
  if constexpr (std::is_same_v<T, BFloat16>) TILEGEMM_WMMA(f32_16x16x16_bf16_w32, short);
  if constexpr (std::is_same_v<T, int8_t>) TILEGEMM_INTEGER_WMMA(i32_16x16x16_iu8_w32);
}

// gfx12.
template <class Sum, class A, class B>
TILEGEMM_DEVICE void wmma(Array<Sum, 8>& d, const Array<A, 8>& a, const Array<B, 8>& b) {
  using detail::assign, detail::native, detail::kIsE5M2;
  if constexpr (std::is_same_v<A, Half>) {
    TILEGEMM_WMMA(f32_16x16x16_f16_w32_gfx12, _Float16);
  } else if constexpr (std::is_same_v<A, BFloat16>) {
    TILEGEMM_WMMA(f32_16x16x16_bf16_w32_gfx12, short);
  } else if constexpr (std::is_same_v<A, int8_t>) {
    TILEGEMM_INTEGER_WMMA(i32_16x16x16_iu8_w32_gfx12);
  } else {
    if constexpr (!kIsE5M2<A> && !kIsE5M2<B>) TILEGEMM_WMMA(f32_16x16x16_fp8_fp8_w32_gfx12, int);
    if constexpr (!kIsE5M2<A> && kIsE5M2<B>) TILEGEMM_WMMA(f32_16x16x16_fp8_bf8_w32_gfx12, int);
    if constexpr (kIsE5M2<A> && !kIsE5M2<B>) TILEGEMM_WMMA(f32_16x16x16_bf8_fp8_w32_gfx12, int);
    if constexpr (kIsE5M2<A> && kIsE5M2<B>) TILEGEMM_WMMA(f32_16x16x16_bf8_bf8_w32_gfx12, int);
  }
}

#undef TILEGEMM_WMMA
#undef TILEGEMM_INTEGER_WMMA

}  // namespace tilegemm::arch
