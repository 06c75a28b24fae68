// Tensors: views of global, shared or register memory, and the ways to cut them.
#pragma once

#include <type_traits>

#include "tile/config.h"
#include "tile/distribution.h"
#include "tile/layout.h"
#include "tile/numeric.h"
#include "tile/swizzle.h"

namespace tilegemm {

inline constexpr int kMaxVectorBytes = 16;

enum class Space { kAny, kShared };

// A view, cheap to copy. Its first element and its run-time strides are multiples of
// kAlignmentBytes, which is what allows vector accesses without a check.
template <class T, class LayoutType, int kAlignmentBytes = alignof(T),
          Space kMemorySpace = Space::kAny, class SwizzleType = NoSwizzle>
struct Tensor {
  using Element = std::remove_const_t<T>;
  using Layout = LayoutType;
  using Swizzle = SwizzleType;
  static constexpr int kRank = Layout::kRank;
  static constexpr int kAlignment = kAlignmentBytes;
  static constexpr Space kSpace = kMemorySpace;
  static constexpr bool kSwizzled = !std::is_same_v<Swizzle, NoSwizzle>;
  static constexpr bool kFirstAxisIsPacked = Layout::static_stride(0) == 1 && !kSwizzled;
  static_assert(sizeof(T) <= Swizzle::kChunkBytes || !kSwizzled,
                "this swizzle would tear elements apart: give it larger chunks");

  T* data;
  Layout layout;
  int origin_bytes = 0;  // A swizzle counts from `data`, so its windows move this instead.

  template <class... Indices>
  TILEGEMM_HOST_DEVICE T& operator()(Indices... indices) const {
    if constexpr (kSwizzled) {
      // Whole periods pass by the swizzle, and so can become an instruction's immediate offset.
      const int step = static_cast<int>(layout(indices...)) * static_cast<int>(sizeof(T));
      const int inside = step & (Swizzle::kPeriodBytes - 1);
      using Byte = std::conditional_t<std::is_const_v<T>, const char, char>;
      return *reinterpret_cast<T*>(reinterpret_cast<Byte*>(data) +
                                   Swizzle::apply(origin_bytes + inside) + (step - inside));
    } else {
      return data[layout(indices...)];
    }
  }

  template <int kAxis>
  TILEGEMM_HOST_DEVICE constexpr auto extent() const {
    return layout.template axis<kAxis>().extent;
  }

  template <int kAxis>
  TILEGEMM_HOST_DEVICE constexpr auto stride() const {
    return layout.template axis<kAxis>().stride;
  }

  // The same memory from `offset` elements on, under another layout.
  template <int kNewAlignment, class Offset, class NewLayout>
  TILEGEMM_HOST_DEVICE Tensor<T, NewLayout, kNewAlignment, kSpace, Swizzle> view(
      Offset offset, NewLayout new_layout) const {
    if constexpr (kSwizzled) {
      return {data, new_layout, origin_bytes + static_cast<int>(offset * sizeof(T))};
    } else {
      return {data + offset, new_layout};
    }
  }
};

// make_tensor<16>(...) promises that the pointer and the run-time strides are multiples of 16
// bytes.
template <int kAlignment = 1, class T, class Layout>
TILEGEMM_HOST_DEVICE auto make_tensor(T* data, Layout layout) {
  return Tensor<T, Layout, (kAlignment > alignof(T) ? kAlignment : alignof(T))>{data, layout};
}

// A tile that owns its memory. Declare it __shared__, or place it in arch::shared_memory().
template <class T, class Layout, class Swizzle = NoSwizzle>
struct alignas(kMaxVectorBytes) SharedTile {
  static_assert(Layout::kRank == 2 && Layout::static_extent(0) > 0 &&
                    Layout::static_extent(1) > 0 && Layout::static_stride(0) >= 0 &&
                    Layout::static_stride(1) >= 0,
                "a SharedTile needs a static layout of two axes, such as RowMajor<64, 32>");
  static constexpr int kSpan =
      1 + Layout{}(Layout::static_extent(0) - 1, Layout::static_extent(1) - 1);
  static constexpr int kLine = (Swizzle::kLineBytes + sizeof(T) - 1) / sizeof(T);

