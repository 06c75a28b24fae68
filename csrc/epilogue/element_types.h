// Turns a run-time DType into the C++ type that it names.
#pragma once

#include <cstdint>
#include <type_traits>

#include "epilogue/slots.h"
#include "tile/numeric.h"

namespace tilegemm::detail {

// Sets of stored types that a piece of code is compiled for. GEMM kernels handle only the usual
// ones, which keeps them small; the planner leaves the others to the reduce kernel.
struct AllTypes {};   // But the fnuz types, which only a and b can have.
struct FnuzTypes {};  // And those to which they are widened.
struct UsualTypes {};
struct HalfTypes {};

// Calls visit(Stored{}) for `type`, among those of Types that can be read as a Value or written
// from it. Types may also be a single type.
template <class Value, class Types, class Visit>
TILEGEMM_DEVICE void with_type([[maybe_unused]] DType type, Visit&& visit) {
  if constexpr (std::is_same_v<Types, HalfTypes>) {
    type == DType::kFloat16 ? visit(Half{}) : visit(BFloat16{});
  } else if constexpr (std::is_same_v<Types, FnuzTypes>) {
    if (type == DType::kBFloat16) return visit(BFloat16{});
    if (type == DType::kFloat32) return visit(float{});
    type == DType::kFloat8E4M3Fnuz ? visit(Float8E4M3Fnuz{}) : visit(Float8E5M2Fnuz{});
  } else if constexpr (std::is_same_v<Types, UsualTypes>) {
    if constexpr (std::is_same_v<Value, float>) {
      if (type == DType::kBFloat16) return visit(BFloat16{});
      if (type == DType::kFloat16) return visit(Half{});
    }
    visit(Value{});
  } else if constexpr (!std::is_same_v<Types, AllTypes>) {
    visit(Types{});
  } else if constexpr (kIsComplex<Value>) {
    type == DType::kComplex64 ? visit(Complex<float>{}) : visit(Complex<double>{});
  } else {
    switch (type) {
#define TILEGEMM_CASE(enumerator, T, name, bytes)                          \
  case DType::enumerator:                                                  \
    if constexpr (!kIsComplex<T> && !kIsFnuz<T> &&                         \
                  (std::is_integral_v<T> || !std::is_integral_v<Value>)) { \
      visit(T{});                                                          \
    }                                                                      \
    break;
      TILEGEMM_TYPES(TILEGEMM_CASE)
#undef TILEGEMM_CASE
    }
  }
}

}  // namespace tilegemm::detail
