// Redoes with plain FMA the few results that split float32 can't give: those whose row of a or
// column of b holds an infinity, a NaN or a huge value. Nearly always it finds none, and exits.
#include "kernels/epilogue.h"
#include "kernels/runtime.h"
#include "plan/passes.h"
#include "tile/gemm.h"

namespace tilegemm::detail {
namespace {

struct RepairKernel {
  // Small tiles spread one bad row over many multiprocessors.
  static constexpr int kSide = 32;
  static constexpr int kDepth = 64;
  static constexpr int kThreads = 256;
  static constexpr int kMinBlocks = 2;
  static constexpr bool kOnTarget = true;
  static constexpr int kPerThread = 2;  // Rows, and columns.
  static constexpr int kAcross = kSide / kPerThread;

  struct Shared {
    SharedTile<float, RowMajor<kSide, kDepth, kDepth + 1>> a, b;
    bool flagged[2 * kSide];  // The tile's rows, then its columns.
  };
  static constexpr int kSharedBytes = sizeof(Shared);

  using Fetched = RegisterTile<float, BlockRaked<kSide, kDepth, kThreads, 1>>;

  static TILEGEMM_DEVICE void run(const Repair& repair) {
    if (!*repair.any_flag) return;
    const Launch& launch = repair.launch;
    Shared& shared = *reinterpret_cast<Shared*>(arch::shared_memory());
    const int thread = arch::thread_index();
    const int row = thread / kAcross, column = thread % kAcross;

    WorkQueue queue(launch, kSide, kSide, arch::block_index(), arch::block_count());
    for (WorkItem item; queue.next(item);) {
      if (!read_flags(repair, item, shared)) continue;

      const Matrix &a = launch.a, &b = launch.b;
      const int64_t depth = item.k_end - item.k_begin;
      const auto a_rows = make_tensor(
          origin<const float>(a, item) + item.row * a.row_stride + item.k_begin * a.column_stride,
          make_layout(mode(item.rows, a.row_stride), mode(depth, a.column_stride)));
      const auto b_columns =
          make_tensor(origin<const float>(b, item) + item.column * b.column_stride +
                          item.k_begin * b.row_stride,
                      make_layout(mode(item.columns, b.column_stride), mode(depth, b.row_stride)));

      Registers<float, kPerThread, kPerThread> sums = {};
      Fetched next_a, next_b;
      load(next_a, tile<kSide, kDepth>(a_rows, 0, 0));
      load(next_b, tile<kSide, kDepth>(b_columns, 0, 0));
      for (int64_t step = 1; (step - 1) * kDepth < depth; ++step) {
        store(next_a, shared.a.view());
        store(next_b, shared.b.view());
        arch::sync_block();
        if (step * kDepth < depth) {
          load(next_a, tile<kSide, kDepth>(a_rows, 0, step));
          load(next_b, tile<kSide, kDepth>(b_columns, 0, step));
        }
        gemm(tile<kPerThread, kDepth>(shared.a.view(), row, 0),
             tile<kPerThread, kDepth>(shared.b.view(), column, 0), sums);
        arch::sync_block();
      }

      TILEGEMM_NO_UNROLL
      for (int index = 0; index < kPerThread * kPerThread; ++index) {
        const int i = row * kPerThread + index % kPerThread;
        const int j = column * kPerThread + index / kPerThread;
        if (i < item.rows && j < item.columns && (shared.flagged[i] || shared.flagged[kSide + j])) {
          const Run<1> element{.row = item.row + i,
                               .column = item.column + j,
                               .outer = item.outer,
                               .inner = item.inner,
                               .split_offset = item.split * launch.split_stride};
          finish(launch.epilogue, element, Array<float, 1>{sums[0]});
        }
        TILEGEMM_UNROLL
        for (int next = 1; next < kPerThread * kPerThread; ++next) sums[next - 1] = sums[next];
      }
    }
  }

  // Brings the item's flags into shared memory, and tells every thread whether any is set.
  static TILEGEMM_DEVICE bool read_flags(const Repair& repair, const WorkItem& item,
                                         Shared& shared) {
    const int thread = arch::thread_index(), index = thread % kSide;
    arch::sync_block();
    if (thread < kSide) {
      shared.flagged[thread] =
          index < item.rows && origin<const int8_t>(repair.a_flags, item)[item.row + index];
    } else if (thread < 2 * kSide) {
      shared.flagged[thread] =
          index < item.columns && origin<const int8_t>(repair.b_flags, item)[item.column + index];
    }
    arch::sync_block();
    bool any = false;
    for (const bool flag : shared.flagged) any |= flag;
    return any;
  }
};

}  // namespace

void launch_repair(Repair repair, const Device& device, const Stream& stream) {
  Launch& launch = repair.launch;
  launch.tiles_m = ceil_div(launch.m, RepairKernel::kSide);
  launch.tiles_n = ceil_div(launch.n, RepairKernel::kSide);
  launch.band = 1;
  const int64_t items = launch.batch.count() * launch.splits * launch.tiles_m * launch.tiles_n;
  // An odd number of blocks shares out a column of tiles as evenly as a row.
  launch_kernel<RepairKernel>(smaller<int64_t>(items, 4 * device.multiprocessors - 1), stream,
                              repair);
}

}  // namespace tilegemm::detail
