// Passes a block's sums through shared memory to the epilogue, which then stores whole rows.
#pragma once

#include "kernels/epilogue.h"
#include "tile/copy.h"

namespace tilegemm::detail {

// Takes as many passes as kSharedBytes requires. It overwrites shared memory, after a barrier, and
// ends on another, so the caller's next work item may start at once.
template <int kThreads, int kSharedBytes, class Sum, class Distribution>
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
  constexpr int kVector = vector_size<Distribution, decltype(staged)>();
  const Coordinate origin = Distribution::origin(this_thread());

  TILEGEMM_NO_UNROLL
  for (int first_row = 0; first_row < Distribution::kRows; first_row += kRows) {
    if (first_row >= item.rows) break;
    arch::sync_block();
    TILEGEMM_UNROLL
    for (int first = 0; first < Distribution::kRegisters; first += kVector) {
      const Coordinate at = origin + Distribution::step(first);
      const int row = at.row - first_row;
      if (kRows == Distribution::kRows || (row >= 0 && row < kRows)) {
        store_vector(&staged(row, at.column), get_run<kVector>(sums, first));
      }
    }
    arch::sync_block();
    finish_staged<kRows, kColumns, kThreads>(launch, item, first_row, staged.data, kPitch,
                                             arch::thread_index());
  }
  arch::sync_block();
}

}  // namespace tilegemm::detail
