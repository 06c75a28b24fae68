// The GEMM of one thread, or of one wave that executes a matrix instruction.
//
// An atom is the smallest product that the hardware performs. It has element types A, B and C; a
// shape kM x kN x kK; kLanes, the threads that take part; the distributions of its operands over
// them, DistributionA (M x K), DistributionB (N x K) and DistributionC (M x N); and
// multiply_add(c, a, b) on each lane's Arrays.
#pragma once

#include <type_traits>

#include "tile/copy.h"
#include "tile/tensor.h"

namespace tilegemm {

struct MultiplyAdd {
  template <class T>
  TILEGEMM_HOST_DEVICE T operator()(T a, T b, T sum) const {
    return multiply_add(a, b, sum);
  }
};

// The atom of one thread and one element: sum = Step{}(a, b, sum).
template <class T, class Step = MultiplyAdd>
struct Fma {
  using A = T;
  using B = T;
  using C = T;
  using DistributionA = Distribution<Axis<>, Axis<>>;
  using DistributionB = DistributionA;
  using DistributionC = DistributionA;
  static constexpr int kM = 1;
  static constexpr int kN = 1;
  static constexpr int kK = 1;
  static constexpr int kLanes = 1;

  static TILEGEMM_HOST_DEVICE void multiply_add(Array<T, 1>& c, const Array<T, 1>& a,
                                                const Array<T, 1>& b) {
    c[0] = Step{}(a[0], b[0], c[0]);
  }
};

namespace detail {

template <class Operand>
TILEGEMM_HOST_DEVICE constexpr int static_extent(int axis) {
  return std::remove_reference_t<Operand>::Layout::static_extent(axis);
}

TILEGEMM_HOST_DEVICE constexpr bool may_be_equal(int first, int second) {
  return first == second || first == kDynamic || second == kDynamic;
}

// An operand indexed by those of (v, i, j) that it has.
template <class Operand, bool kHasV>
struct Indexed {
  Operand& operand;

  TILEGEMM_DEVICE decltype(auto) operator()(int v, int i, int j) const {
    if constexpr (Operand::kRank == 3) {
      return operand(v, i, j);
    } else if constexpr (Operand::kRank == 2) {
      return kHasV ? operand(v, i) : operand(i, j);
    } else {
      return operand(kHasV ? v : i);
    }
  }

