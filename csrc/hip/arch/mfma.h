// v_mfma: a wave of 64 lanes adds a 16 x K by K x 16 product to `d`. gfx90a, gfx942 and gfx950.
#pragma once

#include <cstdint>
#include <type_traits>

#include "hip/arch/vector.h"

namespace tilegemm::arch {

// Each lane has K / 4 values of a and of b; atoms.h says which targets have which types and K.
// AMD's fp8 is e4m3, and its bf8 e5m2.
// A compiler that lacks a builtin still parses its call, as the arguments depend on the types.
template <class Sum, class A, class B, int kValues>
TILEGEMM_DEVICE void mfma(Array<Sum, 4>& d, const Array<A, kValues>& a,
                          const Array<B, kValues>& b) {
  using detail::assign, detail::native, detail::kIsE5M2;
  constexpr int kDepth = 4 * kValues;
#define TILEGEMM_MFMA(name, Part) \
  assign(d, __builtin_amdgcn_mfma_##name(native<Part>(a), native<Part>(b), native<Sum>(d), 0, 0, 0))

  if constexpr (std::is_same_v<A, Half>) {
    if constexpr (kDepth == 16) TILEGEMM_MFMA(f32_16x16x16f16, _Float16);
    if constexpr (kDepth == 32) TILEGEMM_MFMA(f32_16x16x32_f16, _Float16);
  } else if constexpr (std::is_same_v<A, BFloat16>) {
    if constexpr (kDepth == 16) TILEGEMM_MFMA(f32_16x16x16bf16_1k, short);
    if constexpr (kDepth == 32) TILEGEMM_MFMA(f32_16x16x32_bf16, __bf16);
  } else if constexpr (std::is_same_v<A, float>) {
    if constexpr (kDepth == 4) TILEGEMM_MFMA(f32_16x16x4f32, float);
    if constexpr (kDepth == 8) TILEGEMM_MFMA(f32_16x16x8_xf32, float);
  } else if constexpr (std::is_same_v<A, double>) {
    TILEGEMM_MFMA(f64_16x16x4f64, double);
  } else if constexpr (std::is_same_v<A, int8_t>) {
    if constexpr (kDepth == 16) TILEGEMM_MFMA(i32_16x16x16i8, int);
    if constexpr (kDepth == 32) TILEGEMM_MFMA(i32_16x16x32_i8, long);
    if constexpr (kDepth == 64) TILEGEMM_MFMA(i32_16x16x64_i8, int);
  } else if constexpr (kIsFnuz<A>) {
    if constexpr (!kIsE5M2<A> && !kIsE5M2<B>) TILEGEMM_MFMA(f32_16x16x32_fp8_fp8, long);
    if constexpr (!kIsE5M2<A> && kIsE5M2<B>) TILEGEMM_MFMA(f32_16x16x32_fp8_bf8, long);
    if constexpr (kIsE5M2<A> && !kIsE5M2<B>) TILEGEMM_MFMA(f32_16x16x32_bf8_fp8, long);
    if constexpr (kIsE5M2<A> && kIsE5M2<B>) TILEGEMM_MFMA(f32_16x16x32_bf8_bf8, long);
  } else {
    // The formats of a and b, then their scales. Constant zeros select the form that has none.
    assign(d,
           __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(
               native<int>(a), native<int>(b), native<Sum>(d), kIsE5M2<A>, kIsE5M2<B>, 0, 0, 0, 0));
  }
#undef TILEGEMM_MFMA
}

}  // namespace tilegemm::arch
