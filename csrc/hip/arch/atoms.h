// AMD's matrix instructions as atoms: each with the lanes and registers of its three operands.
#pragma once

#include <cstdint>
#include <type_traits>

#include "hip/arch/mfma.h"
#include "hip/arch/wmma.h"
#include "tile/distribution.h"
#include "tile/numeric.h"

namespace tilegemm {
namespace detail {

// In all of them a lane has one row of A and one column of B and of C. The wave's groups of 16
// lanes cut K into kGroups runs, and share the rows of C as `SumRows` says. Some instructions deal
// out K otherwise, but any order that A and B share gives the same sum.
template <class TypeOfA, class TypeOfB, int kWave, int kDepth, int kGroups, class SumRows>
struct Atom16x16 {
  using A = TypeOfA;
  using B = TypeOfB;
  using C = SumOf<A>;
  static constexpr int kM = 16;
  static constexpr int kN = 16;
  static constexpr int kK = kDepth;
  static constexpr int kLanes = kWave;

  using DistributionA =
      Distribution<Axis<Lane<16>>, Axis<Lane<kGroups, 16>, Register<kDepth / kGroups>>>;
  using DistributionB = DistributionA;
  using DistributionC = Distribution<SumRows, Axis<Lane<16>>>;

  static TILEGEMM_DEVICE void multiply_add(Array<C, 256 / kWave>& c,
                                           const Array<A, kDepth / kGroups>& a,
                                           const Array<B, kDepth / kGroups>& b) {
    if constexpr (kWave == 64) {
      arch::mfma(c, a, b);
    } else {
      arch::wmma(c, a, b);
    }
  }
};

// The float64 instruction deals out the rows of C in turn, unlike every other MFMA.
template <int kDepth, class A, class B = A>
using MfmaAtom =
    Atom16x16<A, B, 64, kDepth, 4,
              std::conditional_t<std::is_same_v<A, double>, Axis<Register<4>, Lane<4, 16>>,
                                 Axis<Lane<4, 16>, Register<4>>>>;

template <class T, class... Choices>
inline constexpr bool kIsOneOf = (std::is_same_v<T, Choices> || ...);

template <class A, class B>
inline constexpr bool kAre16BitOrInt8 = std::is_same_v<A, B> && kIsOneOf<A, Half, BFloat16, int8_t>;

template <class A, class B>
inline constexpr bool kAreFloat8 =
    kIsOneOf<A, Float8E4M3, Float8E5M2> && kIsOneOf<B, Float8E4M3, Float8E5M2>;

}  // namespace detail

template <class T>
struct Mfma16x16x4 : detail::MfmaAtom<4, T> {
  static_assert(std::is_floating_point_v<T>, "this atom multiplies float or double");
};

// gfx942's xf32, which reads only 10 bits of each fraction.
template <class T>
struct Mfma16x16x8 : detail::MfmaAtom<8, T> {
  static_assert(std::is_same_v<T, float>, "this atom multiplies float");
};

// int8 on gfx90a only, which also flushes the others' subnormal inputs and results to zero.
template <class T>
struct Mfma16x16x16 : detail::MfmaAtom<16, T> {
  static_assert(detail::kAre16BitOrInt8<T, T>, "this atom multiplies Half, BFloat16 or int8_t");
};

// Half and BFloat16 on gfx950, the fnuz types on gfx942, and int8 on both.
template <class T, class U = T>
struct Mfma16x16x32 : detail::MfmaAtom<32, T, U> {
  static_assert(detail::kAre16BitOrInt8<T, U> || (kIsFnuz<T> && kIsFnuz<U>),
                "this atom multiplies Half, BFloat16, int8_t or the fnuz types");
#if defined(__gfx950__)
  static_assert(!kIsFnuz<T>, "gfx950 would read these bits as Float8E4M3 or Float8E5M2");
#endif
};

// gfx950 only.
template <class T>
struct Mfma16x16x64 : detail::MfmaAtom<64, T> {
  static_assert(std::is_same_v<T, int8_t>, "this atom multiplies int8_t");
};

// gfx950 only.
template <class T, class U = T>
struct Mfma16x16x128 : detail::MfmaAtom<128, T, U> {
  static_assert(detail::kAreFloat8<T, U>, "this atom multiplies Float8E4M3 or Float8E5M2");
};

// Both halves of the wave hold all of A and B.
template <class T>
struct WmmaGfx11 : detail::Atom16x16<T, T, 32, 16, 1, Axis<Register<8>, Lane<2, 16>>> {
  static_assert(detail::kAre16BitOrInt8<T, T>, "this atom multiplies Half, BFloat16 or int8_t");
};

template <class T, class U = T>
struct WmmaGfx12 : detail::Atom16x16<T, U, 32, 16, 2, Axis<Lane<2, 16>, Register<8>>> {
  static_assert(detail::kAre16BitOrInt8<T, U> || detail::kAreFloat8<T, U>,
                "this atom multiplies Half, BFloat16, int8_t, Float8E4M3 or Float8E5M2");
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
