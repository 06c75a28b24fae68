// The mma.sync instructions as atoms: what each lane holds of their operands.
#pragma once

#include <type_traits>

#include "cuda/arch/mma.h"
#include "tile/distribution.h"
#include "tile/numeric.h"

namespace tilegemm {

namespace detail {

// In every shape, lane / 4 is the row, and the four lanes of a row take turns along K, each with
// kRun neighbours: a 32-bit word of them, or one double.
template <class T, int kRows, int kDepth>
struct MmaAtom {
  using A = T;
  using B = T;
  using C = SumOf<T>;
  static constexpr int kM = kRows;
  static constexpr int kN = 8;
  static constexpr int kK = kDepth;
  static constexpr int kLanes = 32;

  static constexpr int kRun = sizeof(T) < 4 ? 4 / sizeof(T) : 1;
  static constexpr int kHalves = kM / 8;
  static constexpr int kTurns = kK / (4 * kRun);
  using DistributionA =
      Distribution<Axis<Register<kHalves, kRun>, Lane<8, 4>>,
                   Axis<Register<kTurns, kHalves * kRun>, Lane<4>, Register<kRun>>>;
  using DistributionB =
      Distribution<Axis<Lane<8, 4>>, Axis<Register<kTurns, kRun>, Lane<4>, Register<kRun>>>;
  using DistributionC =
      Distribution<Axis<Register<kHalves, 2>, Lane<8, 4>>, Axis<Lane<4>, Register<2>>>;

  static TILEGEMM_DEVICE void multiply_add(Array<C, DistributionC::kRegisters>& c,
                                           const Array<T, DistributionA::kRegisters>& a,
                                           const Array<T, DistributionB::kRegisters>& b) {
    if constexpr (std::is_same_v<T, float>) {
      arch::mma(c, rounded(a), rounded(b));
    } else {
      arch::mma(c, a, b);
    }
  }

  template <int N>
  static TILEGEMM_DEVICE Array<float, N> rounded(Array<float, N> values) {
    TILEGEMM_UNROLL
    for (int i = 0; i < N; ++i) values[i] = arch::round_to_tf32(values[i]);
    return values;
  }
};

}  // namespace detail

template <class T>
struct Mma16x8x16 : detail::MmaAtom<T, 16, 16> {
  static_assert(std::is_same_v<T, Half> || std::is_same_v<T, BFloat16>,
                "Mma16x8x16 multiplies Half or BFloat16");
};

template <class T>
struct Mma16x8x32 : detail::MmaAtom<T, 16, 32> {
  static_assert(std::is_same_v<T, int8_t>, "Mma16x8x32 multiplies int8_t");
};

template <class T>
struct Mma16x8x8 : detail::MmaAtom<T, 16, 8> {
  static_assert(std::is_same_v<T, float> || std::is_same_v<T, double>,
                "Mma16x8x8 multiplies float, rounded to tf32, or double, from sm_90 on");
};

template <class T>
struct Mma16x8x4 : detail::MmaAtom<T, 16, 4> {
  static_assert(std::is_same_v<T, double>, "Mma16x8x4 multiplies double, from sm_90 on");
};

template <class T>
struct Mma8x8x4 : detail::MmaAtom<T, 8, 4> {
  static_assert(std::is_same_v<T, double>, "Mma8x8x4 multiplies double");
};

// The atom for Half or BFloat16 under the name that both vendors use.
template <class T>
using MatrixAtom = Mma16x8x16<T>;

}  // namespace tilegemm
