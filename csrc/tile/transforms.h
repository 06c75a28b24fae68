// The functions named in transform_list.h, for float, double and complex values.
#pragma once

#include "tile/arch.h"
#include "tile/config.h"
#include "tile/numeric.h"
#include "tile/transform_list.h"

namespace tilegemm::detail {

namespace transforms {

template <class T>
TILEGEMM_DEVICE T neg(T x) {
  return -x;
}

template <class T>
TILEGEMM_DEVICE T conj(T x) {
  if constexpr (kIsComplex<T>) x.imaginary = -x.imaginary;
  return x;
}

template <class T>
TILEGEMM_DEVICE T square(T x) {
  return x * x;
}

TILEGEMM_DEVICE float abs(float x) { return ::fabsf(x); }
TILEGEMM_DEVICE double abs(double x) { return ::fabs(x); }

// Written so that NaN passes through, which fmax would hide.
template <class T>
TILEGEMM_DEVICE T relu(T x) {
  return x < 0 ? 0 : x;
}

TILEGEMM_DEVICE float tanh(float x) { return ::tanhf(x); }
TILEGEMM_DEVICE double tanh(double x) { return ::tanh(x); }

TILEGEMM_DEVICE float sigmoid(float x) {
  constexpr float kLog2E = 1.44269504f;
  return arch::fast_reciprocal(1 + arch::fast_exp2(-kLog2E * x));
}
TILEGEMM_DEVICE double sigmoid(double x) { return 1 / (1 + ::exp(-x)); }

template <class T>
TILEGEMM_DEVICE T silu(T x) {
  return x * sigmoid(x);
}

// (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and does not cancel.
template <class T>
TILEGEMM_DEVICE T gelu_tanh(T x) {
  constexpr double kTwiceRootTwoOverPi = 1.5957691216057308;
  if constexpr (std::is_same_v<T, float>) {
    constexpr double kScale = -1.4426950408889634 * kTwiceRootTwoOverPi;  // For powers of 2.
    const float exponent = x * ::fmaf(x * x, T(kScale * 0.044715), T(kScale));
    return x * arch::fast_reciprocal(1 + arch::fast_exp2(exponent));
  } else {
    return x * sigmoid(x * (kTwiceRootTwoOverPi + kTwiceRootTwoOverPi * 0.044715 * x * x));
  }
}

// Half the instructions of erff. The polynomial is a minimax fit to log2 of the normal tail
// Phi(-|x|): that is then within 8e-8, and still falls to zero as |x| grows.
TILEGEMM_DEVICE float normal_cdf(float x) {
  const float size = ::fabsf(x);
  float exponent = -9.8911471e-7f;
  exponent = ::fmaf(exponent, size, 1.75133609e-5f);
  exponent = ::fmaf(exponent, size, -8.63573077e-5f);
  exponent = ::fmaf(exponent, size, -3.61859391e-4f);
  exponent = ::fmaf(exponent, size, 7.32853729e-3f);
  exponent = ::fmaf(exponent, size, -5.26550561e-2f);
  exponent = ::fmaf(exponent, size, -0.459165365f);
  exponent = ::fmaf(exponent, size, -1.15110886f);
  const float tail = arch::fast_exp2(::fmaf(exponent, size, -1.0f));
  return x > 0 ? 1 - tail : tail;
}
TILEGEMM_DEVICE double normal_cdf(double x) {
  constexpr double kRootHalf = 0.7071067811865476;
  return 0.5 * ::erfc(-kRootHalf * x);
}

template <class T>
TILEGEMM_DEVICE T gelu(T x) {
  return x * normal_cdf(x);
}

}  // namespace transforms

// Values go in groups, each behind a test of `needed`. Given more at once, the compiler would
// interleave them until it ran out of registers.
template <class T, int kCount, class Function>
TILEGEMM_DEVICE void apply_in_groups(Function function, Array<T, kCount>& values, int needed) {
  constexpr int kGroup = 16;
  TILEGEMM_UNROLL
  for (int first = 0; first < kCount; first += kGroup) {
    if (first > 0 && first >= needed) return;
    TILEGEMM_UNROLL
    for (int i = first; i < first + kGroup && i < kCount; ++i) values[i] = function(values[i]);
  }
}

// To at least the first `needed` values. One branch serves all, so the choice costs little.
template <class T, int kCount>
TILEGEMM_DEVICE void apply(Transform transform, Array<T, kCount>& values, int needed = kCount) {
  switch (transform) {
    case Transform::kNone: break;
#define TILEGEMM_CASE(enumerator, name, complex)                                \
  case Transform::enumerator:                                                   \
    if constexpr (complex || !kIsComplex<T>) {                                  \
      apply_in_groups([](T x) { return transforms::name(x); }, values, needed); \
    }                                                                           \
    break;
      TILEGEMM_TRANSFORMS(TILEGEMM_CASE)
#undef TILEGEMM_CASE
  }
}

}  // namespace tilegemm::detail
