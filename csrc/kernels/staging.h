// Passes a block's sums through shared memory to the epilogue, which then stores whole rows.
#pragma once

#include <type_traits>

#include "kernels/epilogue.h"
#include "tile/copy.h"

namespace tilegemm::detail {

// Whether the results are the sums, rounded, and each vector of sums can be stored as one.
template <class Sum>
TILEGEMM_DEVICE bool only_rounds(const Launch& launch, const WorkItem& item) {
  constexpr int kVector = kMaxVectorBytes / sizeof(Sum);
  const Epilogue& epilogue = launch.epilogue;
  if (std::is_integral_v<Sum> && epilogue.d.type != DType::kInt32) return false;
  return is_plain(epilogue) && is_one(epilogue.alpha) && epilogue.d.column_stride == 1 &&
         has_aligned_lines(epilogue.d) && (item.columns | launch.split_stride) % kVector == 0;
}

// finish_staged(), in a tenth of the instructions, for an item that only_rounds().
template <int kThreads, class T, class Staged>
TILEGEMM_DEVICE void store_rounded(const Launch& launch, const WorkItem& item, int first_row,
                                   const Staged& staged) {
  constexpr int kVector = kMaxVectorBytes / sizeof(typename Staged::Element);
  constexpr unsigned kAcross = Staged::Layout::static_extent(1) / kVector;
  const Matrix& d = launch.epilogue.d;
  T* corner = origin<T>(d, item) + item.split * launch.split_stride +
              (item.row + first_row) * d.row_stride + item.column;
  const unsigned vectors =
      kAcross * smaller(Staged::Layout::static_extent(0), item.rows - first_row);
  for (unsigned index = arch::thread_index(); index < vectors; index += kThreads) {
    const int row = index / kAcross, column = index % kAcross * kVector;
    if (column >= item.columns) continue;
    store_vector(corner + row * d.row_stride + column,
                 convert_each<T>(load_vector<kVector>(&staged(row, column))));
  }
}

// Takes as many passes as kSharedBytes requires. It overwrites shared memory, after a barrier.
template <int kThreads, int kSharedBytes, bool kOneByOne = false, class Sum, class Distribution>
TILEGEMM_DEVICE void finish_tile(const Launch& launch, const WorkItem& item,
                                 const RegisterTile<Sum, Distribution>& sums) {
  constexpr int kColumns = Distribution::kColumns;
  constexpr int kPitch = kColumns + 8;  // Puts the rows that a wave writes together in other banks.
  constexpr int kRows = [] {
    int rows = Distribution::kRows;
    while (rows % 2 == 0 && rows * kPitch * sizeof(Sum) > kSharedBytes) rows /= 2;
    return rows;
  }();
  using Staged = SharedTile<Sum, RowMajor<kRows, kColumns, kPitch>>;
  static_assert(sizeof(Staged) <= kSharedBytes, "too little shared memory to stage the sums");
  const auto staged = reinterpret_cast<Staged*>(arch::shared_memory())->view();
  constexpr int kVector = kOneByOne ? 1 : vector_size<Distribution, decltype(staged)>();
  const Coordinate origin = Distribution::origin(this_thread());

  TILEGEMM_NO_UNROLL
  for (int first_row = 0; first_row < Distribution::kRows; first_row += kRows) {
    if (first_row >= item.rows) break;
    arch::sync_block();
    TILEGEMM_UNROLL
    for (int first = 0; first < Distribution::kRegisters; first += kVector) {
      const Coordinate at = origin + Distribution::step(first);
      const int row = at.row - first_row;
      if (kRows < Distribution::kRows && (row < 0 || row >= kRows)) continue;
      if constexpr (kOneByOne) {
        *static_cast<volatile Sum*>(&staged(row, at.column)) = sums[first];  // So it isn't merged.
      } else {
        store_vector(&staged(row, at.column), get_run<kVector>(sums, first));
      }
    }
    arch::sync_block();
    if (only_rounds<Sum>(launch, item)) {
      with_type<Sum, Types::kUsual>(
          launch.epilogue.d.type, [&](auto stored) TILEGEMM_INLINE_LAMBDA {
            store_rounded<kThreads, decltype(stored)>(launch, item, first_row, staged);
          });
    } else {
      finish_staged<kRows, kColumns, kThreads>(launch, item, first_row, staged.data, kPitch,
                                               arch::thread_index());
    }
  }
}

}  // namespace tilegemm::detail
