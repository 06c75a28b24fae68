// mma.sync: c += a * b by a whole wave. The operands' types and sizes choose the instruction.
#pragma once

#include <cstdint>

#include "tile/numeric.h"

namespace tilegemm::arch {

// The 16 x 8 shapes that take 32 bytes of K all have four words of a and two of b.
#define TILEGEMM_MMA_16X8(shape_and_types, sum_constraint)                         \
  const auto x = tilegemm::bit_cast<Array<uint32_t, 4>>(a);                        \
  const auto y = tilegemm::bit_cast<Array<uint32_t, 2>>(b);                        \
  asm volatile("mma.sync.aligned." shape_and_types                                 \
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"  \
               : sum_constraint(c[0]), sum_constraint(c[1]), sum_constraint(c[2]), \
                 sum_constraint(c[3])                                              \
               : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(y[0]), "r"(y[1]))

TILEGEMM_DEVICE void mma(Array<float, 4>& c, const Array<Half, 8>& a, const Array<Half, 4>& b) {
  TILEGEMM_MMA_16X8("m16n8k16.row.col.f32.f16.f16.f32", "+f");
}

TILEGEMM_DEVICE void mma(Array<float, 4>& c, const Array<BFloat16, 8>& a,
                         const Array<BFloat16, 4>& b) {
  TILEGEMM_MMA_16X8("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
}

// Wraps on overflow.
TILEGEMM_DEVICE void mma(Array<int32_t, 4>& c, const Array<int8_t, 16>& a,
                         const Array<int8_t, 8>& b) {
  TILEGEMM_MMA_16X8("m16n8k32.row.col.s32.s8.s8.s32", "+r");
}

// Ignores the low 13 bits of a and b.
TILEGEMM_DEVICE void mma(Array<float, 4>& c, const Array<float, 4>& a, const Array<float, 2>& b) {
  TILEGEMM_MMA_16X8("m16n8k8.row.col.f32.tf32.tf32.f32", "+f");
}

#undef TILEGEMM_MMA_16X8

TILEGEMM_DEVICE void mma(Array<double, 2>& c, const Array<double, 1>& a,
                         const Array<double, 1>& b) {
  asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
               : "+d"(c[0]), "+d"(c[1])
               : "d"(a[0]), "d"(b[0]));
}

// These two need sm_90 or later.
TILEGEMM_DEVICE void mma(Array<double, 4>& c, const Array<double, 2>& a,
                         const Array<double, 1>& b) {
  asm volatile(
      "mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64"
      " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+d"(c[0]), "+d"(c[1]), "+d"(c[2]), "+d"(c[3])
      : "d"(a[0]), "d"(a[1]), "d"(b[0]));
}

TILEGEMM_DEVICE void mma(Array<double, 4>& c, const Array<double, 4>& a,
                         const Array<double, 2>& b) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+d"(c[0]), "+d"(c[1]), "+d"(c[2]), "+d"(c[3])
      : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(b[0]), "d"(b[1]));
}

// To nearest, ties away from zero.
TILEGEMM_DEVICE float round_to_tf32(float value) {
  uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return tilegemm::bit_cast<float>(bits);
}

}  // namespace tilegemm::arch