  template <class T, int N>
  TILEGEMM_DEVICE void gather(Array<T, N>& values, int v, int i, int j) const {
    if constexpr (sizeof(T) < 4 && std::is_same_v<T, typename Operand::Element> &&
                  Operand::kFirstAxisIsPacked) {
      // Copied one by one, narrow elements would each get a register of their own.
      __builtin_memcpy(&values, &(*this)(v, i, j), sizeof(values));
    } else {
      TILEGEMM_UNROLL
      for (int e = 0; e < N; ++e) values[e] = convert<T>((*this)(v + e, i, j));
    }
  }
};

// Every form of gemm, as c(v, m, n) += a(v, m, k) * b(v, n, k).
template <class Atom, int kV, int kM, int kN, int kK, class A, class B, class C>
TILEGEMM_DEVICE void serpentine(A a, B b, C c) {
  constexpr int kA = Atom::DistributionA::kRegisters;
  constexpr int kB = Atom::DistributionB::kRegisters;
  constexpr int kC = Atom::DistributionC::kRegisters;
  using Result = std::remove_reference_t<decltype(c(0, 0, 0))>;
  TILEGEMM_UNROLL
  for (int k = 0; k < kK; ++k) {
    TILEGEMM_UNROLL
    for (int v = 0; v < kV; ++v) {
      // Operands that are in shared memory are read once for each k.
      Array<typename Atom::A, kA> a_values[kM];
      Array<typename Atom::B, kB> b_values[kN];
      TILEGEMM_UNROLL
      for (int m = 0; m < kM; ++m) a.gather(a_values[m], v, m, k);
      TILEGEMM_UNROLL
      for (int n = 0; n < kN; ++n) b.gather(b_values[n], v, n, k);
      TILEGEMM_UNROLL
      for (int i = 0; i < kM * kN; ++i) {
        // Every other row runs backwards, so each step shares an operand with the one before and
        // finds it in the register file's reuse cache.
        const int m = i / kN;
        const int n = m % 2 == 0 ? i % kN : kN - 1 - i % kN;
        Array<typename Atom::C, kC> sums;
        c.gather(sums, v, m, n);
        Atom::multiply_add(sums, a_values[m], b_values[n]);
        TILEGEMM_UNROLL
        for (int j = 0; j < kC; ++j) c(v + j, m, n) = convert<Result>(sums[j]);
      }
    }
  }
}

// How many times the atom runs along V, which is a batch for Fma and a lane's values otherwise.
template <class Atom, class A, class B, class C>
TILEGEMM_HOST_DEVICE constexpr int atoms_along_v() {
  if constexpr (Atom::kLanes == 1) {
    static_assert(
        static_extent<A>(0) == static_extent<C>(0) && static_extent<B>(0) == static_extent<C>(0),
        "the first axis, V, must have one extent in a, b and c");
    return static_extent<C>(0);
  } else {
    static_assert(static_extent<A>(0) == Atom::DistributionA::kRegisters &&
                      static_extent<B>(0) == Atom::DistributionB::kRegisters &&
                      static_extent<C>(0) == Atom::DistributionC::kRegisters,
                  "with a matrix atom the first axis, V, holds one lane's values for one "
                  "instruction: its extents are the kRegisters of the atom's distributions");
    return 1;
  }
}

template <class Operand>
TILEGEMM_HOST_DEVICE constexpr bool has_static_extents() {
  for (int axis = 0; axis < Operand::kRank; ++axis) {
    if (static_extent<Operand>(axis) == kDynamic) return false;
  }
  return true;
}

}  // namespace detail

// c += a * b. The ranks choose the product:
//
//   a          b          c
//   (V)        (V)        (V)        elementwise
//   (M)        (N)        (M, N)     outer product
//   (M, K)     (N, K)     (M, N)     matrix product
//   (V, M)     (V, N)     (V, M, N)  batched outer product
//   (V, M, K)  (V, N, K)  (V, M, N)  batched matrix product
//
// Operands are Registers, or views of registers or of shared memory. The atom defaults to Fma.
template <class GivenAtom = void, class A, class B, class Result>
TILEGEMM_DEVICE void gemm(const A& a, const B& b, Result&& c) {
  using C = std::remove_reference_t<Result>;
  using Atom =
      std::conditional_t<std::is_void_v<GivenAtom>, Fma<SumOf<typename C::Element>>, GivenAtom>;
  using detail::static_extent;
  static_assert(detail::has_static_extents<A>() && detail::has_static_extents<B>() &&
                    detail::has_static_extents<C>(),
                "gemm unrolls its loops and needs static extents: cooperative_gemm takes any");
  static_assert(
      A::kRank == B::kRank && C::kRank <= 3 && (C::kRank == A::kRank || C::kRank == A::kRank + 1),
      "the ranks of a, b and c must be 1 1 1, 1 1 2, 2 2 2, 2 2 3 or 3 3 3");
  constexpr bool kHasV = C::kRank != 2;
  constexpr bool kHasMN = C::kRank != 1;
  constexpr bool kHasK = kHasMN && A::kRank == C::kRank;
  static_assert(kHasV || Atom::kLanes == 1,
                "a matrix atom needs a first axis V for each lane's values: (V, M), (V, N), "
                "(V, M, N)");

  constexpr int kM = kHasMN ? static_extent<C>(kHasV) : 1;
  constexpr int kN = kHasMN ? static_extent<C>(kHasV + 1) : 1;
  constexpr int kK = kHasK ? static_extent<A>(kHasV + 1) : 1;
  static_assert(!kHasMN || (static_extent<A>(kHasV) == kM && static_extent<B>(kHasV) == kN),
                "c must be M x N, where a has M rows and b has N");
  static_assert(!kHasK || static_extent<B>(kHasV + 1) == kK,
                "a and b must agree on K, their last axis: b is N x K, so transpose() a K x N one");

  const detail::Indexed<const A, kHasV> a_at{a};
  const detail::Indexed<const B, kHasV> b_at{b};
  const detail::Indexed<C, kHasV> c_at{c};
  if constexpr (kHasV) {
    constexpr int kV = detail::atoms_along_v<Atom, A, B, C>();
    detail::serpentine<Atom, kV, kM, kN, kK>(a_at, b_at, c_at);
  } else {
    detail::serpentine<Atom, 1, kM, kN, kK>(a_at, b_at, c_at);
  }
}

// d = a * b + c, with c left as it was.
template <class Atom = void, class Result, class A, class B, class C>
TILEGEMM_DEVICE void gemm(Result&& d, const A& a, const B& b, const C& c) {
  using D = std::remove_reference_t<Result>;
  constexpr int kLast = C::kRank - 1;
  static_assert(D::kRank == C::kRank &&
                    detail::static_extent<D>(0) == detail::static_extent<C>(0) &&
                    detail::static_extent<D>(kLast / 2) == detail::static_extent<C>(kLast / 2) &&
                    detail::static_extent<D>(kLast) == detail::static_extent<C>(kLast),
                "d and c must have the same extents");
  constexpr int kFirst = detail::static_extent<C>(0);
  constexpr int kSecond = kLast > 0 ? detail::static_extent<C>(1) : 1;
  constexpr int kThird = kLast > 1 ? detail::static_extent<C>(2) : 1;
  TILEGEMM_UNROLL
  for (int index = 0; index < kFirst * kSecond * kThird; ++index) {
    [[maybe_unused]] const int i = index % kFirst;
    [[maybe_unused]] const int j = index / kFirst % kSecond;
    if constexpr (kLast == 0) {
      d(i) = convert<typename D::Element>(c(i));
    } else if constexpr (kLast == 1) {
      d(i, j) = convert<typename D::Element>(c(i, j));
    } else {
      const int k = index / (kFirst * kSecond);
      d(i, j, k) = convert<typename D::Element>(c(i, j, k));
    }
  }
  gemm<Atom>(a, b, d);
}

}  // namespace tilegemm
