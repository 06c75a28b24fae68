// Passes a block's sums through shared memory to its program, which then stores whole rows.
#pragma once

#include "kernels/walk.h"
#include "tile/copy.h"

namespace tilegemm::detail {

// TileWalk's `fetch`, for sums that lie row-major in shared memory, one product below the other.
template <class Sum, int kRows, int kPitch>
struct StagedSums {
  const Sum* staged;

  template <int kLength>
  TILEGEMM_DEVICE Array<Sum, kLength> operator()(int product, int row, int column,
                                                 const Run<kLength>& run) const {
    const Sum* source = staged + (product * kRows + row) * kPitch + column;
    if (!run.down) return reinterpret_cast<const Vector<Sum, kLength>*>(source)->elements;
    Array<Sum, kLength> sums;
    TILEGEMM_UNROLL
    for (int i = 0; i < kLength; ++i) sums[i] = source[i * kPitch];
    return sums;
  }
};

// For an item's rows from `first_row` on, and a program that reduces no columns.
template <class Program, int kThreads, int... kRuns, class Staged>
TILEGEMM_DEVICE void finish_staged(const Launch& launch, const WorkItem& item, const Staged& staged,
                                   int thread, int first_row = 0) {
  using Sum = typename Staged::Element;
  using Layout = typename Staged::Layout;
  constexpr int kRows = Layout::static_extent(0) / Program::kProducts;
  with_program<Program, Sum, kRuns...>(launch, [&]<class Chosen>(Chosen) TILEGEMM_INLINE_LAMBDA {
    TileWalk<Chosen, Sum, kRows, Layout::static_extent(1), kThreads>(launch, item, thread)
        .finish_rows(first_row, StagedSums<Sum, kRows, Layout::static_stride(0)>{staged.data});
  });
}

// Takes as many passes as kSharedBytes requires. It overwrites shared memory, after a barrier.
template <class Program, int kThreads, int kSharedBytes, bool kOneByOne = false, class Sum,
          class Distribution, int kProducts>
TILEGEMM_DEVICE void finish_tile(const Launch& launch, const WorkItem& item,
                                 const RegisterTile<Sum, Distribution> (&sums)[kProducts]) {
  constexpr int kColumns = Distribution::kColumns;
  constexpr int kPitch = kColumns + 8;  // Puts the rows that a wave writes together in other banks.
  constexpr int kRows = [] {
    int rows = Distribution::kRows;
    while (rows % 2 == 0 && kProducts * rows * kPitch * sizeof(Sum) > kSharedBytes) rows /= 2;
    return rows;
  }();
  using Staged = SharedTile<Sum, RowMajor<kProducts * kRows, kColumns, kPitch>>;
  static_assert(sizeof(Staged) <= kSharedBytes, "too little shared memory to stage the sums");
  const auto staged = reinterpret_cast<Staged*>(arch::shared_memory())->view();
  constexpr int kVector = kOneByOne ? 1 : vector_size<Distribution, decltype(staged)>();
  const Coordinate origin = Distribution::origin(this_thread());
  TileWalk<Program, Sum, kRows, kColumns, kThreads> walk(launch, item, arch::thread_index());

  TILEGEMM_NO_UNROLL
  for (int first_row = 0; first_row < Distribution::kRows; first_row += kRows) {
    if (first_row >= item.rows) break;
    arch::sync_block();
    TILEGEMM_UNROLL
    for (int index = 0; index < kProducts * Distribution::kRegisters; index += kVector) {
      const int product = index / Distribution::kRegisters,
                first = index % Distribution::kRegisters;
      const Coordinate at = origin + Distribution::step(first);
      const int row = at.row - first_row;
      if (kRows < Distribution::kRows && (row < 0 || row >= kRows)) continue;
      Sum* const target = &staged(product * kRows + row, at.column);
      if constexpr (kOneByOne) {
        *static_cast<volatile Sum*>(target) = sums[product][first];  // So it isn't merged.
      } else {
        store_vector(target, get_run<kVector>(sums[product], first));
      }
    }
    arch::sync_block();
    if constexpr (reduces<Program>(true)) {
      walk.finish_rows(first_row, StagedSums<Sum, kRows, kPitch>{staged.data});
    } else {
      finish_staged<Program, kThreads, kMaxVectorBytes / sizeof(Sum)>(
          launch, item, staged, arch::thread_index(), first_row);
    }
  }
  walk.finish_columns(Distribution::kRows);
}

}  // namespace tilegemm::detail
