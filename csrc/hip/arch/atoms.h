// AMD's matrix instructions as atoms: each with the lanes and registers of its three operands.
#pragma once

#include <type_traits>

#include "hip/arch/mfma.h"
#include "hip/arch/wmma.h"
#include "tile/distribution.h"
#include "tile/numeric.h"

namespace tilegemm {
namespace detail {

// In all of them a lane has one row of A and one column of B and of C. The wave's groups of 16
// lanes cut K into kGroups runs, and share the rows of C as `SumRows` says.
template <class T, int kWave, int kDepth, int kGroups, class SumRows>
struct Atom16x16 {
  using A = T;
  using B = T;
  using C = SumOf<T>;
  static constexpr int kM = 16;
  static constexpr int kN = 16;
  static constexpr int kK = kDepth;
  static constexpr int kLanes = kWave;

  using DistributionA =
      Distribution<Axis<Lane<16>>, Axis<Lane<kGroups, 16>, Register<kDepth / kGroups>>>;
  using DistributionB = DistributionA;
  using DistributionC = Distribution<SumRows, Axis<Lane<16>>>;
};

template <class T>
inline constexpr bool kIs16BitFloat = std::is_same_v<T, Half> || std::is_same_v<T, BFloat16>;

}  // namespace detail

template <class T>
struct Mfma16x16x16 : detail::Atom16x16<T, 64, 16, 4, Axis<Lane<4, 16>, Register<4>>> {
  static_assert(detail::kIs16BitFloat<T>, "this atom multiplies Half or BFloat16");

  static TILEGEMM_DEVICE void multiply_add(Array<float, 4>& c, const Array<T, 4>& a,
                                           const Array<T, 4>& b) {
    arch::mfma_16x16x16(c, a, b);
  }
};

// gfx950 only.
template <class T>
struct Mfma16x16x32 : detail::Atom16x16<T, 64, 32, 4, Axis<Lane<4, 16>, Register<4>>> {
  static_assert(detail::kIs16BitFloat<T>, "this atom multiplies Half or BFloat16");

  static TILEGEMM_DEVICE void multiply_add(Array<float, 4>& c, const Array<T, 8>& a,
                                           const Array<T, 8>& b) {
    arch::mfma_16x16x32(c, a, b);
  }
};

// The float64 instruction deals out the rows of C in turn, unlike every other MFMA.
template <class T>
struct Mfma16x16x4
    : detail::Atom16x16<
          T, 64, 4, 4,
          std::conditional_t<std::is_same_v<T, double>, Axis<Register<4>, Lane<4, 16>>,
                             Axis<Lane<4, 16>, Register<4>>>> {
  static_assert(std::is_floating_point_v<T>, "this atom multiplies float or double");

  static TILEGEMM_DEVICE void multiply_add(Array<T, 4>& c, const Array<T, 1>& a,
                                           const Array<T, 1>& b) {
    arch::mfma_16x16x4(c, a, b);
  }
};

// Both halves of the wave hold all of A and B.
template <class T>
struct WmmaGfx11 : detail::Atom16x16<T, 32, 16, 1, Axis<Register<8>, Lane<2, 16>>> {
  static_assert(detail::kIs16BitFloat<T>, "this atom multiplies Half or BFloat16");

  static TILEGEMM_DEVICE void multiply_add(Array<float, 8>& c, const Array<T, 16>& a,
                                           const Array<T, 16>& b) {
    arch::wmma_gfx11(c, a, b);
  }
};

// The hardware deals out K in runs of four. Any order that A and B share gives the same sum, and
// runs of eight take one 16-byte read.
template <class T>
struct WmmaGfx12 : detail::Atom16x16<T, 32, 16, 2, Axis<Lane<2, 16>, Register<8>>> {
  static_assert(detail::kIs16BitFloat<T>, "this atom multiplies Half or BFloat16");

  static TILEGEMM_DEVICE void multiply_add(Array<float, 8>& c, const Array<T, 8>& a,
                                           const Array<T, 8>& b) {
    arch::wmma_gfx12(c, a, b);
  }
};

// The target's 16 x 16 x 16 atom for Half or BFloat16.
template <class T>
#if defined(__GFX12__)
using MatrixAtom = WmmaGfx12<T>;
#elif defined(__GFX11__)
using MatrixAtom = WmmaGfx11<T>;
#else
using MatrixAtom = Mfma16x16x16<T>;
#endif

}  // namespace tilegemm
