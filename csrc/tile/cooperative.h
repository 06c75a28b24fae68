// Copies and products by a whole block, over tiles of any extents and layouts.
//
// Neither has a barrier of its own: place one before, for what the block wrote, and one after, for
// what it will read.
#pragma once

#include <cstdint>
#include <type_traits>

#include "tile/tiling.h"

namespace tilegemm {

struct Identity {
  template <class T>
  TILEGEMM_HOST_DEVICE T operator()(T value) const {
    return value;
  }
};

namespace detail {

template <int kVector, class View>
TILEGEMM_DEVICE bool has_vectors(const View& matrix) {
  constexpr int kSize = sizeof(typename View::Element);
  constexpr int kBytes = kVector * kSize;
  if (View::Swizzle::kChunkBytes < kBytes || matrix.template stride<1>() != 1) return false;
  if (alignment_along<View>(0, 1, View::kAlignment) >= kBytes) return true;
  const int64_t pitch = matrix.template extent<0>() > 1 ? matrix.template stride<0>() : 0;
  return (reinterpret_cast<uintptr_t>(matrix.data) | matrix.origin_bytes | pitch * kSize) %
             kBytes ==
         0;
}

template <int kThreads, int kVector, class Source, class Destination>
TILEGEMM_DEVICE int copy_rows(const Source& source, const Destination& destination) {
  if constexpr (kVector > 1) {
    if (!has_vectors<kVector>(source) || !has_vectors<kVector>(destination)) {
      return copy_rows<kThreads, kVector / 2>(source, destination);
    }
  }
  constexpr int kInFlight = 4;  // Loads before the first store, to overlap their latencies.
  const int columns = destination.template extent<1>();
  const unsigned per_row = (columns + kVector - 1) / kVector;
  const int vectors =
      columns > 0 ? destination.template extent<0>() * static_cast<int>(per_row) : 0;
  for (int first = arch::thread_index(); first < vectors; first += kInFlight * kThreads) {
    Array<typename Source::Element, kVector> values[kInFlight] = {};
    TILEGEMM_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const int index = first + i * kThreads;
      const int row = index / per_row, column = index % per_row * kVector;
      if (index >= vectors || row >= source.template extent<0>()) continue;
      if (column + kVector <= source.template extent<1>()) {
        values[i] = load_vector<kVector>(&source(row, column));
        continue;
      }
      TILEGEMM_UNROLL
      for (int j = 0; j < kVector - 1; ++j) {
        if (column + j < source.template extent<1>()) values[i][j] = source(row, column + j);
      }
    }
    TILEGEMM_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const int index = first + i * kThreads;
      const int row = index / per_row, column = index % per_row * kVector;
      if (index >= vectors) continue;
      const auto converted = convert_each<typename Destination::Element>(values[i]);
      if (column + kVector <= columns) {
        store_vector(&destination(row, column), converted);
        continue;
      }
      TILEGEMM_UNROLL
      for (int j = 0; j < kVector - 1; ++j) {
        if (column + j < columns) destination(row, column + j) = converted[j];
      }
    }
  }
  return kVector;
}

template <class View>
TILEGEMM_DEVICE auto as_one_row(const View& vector) {
  return vector.template view<View::kAlignment>(
      0, make_layout(mode(Int<1>{}, Int<0>{}), vector.layout.first));
}

}  // namespace detail