  T elements[(kSpan + kLine - 1) / kLine * kLine];

  TILEGEMM_HOST_DEVICE Tensor<T, Layout, kMaxVectorBytes, Space::kShared, Swizzle> view() {
    return {elements, {}};
  }
};

// A tensor that owns its elements, in one thread's registers. Index it only in unrolled loops.
template <class T, int... kExtents>
struct Registers : Array<T, (kExtents * ...)> {
  using Layout = Packed<kExtents...>;
  static constexpr bool kFirstAxisIsPacked = true;
  static constexpr int kRank = Layout::kRank;

  template <class... Indices>
  TILEGEMM_HOST_DEVICE T& operator()(Indices... indices) {
    return this->values[Layout{}(indices...)];
  }
  template <class... Indices>
  TILEGEMM_HOST_DEVICE const T& operator()(Indices... indices) const {
    return this->values[Layout{}(indices...)];
  }
};

// One thread's share of a tile that the block holds in registers. `= {}` makes it zero.
template <class T, class DistributionType>
struct RegisterTile : Registers<T, DistributionType::kRegisters> {
  using Distribution = DistributionType;
};

// A thread's registers seen with other extents, the first varying fastest.
template <int... kExtents, class Storage>
TILEGEMM_HOST_DEVICE auto reshape(Storage& registers) {
  static_assert((kExtents * ...) == Storage::kSize, "a reshape must keep the number of elements");
  return make_tensor(registers.values, Packed<kExtents...>{});
}

// Swaps the last two axes, of a matrix or of a batch of them.
template <class View>
TILEGEMM_HOST_DEVICE auto transpose(const View& tensor) {
  static_assert(View::kRank == 2 || View::kRank == 3, "transpose takes a tensor of 2 or 3 axes");
  const auto rows = tensor.layout.template axis<View::kRank - 2>();
  const auto columns = tensor.layout.template axis<View::kRank - 1>();
  if constexpr (View::kRank == 2) {
    return tensor.template view<View::kAlignment>(0, make_layout(columns, rows));
  } else {
    return tensor.template view<View::kAlignment>(0,
                                                  make_layout(tensor.layout.first, columns, rows));
  }
}

namespace detail {

// The alignment that is left after a step of `bytes`.
TILEGEMM_HOST_DEVICE constexpr int alignment_after(int alignment, int64_t bytes) {
  while (bytes % alignment != 0) alignment /= 2;
  return alignment;
}

template <class View>
TILEGEMM_HOST_DEVICE constexpr int alignment_along(int axis, int count, int alignment) {
  const int64_t stride = View::Layout::static_stride(axis);
  if (stride == kDynamic && View::kAlignment > int{alignof(typename View::Element)})
    return alignment;
  return alignment_after(alignment, stride * count * int64_t{sizeof(typename View::Element)});
}

template <int kSize, class Extent, class Stride, class Index>
TILEGEMM_HOST_DEVICE auto clip(Mode<Extent, Stride> whole, [[maybe_unused]] Index index) {
  if constexpr (kValueOf<Extent> != kDynamic && kValueOf<Extent> % kSize == 0) {
    return mode(Int<kSize>{}, whole.stride);
  } else {
    const auto left = whole.extent - index * kSize;
    return mode(left < kSize ? static_cast<int>(left) : kSize, whole.stride);
  }
}

}  // namespace detail

// Tile (i, j) of a matrix cut into kRows x kColumns. One at an edge has smaller extents, and every
// load, store and copy keeps within a tensor's extents, so residues need no code of their own.
template <int kRows, int kColumns, class View, class I, class J>
TILEGEMM_HOST_DEVICE auto tile(const View& matrix, I i, J j) {
  static_assert(View::kRank == 2, "tile takes a tensor of two axes");
  constexpr int kAlignment = detail::alignment_along<View>(
      0, kRows, detail::alignment_along<View>(1, kColumns, View::kAlignment));
  return matrix.template view<kAlignment>(
      matrix.layout(i * kRows, j * kColumns),
      make_layout(detail::clip<kRows>(matrix.layout.template axis<0>(), i),
                  detail::clip<kColumns>(matrix.layout.template axis<1>(), j)));
}

// Band i of a matrix cut into kRows rows each.
template <int kRows, class View, class I>
TILEGEMM_HOST_DEVICE auto rows_of(const View& matrix, I i) {
  static_assert(View::kRank == 2, "rows_of takes a tensor of two axes");
  return matrix.template view<detail::alignment_along<View>(0, kRows, View::kAlignment)>(
      matrix.layout(i * kRows, 0),
      make_layout(detail::clip<kRows>(matrix.layout.first, i), matrix.layout.template axis<1>()));
}

// The first `rows` and `columns` of a matrix, which has at least so many.
template <class View, class Rows, class Columns>
TILEGEMM_HOST_DEVICE auto crop(const View& matrix, Rows rows, Columns columns) {
  static_assert(View::kRank == 2, "crop takes a tensor of two axes");
  return matrix.template view<View::kAlignment>(
      0, make_layout(mode(rows, matrix.template stride<0>()),
                     mode(columns, matrix.template stride<1>())));
}

// The tensor at `index` of the first axis: a matrix of a batch, or a row of a matrix.
template <class View, class Index>
TILEGEMM_HOST_DEVICE auto slice(const View& tensor, Index index) {
  static_assert(View::kRank > 1, "slice takes a tensor of two axes or more");
  return tensor.template view<detail::alignment_along<View>(0, 1, View::kAlignment)>(
      index * tensor.template stride<0>(), tensor.layout.rest);
}

// The elements of a matrix that a distribution gives to one thread, indexed by register.
template <class DistributionType, class View>
struct Partition {
  using Element = typename View::Element;
  using Distribution = DistributionType;
  using Layout = Packed<Distribution::kRegisters>;
  static constexpr int kRank = 1;
  static constexpr bool kFirstAxisIsPacked = false;
  static constexpr bool kAllRows = View::Layout::static_extent(0) >= Distribution::kRows;
  static constexpr bool kAllColumns = View::Layout::static_extent(1) >= Distribution::kColumns;

