// Redoes with plain FMA the few results that split float32 can't give: those whose row of a or
// column of b holds an infinity, a NaN or a huge value. Nearly always it finds none, and exits.
#include "epilogue/formula.h"
#include "epilogue/run_patch.h"
#include "kernels/schedule.h"
#include "launch/built_kernel.h"
#include "passes/passes.h"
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

  static constexpr int kRun = kSide * kDepth / kThreads;
  using Fetched = RegisterTile<float, BlockRaked<kSide, kDepth, kThreads, kRun>>;

  static TILEGEMM_DEVICE void run(const Repair& repair) {
    if (!*repair.b_flags.any) return;
    const Launch& launch = repair.launch;
    Shared& shared = *reinterpret_cast<Shared*>(arch::shared_memory());
    const int thread = arch::thread_index();
    const int row = thread / kAcross, column = thread % kAcross;

    WorkQueue queue(launch, kSide, kSide, arch::block_index(), arch::block_count());
    for (WorkItem item; queue.next(item);) {
      if (!read_flags(repair, item, shared)) continue;

      // Each step fetches one slice of K while it multiplies the one before.
      Registers<float, kPerThread, kPerThread> sums = {};
      for (int64_t k = item.k_begin; k < item.k_end + kDepth; k += kDepth) {
        const Fetched a = fetch(launch.a, item, item.row, item.rows, k);
        const Fetched b = fetch(transposed(launch.b), item, item.column, item.columns, k);
        if (k > item.k_begin) {
          gemm(tile<kPerThread, kDepth>(shared.a.view(), row, 0),
               tile<kPerThread, kDepth>(shared.b.view(), column, 0), sums);
        }
        arch::sync_block();
        store(a, shared.a.view());
        store(b, shared.b.view());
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
          finish_run<Formula<>>(launch.epilogue, element, Array<float, 1>{sums[0]});
        }
        TILEGEMM_UNROLL
        for (int next = 1; next < kPerThread * kPerThread; ++next) sums[next - 1] = sums[next];
      }
    }
  }

  // The operands are the caller's, so they may have another type, bits and a transform.
  static TILEGEMM_DEVICE Fetched fetch(const Matrix& lines, const WorkItem& item,
                                       int64_t first_line, int count, int64_t k) {
    const Coordinate mine = Fetched::Distribution::origin(this_thread());
    const int64_t left = item.k_end - k - mine.column;
    Fetched fetched = {};
    if (mine.row < count && left > 0) {
      const Run<kRun> run{.row = first_line + mine.row,
                          .column = k + mine.column,
                          .count = int(smaller<int64_t>(kRun, left)),
                          .outer = item.outer,
                          .inner = item.inner};
      const Array<float, kRun> values = read_any<float>(lines, run);
      TILEGEMM_UNROLL
      for (int i = 0; i < kRun; ++i) fetched[i] = i < run.count ? values[i] : 0;
    }
    return fetched;
  }

  // Brings the item's flags into shared memory, and tells every thread whether any is set.
  static TILEGEMM_DEVICE bool read_flags(const Repair& repair, const WorkItem& item,
                                         Shared& shared) {
    const int thread = arch::thread_index(), index = thread % kSide;
    arch::sync_block();
    if (thread < kSide) {
      shared.flagged[thread] =
          index < item.rows && repair.launch.a_flags.at(item, item.row + index, 0);
    } else if (thread < 2 * kSide) {
      shared.flagged[thread] =
          index < item.columns && repair.b_flags.at(item, item.column + index, 0);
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
  // A cluster along K left no partial sums to mend.
  if (launch.cluster_k > 1) launch.splits = launch.cluster_k = 1;
  launch.order = order_items(launch, 1);
  // An odd number of blocks shares out a column of tiles as evenly as a row.
  launch_kernel<RepairKernel>(smaller<int64_t>(launch.order.items, 4 * device.multiprocessors - 1),
                              stream, repair);
}

}  // namespace tilegemm::detail