// Fills `destination`, a vector or a matrix, from `source`: converted, and zero where that ends
// early. Accesses are as wide as both layouts and addresses allow, up to kMaxBytes. Returns how
// many elements each one moved.
template <int kThreads, int kMaxBytes = kMaxVectorBytes, class Source, class Destination>
TILEGEMM_DEVICE int cooperative_copy(const Source& source, const Destination& destination) {
  static_assert(kMaxBytes > 0 && kMaxBytes <= kMaxVectorBytes && (kMaxBytes & (kMaxBytes - 1)) == 0,
                "the widest access must be 1, 2, 4, 8 or 16 bytes");
  static_assert(Source::kRank == Destination::kRank && Source::kRank <= 2,
                "cooperative_copy takes two vectors or two matrices: slice() a batch");
  if constexpr (Source::kRank == 1) {
    return cooperative_copy<kThreads, kMaxBytes>(detail::as_one_row(source),
                                                 detail::as_one_row(destination));
  } else {
    constexpr int kFrom = sizeof(typename Source::Element);
    constexpr int kTo = sizeof(typename Destination::Element);
    constexpr int kSize = kFrom > kTo ? kFrom : kTo;
    constexpr bool kPowersOfTwo = ((kFrom & (kFrom - 1)) | (kTo & (kTo - 1))) == 0;
    constexpr int kVector = kPowersOfTwo && kSize < kMaxBytes ? kMaxBytes / kSize : 1;
    // Where the two orders differ, threads follow the one that is not in shared memory.
    using Leader = std::conditional_t<Source::kSpace == Space::kShared, Destination, Source>;
    using Other = std::conditional_t<Source::kSpace == Space::kShared, Source, Destination>;
    if constexpr (Leader::Layout::static_stride(1) != 1 &&
                  (Leader::Layout::static_stride(0) == 1 || Other::Layout::static_stride(0) == 1)) {
      return detail::copy_rows<kThreads, kVector>(transpose(source), transpose(destination));
    } else {
      return detail::copy_rows<kThreads, kVector>(source, destination);
    }
  }
}

namespace detail {

// The type that holds values of both X and Y.
template <class X, class Y>
struct Promote : std::common_type<X, Y> {};
template <class X, class Y>
struct Promote<Complex<X>, Y> : std::enable_if<true, Complex<std::common_type_t<X, Y>>> {};
template <class X, class Y>
struct Promote<X, Complex<Y>> : Promote<Complex<Y>, X> {};
template <class X, class Y>
struct Promote<Complex<X>, Complex<Y>> : Promote<Complex<X>, Y> {};

// Padding stays zero: a transform such as a sigmoid would make it count.
template <class T, class Distribution, class View, class Transform>
TILEGEMM_DEVICE void load_transformed(RegisterTile<T, Distribution>& operand, const View& source,
                                      Transform transform) {
  if constexpr (std::is_same_v<Transform, Identity>) {
    load_operand(operand, source);
  } else {
    using Stored = typename View::Element;
    RegisterTile<Stored, Distribution> stored;
    load_operand(stored, source);
    const auto mine = partition<Distribution>(source, this_thread());
    TILEGEMM_UNROLL
    for (int i = 0; i < Distribution::kRegisters; ++i) {
      operand[i] =
          mine.contains(i) ? convert<T>(transform(convert<SumOf<Stored>>(stored[i]))) : T{};
    }
  }
}

// c = store_c(alpha * sums + beta * load_c(c)), in the wider of the sums' and c's types.
template <class Sums, class Scalar, class Stored, class LoadC, class StoreC>
TILEGEMM_DEVICE void combine(Scalar alpha, const Sums& sums, Scalar beta,
                             Array<Stored, Sums::kSize>& c, LoadC load_c, StoreC store_c) {
  using Wider = typename Promote<typename Sums::Element, SumOf<Stored>>::type;
  // A literal such as 1.1 is a double, and must not make the arithmetic so.
  using Value = typename std::conditional_t<std::is_integral_v<Wider>, Promote<Wider, Scalar>,
                                            Promote<Wider, Wider>>::type;
  static_assert(kIsComplex<Stored> || !kIsComplex<Scalar>, "a complex alpha needs a complex c");
  TILEGEMM_UNROLL
  for (int i = 0; i < Sums::kSize; ++i) {
    Value value = multiply_add(convert<Value>(alpha), convert<Value>(sums[i]), Value{});
    if (beta != Scalar{}) {
      const auto loaded = load_c(convert<SumOf<Stored>>(c[i]));
      value = multiply_add(convert<Value>(beta), convert<Value>(loaded), value);
    }
    c[i] = convert<Stored>(store_c(value));
  }
}

template <class T>
inline constexpr bool kIsRegisterTile = false;
template <class T, class Distribution>
inline constexpr bool kIsRegisterTile<RegisterTile<T, Distribution>> = true;

template <class Atom>
inline constexpr bool kHasCustomStep = false;
template <class T, class Step>
inline constexpr bool kHasCustomStep<Fma<T, Step>> = !std::is_same_v<Step, MultiplyAdd>;

}  // namespace detail

