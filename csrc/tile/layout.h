// Layouts: an extent and a stride for each axis, either known to the compiler or not.
#pragma once

#include <cstdint>
#include <type_traits>

#include "tile/config.h"

namespace tilegemm {

// A number that the compiler knows. Anywhere that takes one also takes an int or an int64_t.
template <int N>
struct Int {
  TILEGEMM_HOST_DEVICE constexpr operator int() const { return N; }
};

inline constexpr int kDynamic = -1;

// N for Int<N>, and kDynamic for a run-time integer.
template <class T>
inline constexpr int kValueOf = kDynamic;
template <int N>
inline constexpr int kValueOf<Int<N>> = N;

template <class Extent, class Stride>
struct Mode {
  static constexpr int kExtent = kValueOf<Extent>;
  static constexpr int kStride = kValueOf<Stride>;

  Extent extent;
  Stride stride;  // In elements.
};

template <class Extent, class Stride>
TILEGEMM_HOST_DEVICE constexpr Mode<Extent, Stride> mode(Extent extent, Stride stride) {
  return {extent, stride};
}

template <class... Modes>
struct Layout {
  TILEGEMM_HOST_DEVICE constexpr int operator()() const { return 0; }
};

template <class First, class... Rest>
struct Layout<First, Rest...> {
  static constexpr int kRank = 1 + sizeof...(Rest);

  First first;
  Layout<Rest...> rest;

  template <class Index, class... Indices>
  TILEGEMM_HOST_DEVICE constexpr auto operator()(Index index, Indices... indices) const {
    static_assert(sizeof...(Indices) == sizeof...(Rest), "give one index for each axis");
    return index * first.stride + rest(indices...);
  }

  template <int kAxis>
  TILEGEMM_HOST_DEVICE constexpr auto axis() const {
    static_assert(kAxis < kRank, "the tensor has no such axis");
    if constexpr (kAxis == 0) {
      return first;
    } else {
      return rest.template axis<kAxis - 1>();
    }
  }

  static TILEGEMM_HOST_DEVICE constexpr int static_extent(int axis) {
    constexpr int kExtents[] = {First::kExtent, Rest::kExtent...};
    return kExtents[axis];
  }

  static TILEGEMM_HOST_DEVICE constexpr int static_stride(int axis) {
    constexpr int kStrides[] = {First::kStride, Rest::kStride...};
    return kStrides[axis];
  }
};

TILEGEMM_HOST_DEVICE constexpr Layout<> make_layout() { return {}; }

template <class First, class... Rest>
TILEGEMM_HOST_DEVICE constexpr Layout<First, Rest...> make_layout(First first, Rest... rest) {
  return {first, make_layout(rest...)};
}

template <class Rows, class Columns, class Pitch>
TILEGEMM_HOST_DEVICE constexpr auto row_major(Rows rows, Columns columns, Pitch pitch) {
  return make_layout(mode(rows, pitch), mode(columns, Int<1>{}));
}

template <class Rows, class Columns>
TILEGEMM_HOST_DEVICE constexpr auto row_major(Rows rows, Columns columns) {
  return row_major(rows, columns, columns);
}

template <class Rows, class Columns, class Pitch>
TILEGEMM_HOST_DEVICE constexpr auto column_major(Rows rows, Columns columns, Pitch pitch) {
  return make_layout(mode(rows, Int<1>{}), mode(columns, pitch));
}

template <class Rows, class Columns>
TILEGEMM_HOST_DEVICE constexpr auto column_major(Rows rows, Columns columns) {
  return column_major(rows, columns, rows);
}

template <int kRows, int kColumns, int kPitch = kColumns>
using RowMajor = Layout<Mode<Int<kRows>, Int<kPitch>>, Mode<Int<kColumns>, Int<1>>>;

template <int kRows, int kColumns, int kPitch = kRows>
using ColumnMajor = Layout<Mode<Int<kRows>, Int<1>>, Mode<Int<kColumns>, Int<kPitch>>>;

namespace detail {

template <int kStride, class Done, int... kExtents>
struct Pack {
  using Type = Done;
};

template <int kStride, class... Done, int kNext, int... kExtents>
struct Pack<kStride, Layout<Done...>, kNext, kExtents...>
    : Pack<kStride * kNext, Layout<Done..., Mode<Int<kNext>, Int<kStride>>>, kExtents...> {};

}  // namespace detail

// No gaps, and the first axis varies fastest: the order of a thread's registers.
template <int... kExtents>
using Packed = typename detail::Pack<1, Layout<>, kExtents...>::Type;

}  // namespace tilegemm
