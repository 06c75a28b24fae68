// Moving tiles between memory and registers through a distribution, in the widest vectors that the
// distribution, the layout and the alignment allow.
#pragma once

#include <cstdint>
#include <type_traits>

#include "tile/arch.h"
#include "tile/tensor.h"

namespace tilegemm {

namespace detail {

// Moving whole words keeps the compiler from splitting a vector into its narrow elements.
template <int kBytes>
struct alignas(kBytes) Words {
  using Word = std::conditional_t<kBytes % 4 == 0, uint32_t,
                                  std::conditional_t<kBytes == 2, uint16_t, uint8_t>>;
  Word words[kBytes / sizeof(Word)];
};

// The axis along which a distribution's consecutive registers lie.
template <class Distribution>
inline constexpr int kRunAxis = Distribution::kRowRun > 1 ? 0 : 1;

// How many consecutive registers one access to `View` can serve.
template <class Distribution, class View>
TILEGEMM_HOST_DEVICE constexpr int vector_size() {
  constexpr int kAxis = kRunAxis<Distribution>;
  constexpr int kRun = kAxis == 0 ? Distribution::kRowRun : Distribution::kColumnRun;
  constexpr int kSize = sizeof(typename View::Element);
  if (View::Layout::static_stride(kAxis) != 1 || (kSize & (kSize - 1)) != 0) return 1;
  int bytes = alignment_along<View>(1 - kAxis, 1, View::kAlignment);
  bytes = alignment_after(alignment_after(bytes, kMaxVectorBytes), View::Swizzle::kChunkBytes);
  bytes = alignment_after(bytes, kRun * kSize);
  return bytes > kSize ? bytes / kSize : 1;
}

}  // namespace detail

// N elements in one access. The pointer is aligned to their size.
template <int N, class T>
TILEGEMM_HOST_DEVICE Array<T, N> load_vector(const T* pointer) {
  if constexpr (N == 1) {
    return {*pointer};
  } else {
    const auto words = *reinterpret_cast<const detail::Words<N * sizeof(T)>*>(pointer);
    return tilegemm::bit_cast<Array<T, N>>(words);
  }
}

template <int N, class T>
TILEGEMM_HOST_DEVICE void store_vector(T* pointer, const Array<T, N>& vector) {
  if constexpr (N == 1) {
    *pointer = vector[0];
  } else {
    using Words = detail::Words<N * sizeof(T)>;
    *reinterpret_cast<Words*>(pointer) = tilegemm::bit_cast<Words>(vector);
  }
}

// Registers [first, first + N) of an array, as an array.
template <int N, class T, int kSize>
TILEGEMM_HOST_DEVICE Array<T, N> get_run(const Array<T, kSize>& registers, int first) {
  Array<T, N> run;
  __builtin_memcpy(&run, &registers[first], sizeof(run));
  return run;
}

template <int N, class T, int kSize>
TILEGEMM_HOST_DEVICE void set_run(Array<T, kSize>& registers, int first, const Array<T, N>& run) {
  __builtin_memcpy(&registers[first], &run, sizeof(run));
}

// Reads this thread's share of `source`, converting it. What lies outside `source` becomes zero.
template <class T, class Distribution, class View>
TILEGEMM_DEVICE void load(RegisterTile<T, Distribution>& destination, const View& source) {
  constexpr int kVector = detail::vector_size<Distribution, View>();
  const auto mine = partition<Distribution>(source, this_thread());
  TILEGEMM_UNROLL
  for (int first = 0; first < Distribution::kRegisters; first += kVector) {
    Array<typename View::Element, kVector> vector = {};
    if (mine.contains(first + kVector - 1)) {
      vector = load_vector<kVector>(&mine(first));
    } else {
      TILEGEMM_UNROLL
      for (int i = 0; i < kVector - 1; ++i) {
        if (mine.contains(first + i)) vector[i] = mine(first + i);
      }
    }
    set_run(destination, first, convert_each<T>(vector));
  }
}

// Writes this thread's share of a tile, converting it, as far as `destination` reaches.
template <class T, class Distribution, class View>
TILEGEMM_DEVICE void store(const RegisterTile<T, Distribution>& source, const View& destination) {
  constexpr int kVector = detail::vector_size<Distribution, View>();
  const auto mine = partition<Distribution>(destination, this_thread());
  TILEGEMM_UNROLL
  for (int first = 0; first < Distribution::kRegisters; first += kVector) {
    const auto vector = convert_each<typename View::Element>(get_run<kVector>(source, first));
    if (mine.contains(first + kVector - 1)) {
      store_vector(&mine(first), vector);
    } else {
      TILEGEMM_UNROLL
      for (int i = 0; i < kVector - 1; ++i) {
        if (mine.contains(first + i)) mine(first + i) = vector[i];
      }
    }
  }
}

// Starts copying global `source` over the whole of shared `destination`, with zeros where `source`
// ends early. arch::commit_copies(), arch::wait_for_copies() and a barrier complete it.
template <class Distribution, class Source, class Destination>
TILEGEMM_DEVICE void copy_async(const Source& source, const Destination& destination) {
  using T = typename Source::Element;
  static_assert(std::is_same_v<T, typename Destination::Element>,
                "an asynchronous copy can't convert: load() and store() can");
  static_assert(Destination::kSpace == Space::kShared &&
                    Destination::Layout::static_extent(0) == Distribution::kRows &&
                    Destination::Layout::static_extent(1) == Distribution::kColumns,
                "the destination must be a view of a SharedTile, of the distribution's extents");
  constexpr int kFromVector = detail::vector_size<Distribution, Source>();
  constexpr int kToVector = detail::vector_size<Distribution, Destination>();
  constexpr int kVector = kFromVector < kToVector ? kFromVector : kToVector;
  constexpr int kBytes = kVector * sizeof(T);
  static_assert(kBytes >= 4,
                "an asynchronous copy moves at least 4 bytes at a time: promise the source's "
                "alignment with make_tensor<16>, or use cooperative_copy");

  const auto from = partition<Distribution>(source, this_thread());
  const auto to = partition<Distribution>(destination, this_thread());
  constexpr int kAxis = detail::kRunAxis<Distribution>;
  if constexpr (Source::Layout::static_extent(kAxis) % kVector != 0) {
    if (source.template extent<kAxis>() % kVector != 0) {
      // Lines end inside a vector. A copy of a variable size takes many registers, so this rare
      // case stays a loop.
      TILEGEMM_NO_UNROLL
      for (int first = 0; first < Distribution::kRegisters; first += kVector) {
        const Coordinate step = Distribution::step(first);
        const int room = kAxis == 0 ? from.room.row - step.row : from.room.column - step.column;
        const int valid = !from.contains(first) ? 0 : room < kVector ? room : kVector;
        arch::copy_async<kBytes>(&to(first), &from(first), valid * static_cast<int>(sizeof(T)));
      }
      return;
    }
  }
  TILEGEMM_UNROLL
  for (int first = 0; first < Distribution::kRegisters; first += kVector) {
    arch::copy_async<kBytes>(&to(first), &from(first), from.contains(first) ? kBytes : 0);
  }
}

}  // namespace tilegemm
