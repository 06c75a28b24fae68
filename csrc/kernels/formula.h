// From sums to results, written once for every kernel family:
//   d = activation(alpha * a_scale * b_scale * sum + beta * c + bias)
//
// It works in place on the values that one thread holds. A Patch knows where those lie, and brings
// them together with the other matrices: scale, add_c, add_bias and store.
#pragma once

#include <type_traits>

#include "plan/launch.h"
#include "tile/transforms.h"

namespace tilegemm::detail {

template <class Value>
TILEGEMM_DEVICE Value value_of(const Scalar& scalar) {
  if constexpr (kIsComplex<Value>) {
    return convert<Value>(Complex<double>{scalar.real, scalar.imaginary});
  } else if constexpr (std::is_integral_v<Value>) {
    return scalar.integer;
  } else {
    return Value(scalar.real);
  }
}

// Every step is an explicit multiply_add, which the compiler can't fuse with the next one: all
// kernels then round alike. A blank patch stores its zeros as they are.
template <class Patch, class Value, int kCount>
TILEGEMM_DEVICE void apply_formula(const Epilogue& epilogue, Patch& patch, bool blank,
                                   Array<Value, kCount>& values) {
  if (!blank) {
    if (!is_one(epilogue.alpha)) [[unlikely]] {
      const Value alpha = value_of<Value>(epilogue.alpha);
      TILEGEMM_UNROLL
      for (int i = 0; i < kCount; ++i) values[i] = multiply_add(alpha, values[i], Value{});
    }
    if constexpr (std::is_floating_point_v<Value>) {
      if (epilogue.a_scale.data || epilogue.b_scale.data) [[unlikely]] {
        TILEGEMM_NO_UNROLL
        for (int side = 0; side < 2; ++side) {
          const Matrix& scale = side == 0 ? epilogue.a_scale : epilogue.b_scale;
          if (scale.data) patch.scale(values, scale);
        }
      }
    }
    if (epilogue.c.data) [[unlikely]]
      patch.add_c(values, value_of<Value>(epilogue.beta), epilogue.c);
    if (epilogue.bias.data) patch.add_bias(values, epilogue.bias);
  }

  // A loop, so that the two outputs share one copy of the store code.
  TILEGEMM_NO_UNROLL
  for (int output = epilogue.pre_activation.data ? 0 : 1; output < 2; ++output) {
    if constexpr (!std::is_integral_v<Value>) {
      if (output == 1 && !blank && epilogue.activation != Transform::kNone) {
        apply(epilogue.activation, values, patch.needed_values());
      }
    }
    patch.store(values, output == 0 ? epilogue.pre_activation : epilogue.d);
  }
}

}  // namespace tilegemm::detail