// sums += load_a(a) * load_b(b), where a is M x K and b is N x K, and M x N fits the tiling.
template <class Tiling, class A, class B, class LoadA = Identity, class LoadB = Identity>
TILEGEMM_DEVICE void cooperative_gemm(const A& a, const B& b, typename Tiling::C& sums,
                                      LoadA load_a = {}, LoadB load_b = {}) {
  using detail::static_extent;
  constexpr int kM = Tiling::DistributionC::kRows;
  constexpr int kN = Tiling::DistributionC::kColumns;
  constexpr int kStep = Tiling::Atom::kK;
  static_assert(A::kRank == 2 && B::kRank == 2, "a and b must be matrices: M x K and N x K");
  static_assert(detail::may_be_equal(static_extent<A>(1), static_extent<B>(1)),
                "a and b must agree on K, their last axis: b is N x K, so transpose() a K x N one");
  static_assert(static_extent<A>(0) <= kM && static_extent<B>(0) <= kN,
                "sums in registers must hold the whole product: enlarge the Tiling, or pass a c in "
                "shared memory");

  const auto add_step = [&](int k, auto depth) TILEGEMM_INLINE_LAMBDA {
    typename Tiling::A a_fragment;
    typename Tiling::B b_fragment;
    const auto a_step = tile<kM, kStep>(a, 0, k);
    const auto b_step = tile<kN, kStep>(b, 0, k);
    detail::load_transformed(a_fragment, crop(a_step, a_step.template extent<0>(), depth), load_a);
    detail::load_transformed(b_fragment, crop(b_step, b_step.template extent<0>(), depth), load_b);
    Tiling::multiply_add(sums, a_fragment, b_fragment);
  };
  const int depth = a.template extent<1>();
  for (int k = 0; k < depth / kStep; ++k) add_step(k, Int<kStep>{});
  if constexpr (kStep > 1 && static_extent<A>(1) % kStep != 0) {
    if (depth % kStep > 0) add_step(depth / kStep, depth % kStep);
  }
}

// c = store_c(alpha * load_a(a) * load_b(b) + beta * load_c(c)). With beta = 0, c is not read.
// c is a view of any extents, or a RegisterTile with the tiling's DistributionC.
template <class Tiling, class Scalar, class A, class B, class Result, class LoadA = Identity,
          class LoadB = Identity, class LoadC = Identity, class StoreC = Identity,
          class = std::enable_if_t<std::is_arithmetic_v<Scalar> || kIsComplex<Scalar>>>
TILEGEMM_DEVICE void cooperative_gemm(Scalar alpha, const A& a, const B& b,
                                      std::common_type_t<Scalar> beta, Result&& c,
                                      LoadA load_a = {}, LoadB load_b = {}, LoadC load_c = {},
                                      StoreC store_c = {}) {
  using C = std::remove_cv_t<std::remove_reference_t<Result>>;
  using Distribution = typename Tiling::DistributionC;
  static_assert(!detail::kHasCustomStep<typename Tiling::Atom>,
                "alpha and beta assume ordinary sums: with a custom step, call "
                "cooperative_gemm(a, b, sums) on sums that you have initialised");
  if constexpr (detail::kIsRegisterTile<C>) {
    static_assert(std::is_same_v<typename C::Distribution, Distribution>,
                  "a c in registers must be a RegisterTile<T, Tiling::DistributionC>");
    typename Tiling::C sums = {};
    cooperative_gemm<Tiling>(a, b, sums, load_a, load_b);
    detail::combine(alpha, sums, beta, c, load_c, store_c);
  } else {
    using detail::may_be_equal, detail::static_extent;
    static_assert(may_be_equal(static_extent<A>(0), static_extent<C>(0)) &&
                      may_be_equal(static_extent<B>(0), static_extent<C>(1)),
                  "c must be M x N, where a has M rows and b has N");
    constexpr int kM = Distribution::kRows;
    constexpr int kN = Distribution::kColumns;
    if (arch::thread_index() >= Tiling::kThreads) return;  // They would update c a second time.
    for (int i = 0; i * kM < c.template extent<0>(); ++i) {
      for (int j = 0; j * kN < c.template extent<1>(); ++j) {
        const auto part = tile<kM, kN>(c, i, j);
        RegisterTile<typename C::Element, Distribution> values = {};
        if (beta != Scalar{}) load(values, part);
        cooperative_gemm<Tiling>(alpha, rows_of<kM>(a, i), rows_of<kN>(b, j), beta, values, load_a,
                                 load_b, load_c, store_c);
        store(values, part);
      }
    }
  }
}

}  // namespace tilegemm
