// The kernel that runs a program on sums that another kernel has stored, or on no product at all.
// It is right for every program and plan, so the GEMM kernels need only take the common cases.
//
// The launch's a and b are the stored sums of the first and the second product.
#pragma once

#include "kernels/walk.h"

namespace tilegemm::detail {

template <class Sum, class Program, int kBlocksPerSm = 2>
struct EpilogueKernel {
  using Params = Launch;
  static constexpr bool kOnTarget = true;
  static constexpr int kThreads = kEpilogueThreads;
  static constexpr int kMinBlocks = kBlocksPerSm;
  static constexpr int kSharedBytes = 8 * kEpilogueColumns * sizeof(typename Program::Value);

  static TILEGEMM_DEVICE void run(const Launch& launch) {
    WorkItem item;
    if (!WorkQueue(launch, kEpilogueRows, kEpilogueColumns, arch::block_index(), 0).next(item))
      return;
    TileWalk<Program, Sum, kEpilogueRows, kEpilogueColumns, kThreads> walk(launch, item,
                                                                           arch::thread_index());
    walk.finish_rows(0, [&](int product, int, int, const auto& run) TILEGEMM_INLINE_LAMBDA {
      const Matrix& sums = product == 0 ? launch.a : launch.b;
      return run.template is_whole<Sum>(sums) ? add_up<true>(launch, sums, run)
                                              : add_up<false>(launch, sums, run);
    });
    walk.finish_columns(kEpilogueRows);
  }

  // In the reduce kernel's order. All the loads go first.
  template <bool kWhole, int kLength>
  static TILEGEMM_DEVICE Array<Sum, kLength> add_up(const Launch& launch, Matrix sums,
                                                    const Run<kLength>& run) {
    Array<Sum, kLength> parts[kMostStoredSplits] = {};
    TILEGEMM_UNROLL
    for (int split = 0; split < kMostStoredSplits; ++split) {
      if (split < launch.stored_splits) parts[split] = run.template read<Sum, Sum, kWhole>(sums);
      sums.data = static_cast<Sum*>(sums.data) + launch.split_stride;
    }
    TILEGEMM_UNROLL
    for (int i = kLength; i < kMostStoredSplits * kLength; ++i) {
      if (i / kLength < launch.stored_splits)
        parts[0][i % kLength] = plus(parts[0][i % kLength], parts[i / kLength][i % kLength]);
    }
    return parts[0];
  }
};

}  // namespace tilegemm::detail
