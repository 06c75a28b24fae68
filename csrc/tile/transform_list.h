// The elementwise functions that gemm's four transform arguments can name.
#pragma once

#include <cstdint>

// X(enumerator, name in Python and of the function in transforms.h, takes complex values)
#define TILEGEMM_TRANSFORMS(X)   \
  X(kNeg, neg, true)             \
  X(kConj, conj, true)           \
  X(kAbs, abs, false)            \
  X(kSquare, square, true)       \
  X(kRelu, relu, false)          \
  X(kGelu, gelu, false)          \
  X(kGeluTanh, gelu_tanh, false) \
  X(kSilu, silu, false)          \
  X(kTanh, tanh, false)          \
  X(kSigmoid, sigmoid, false)

namespace tilegemm::detail {

enum class Transform : uint8_t {
  kNone,
#define TILEGEMM_ENUMERATOR(enumerator, name, complex) enumerator,
  TILEGEMM_TRANSFORMS(TILEGEMM_ENUMERATOR)
#undef TILEGEMM_ENUMERATOR
};

}  // namespace tilegemm::detail