  View from_origin;
  Coordinate room;  // From the thread's origin to the matrix's edges.

  TILEGEMM_HOST_DEVICE decltype(auto) operator()(int register_index) const {
    const Coordinate step = Distribution::step(register_index);
    return from_origin(step.row, step.column);
  }

  // Whether the matrix reaches as far as this register's element.
  TILEGEMM_HOST_DEVICE bool contains(int register_index) const {
    const Coordinate step = Distribution::step(register_index);
    return (kAllRows || step.row < room.row) && (kAllColumns || step.column < room.column);
  }
};

template <class Distribution, class View>
TILEGEMM_HOST_DEVICE auto partition(const View& matrix, ThreadIndex who) {
  static_assert(View::kRank == 2, "a distribution partitions a tensor of two axes");
  const Coordinate origin = Distribution::origin(who);
  const auto covered = tile<Distribution::kRows, Distribution::kColumns>(matrix, 0, 0);
  const auto moved = matrix.template view<alignof(typename View::Element)>(
      matrix.layout(origin.row, origin.column), matrix.layout);
  return Partition<Distribution, std::remove_const_t<decltype(moved)>>{
      moved,
      {covered.template extent<0>() - origin.row, covered.template extent<1>() - origin.column}};
}

}  // namespace tilegemm
