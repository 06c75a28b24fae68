// Turns the operands' type and orders into constants. A tile that comes with the build has a main
// loop for each that it lists. One that is compiled for a program lists only those of its call.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/params.h"
#include "tile/numeric.h"

namespace tilegemm::detail {

// A stand-in for a value of type T that costs nothing to make.
template <class T>
struct TypeTag {
  using Type = T;
};

// Calls visit(TypeTag<T>{}) for `type`, which must be in the mask. No other is compiled.
template <uint32_t kTypes, class Visit>
TILEGEMM_DEVICE void with_listed_type(DType type, Visit&& visit) {
  constexpr bool kOnly = (kTypes & (kTypes - 1)) == 0;
#define TILEGEMM_CASE(enumerator, T, name, bytes)                       \
  if constexpr ((kTypes & type_bit(DType::enumerator)) != 0) {          \
    if (kOnly || type == DType::enumerator) return visit(TypeTag<T>{}); \
  }
  TILEGEMM_TYPES(TILEGEMM_CASE)
#undef TILEGEMM_CASE
}

enum class Majors { kK, kMN, kBoth };

// Calls visit with `major` as a constant.
template <Majors kMajors, class Visit>
TILEGEMM_DEVICE void with_major([[maybe_unused]] Major major, Visit visit) {
  using AlongK = std::integral_constant<Major, Major::kK>;
  using AlongLines = std::integral_constant<Major, Major::kMN>;
  if constexpr (kMajors == Majors::kBoth) {
    major == Major::kMN ? visit(AlongLines{}) : visit(AlongK{});
  } else {
    visit(std::conditional_t<kMajors == Majors::kK, AlongK, AlongLines>{});
  }
}

// Calls visit(a's order, b's order).
template <class Config, class Visit>
TILEGEMM_DEVICE void with_majors(const Launch& launch, Visit visit) {
  with_major<Config::kMajorsOfA>(launch.a_major, [&](auto a) TILEGEMM_INLINE_LAMBDA {
    with_major<Config::kMajorsOfB>(launch.b_major,
                                   [&](auto b) TILEGEMM_INLINE_LAMBDA { visit(a, b); });
  });
}

// Calls visit(TypeTag<T>{}, a's order, b's order).
template <class Config, uint32_t kTypes = Config::kTypes, class Visit>
TILEGEMM_DEVICE void with_forms(const Launch& launch, Visit visit) {
  with_listed_type<kTypes>(launch.a.type, [&](auto tag) TILEGEMM_INLINE_LAMBDA {
    with_majors<Config>(launch, [&](auto a, auto b) TILEGEMM_INLINE_LAMBDA { visit(tag, a, b); });
  });
}

}  // namespace tilegemm::detail
