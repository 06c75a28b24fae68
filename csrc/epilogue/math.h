// The operations of generated programs that C++ lacks, or has with other rules than PyTorch's.
// torch_tilegemm/_program/table.py says which operation is which expression.
#pragma once

#include <cstdint>
#include <type_traits>

#include "tile/transforms.h"

namespace tilegemm::detail::math {

template <class T>
TILEGEMM_DEVICE T infinity() {
  return static_cast<T>(bit_cast<float>(0x7f800000u));
}

// A NaN on either side wins, which it doesn't in fmax and fmin.
template <class T>
TILEGEMM_DEVICE T maximum(T x, T y) {
  return x > y || x != x ? x : y;
}
template <class T>
TILEGEMM_DEVICE T minimum(T x, T y) {
  return x < y || x != x ? x : y;
}

// Errs by as much as one more rounding of x would, in a quarter of expf's instructions.
TILEGEMM_DEVICE float exp(float x) { return arch::fast_exp2(1.44269504f * x); }
TILEGEMM_DEVICE double exp(double x) { return ::exp(x); }

template <class T>
TILEGEMM_DEVICE T quotient(T x, T y) {
  return x / y;
}

template <class T>
TILEGEMM_DEVICE T rsqrt(T x) {
#if defined(TILEGEMM_EMULATOR)
  return 1 / ::sqrt(x);
#else
  return ::rsqrt(x);
#endif
}

// Integers wrap, and give 0 where PyTorch's CPU would raise an error for a division by zero.
template <class T>
TILEGEMM_DEVICE T truncated_quotient(T x, T y) {
  if constexpr (std::is_integral_v<T>) {
    return y == 0 ? T(0) : int64_t{y} == -1 ? T(0 - uint64_t(x)) : T(x / y);
  } else {
    return ::trunc(x / y);
  }
}

// With the sign of x.
template <class T>
TILEGEMM_DEVICE T modulus(T x, T y) {
  if constexpr (std::is_integral_v<T>) {
    return y == 0 || int64_t{y} == -1 ? T(0) : T(x % y);
  } else {
    return ::fmod(x, y);
  }
}

// With the sign of y.
template <class T>
TILEGEMM_DEVICE T remainder(T x, T y) {
  const T rest = modulus(x, y);
  return rest != 0 && (rest < 0) != (y < 0) ? T(rest + y) : rest;
}

// Through the exact remainder: a rounded quotient can land on the wrong side of an integer.
template <class T>
TILEGEMM_DEVICE T floored_quotient(T x, T y) {
  const T rest = modulus(x, y);
  const bool steps_down = rest != 0 && (rest < 0) != (y < 0);
  if constexpr (std::is_integral_v<T>) {
    return T(truncated_quotient(x, y) - steps_down);
  } else {
    const T whole = ::rint((x - rest) / y) - steps_down;
    return y == 0 ? x / y : whole == 0 ? ::copysign(T(0), x / y) : whole;
  }
}

template <class T>
TILEGEMM_DEVICE T integer_power(T base, T exponent) {
  if (exponent < 0) return base == 1 || base == T(-1) ? (exponent & 1 ? base : T(1)) : T(0);
  uint64_t result = 1;
  for (uint64_t factor = base; exponent != 0; exponent /= 2, factor *= factor) {
    if (exponent & 1) result *= factor;
  }
  return T(result);
}

}  // namespace tilegemm::detail::math
