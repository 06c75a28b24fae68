// A work item's operands as tensors. Both are indexed (m or n, k), as gemm takes them.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/forms.h"
#include "kernels/terms.h"
#include "tile/tensor.h"

namespace tilegemm::detail {

// The rows of a, or the columns of b, that a work item multiplies, over its range of K.
struct Panel {
  const void* data;
  int64_t offset;
  int64_t line_stride;
  int64_t depth_stride;
  int64_t depth;
  int lines;

  template <class T>
  TILEGEMM_DEVICE auto strided() const {
    return make_tensor(static_cast<const T*>(data) + offset,
                       make_layout(mode(lines, line_stride), mode(depth, depth_stride)));
  }

  // For an operand that is contiguous along its major axis, in lines that start on 16 bytes.
  template <class T, Major kMajor>
  TILEGEMM_DEVICE auto aligned(int64_t plane_offset = 0) const {
    const T* first = static_cast<const T*>(data) + offset + plane_offset;
    if constexpr (kMajor == Major::kK) {
      return make_tensor<16>(first, row_major(lines, depth, line_stride));
    } else {
      return make_tensor<16>(first, column_major(lines, depth, depth_stride));
    }
  }

  // Whether neighbouring threads should read along K. A stride of 0 gains nothing from them.
  TILEGEMM_DEVICE bool runs_along_k() const {
    return static_cast<uint64_t>(depth_stride - 1) <= static_cast<uint64_t>(line_stride - 1);
  }

  template <class T, Major kMajor>
  TILEGEMM_DEVICE bool is_aligned() const {
    const int64_t inner = kMajor == Major::kK ? depth_stride : line_stride;
    const int64_t outer = kMajor == Major::kK ? line_stride : depth_stride;
    const auto address = reinterpret_cast<uintptr_t>(data) + offset * sizeof(T);
    return inner == 1 && (address | outer * sizeof(T)) % 16 == 0;
  }
};

// The `operands` are a Launch, or one of its terms.
TILEGEMM_DEVICE Panel panel_of_a(const auto& operands, const WorkItem& item) {
  const Matrix& a = operands.a;
  const int64_t offset = item.outer * a.outer_stride + item.inner * a.inner_stride +
                         item.row * a.row_stride + item.k_begin * a.column_stride;
  return {a.data, offset, a.row_stride, a.column_stride, item.k_end - item.k_begin, item.rows};
}

TILEGEMM_DEVICE Panel panel_of_b(const auto& operands, const WorkItem& item, int product = 0) {
  const Matrix& b = operands.b;
  const int64_t offset = item.outer * b.outer_stride + item.inner * b.inner_stride +
                         item.column * b.column_stride + item.k_begin * b.row_stride;
  const void* data = product == 0 ? b.data : operands.second_b;
  return {data, offset, b.column_stride, b.row_stride, item.k_end - item.k_begin, item.columns};
}

// An Operand for each product: make(its panel of b).
template <int kProducts, class Make>
TILEGEMM_DEVICE auto operands_of_b(const auto& operands, const WorkItem& item, Make make) {
  using Each = Array<decltype(make(Panel{})), kProducts>;
  if constexpr (kProducts == 1) {
    return Each{make(panel_of_b(operands, item))};
  } else {
    return Each{make(panel_of_b(operands, item, 0)), make(panel_of_b(operands, item, 1))};
  }
}

// The spec gives copies over a tile as it is stored, contiguous axis last. This is one in (mn, k).
template <Major kMajor, class StoredCopy>
using Oriented =
    std::conditional_t<kMajor == Major::kK, StoredCopy, typename StoredCopy::Transposed>;

template <Major kMajor, int kLines, int kDepth, int kPadding = 0>
using StoredLayout =
    std::conditional_t<kMajor == Major::kK, RowMajor<kLines, kDepth, kDepth + kPadding>,
                       ColumnMajor<kLines, kDepth, kLines + kPadding>>;

}  // namespace tilegemm::detail
