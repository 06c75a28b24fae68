// Turns a run-time DType into the C++ type that it names.
#pragma once

#include <cstdint>
#include <type_traits>

#include "plan/problem.h"
#include "tile/config.h"
#include "tile/numeric.h"

namespace tilegemm::detail {

// Which stored types a piece of code is compiled for. GEMM kernels handle only the usual ones,
// which keeps them small; the planner leaves the others to the reduce kernel.
enum class Types { kUsual, kAll };

// Calls visit(Stored{}) for `type`, among the types that can be read as a Value or written from it.
template <class Value, Types kTypes, class Visit>
TILEGEMM_DEVICE void with_type(DType type, Visit&& visit) {
  if constexpr (kTypes == Types::kUsual && !std::is_same_v<Value, float>) {
    visit(Value{});
  } else if constexpr (kTypes == Types::kUsual) {
    switch (type) {
      case DType::kFloat16: visit(Half{}); break;
      case DType::kBFloat16: visit(BFloat16{}); break;
      default: visit(float{}); break;
    }
  } else if constexpr (kIsComplex<Value>) {
    type == DType::kComplex64 ? visit(Complex<float>{}) : visit(Complex<double>{});
  } else if constexpr (std::is_integral_v<Value>) {
    type == DType::kInt8    ? visit(int8_t{})
    : type == DType::kInt32 ? visit(int32_t{})
                            : visit(int64_t{});
  } else {
    switch (type) {
      case DType::kFloat16: visit(Half{}); break;
      case DType::kBFloat16: visit(BFloat16{}); break;
      case DType::kFloat32: visit(float{}); break;
      case DType::kFloat64: visit(double{}); break;
      case DType::kFloat8E4M3: visit(Float8E4M3{}); break;
      case DType::kFloat8E5M2: visit(Float8E5M2{}); break;
      case DType::kInt8: visit(int8_t{}); break;
      case DType::kInt32: visit(int32_t{}); break;
      default: visit(int64_t{}); break;
    }
  }
}

}  // namespace tilegemm::detail
