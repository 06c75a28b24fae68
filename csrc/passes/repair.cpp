// Redoes with plain FMA the few results that split float32 can't give: those whose scaled sum has
// overflowed. Only a huge value, which raises a flag, can do that, so nearly always it just exits.
#include "epilogue/formula.h"
#include "epilogue/run_subtile.h"
#include "kernels/chunk.h"
#include "kernels/schedule.h"
#include "kernels/split.h"
#include "launch/built_kernel.h"
#include "passes/parts.h"
#include "passes/passes.h"

namespace tilegemm::detail {
namespace {

struct RepairKernel {
  // Larger tiles would spread one bad row over too few multiprocessors.
  static constexpr int kSide = 64;
  static constexpr int kDepth = 64;
  static constexpr int kThreads = 256;
  static constexpr int kMinBlocks = 2;
  static constexpr bool kOnTarget = true;
  static constexpr int kPerThread = 4;  // Rows, and columns. They are kAcross apart.
  static constexpr int kAcross = kSide / kPerThread;

  using Quad = Vector<float, 4>;
  struct Lines {
    Quad values[kSide][kDepth / 4 + 1];  // One more, so that neighbours use other banks.
    bool is_huge[kSide];                 // Anywhere along K.
  };
  struct Shared {
    Lines a, b;
    bool has_work;
  };
  static constexpr int kSharedBytes = sizeof(Shared);

  static constexpr int kRun = kSide * kDepth / kThreads;  // That a thread fetches.
  using Fetched = Array<float, kRun>;
  using Sums = Array<float, kPerThread * kPerThread>;

  static TILEGEMM_DEVICE void run(const Repair& repair) {
    const Launch& launch = repair.launch;
    Shared& shared = *reinterpret_cast<Shared*>(arch::shared_memory());
    if (!in_any_thread(finds_flag(launch.split_flags), shared)) return;

    WorkQueue queue(launch, kSide, kSide, arch::block_index(), arch::block_count());
    for (WorkItem item; queue.next_dense(item);) {
      const uint32_t suspects = find_suspects(launch, item);
      if (!in_any_thread(suspects, shared)) continue;
      Sums sums = multiply(repair, item, shared);
      TILEGEMM_NO_UNROLL
      for (int index = 0; index < Sums::kSize; ++index) {
        // The others keep their bits, which so depend on no other row or column.
        const bool is_huge = shared.a.is_huge[row_of(index)] || shared.b.is_huge[column_of(index)];
        if (is_huge && suspects >> index & 1)
          finish_run<Formula<>>(launch.epilogue, element(launch, item, index),
                                Array<float, 1>{sums[0]});
        TILEGEMM_UNROLL
        for (int next = 1; next < Sums::kSize; ++next) sums[next - 1] = sums[next];
      }
    }
  }

  static TILEGEMM_DEVICE bool finds_flag(const SplitFlags& flags) {
    uint32_t found = 0;
    for (uint32_t i = arch::thread_index(); i < flags.count / sizeof(Chunk); i += kThreads) {
      const Chunk chunk = reinterpret_cast<const Chunk*>(flags.bytes)[i];
      found |= chunk.elements[0] | chunk.elements[1] | chunk.elements[2] | chunk.elements[3];
    }
    return found;
  }

  // Of one of this thread's elements, in the tile.
  static TILEGEMM_DEVICE int row_of(int index) {
    return arch::thread_index() / kAcross + index / kPerThread * kAcross;
  }
  static TILEGEMM_DEVICE int column_of(int index) {
    return arch::thread_index() % kAcross + index % kPerThread * kAcross;
  }

  static TILEGEMM_DEVICE Run<1> element(const Launch& launch, const WorkItem& item, int index) {
    return {.row = item.row + row_of(index),
            .column = item.column + column_of(index),
            .outer = item.outer,
            .inner = item.inner,
            .split_offset = item.split * launch.split_stride};
  }

  // A bit for each element. An overflow leaves it infinite or NaN, unless an activation hides that.
  static TILEGEMM_DEVICE uint32_t find_suspects(const Launch& launch, const WorkItem& item) {
    const Matrix& d = launch.epilogue.outputs[slot::kD];
    uint32_t suspects = 0;
    with_type<float, UsualTypes>(d.type, [&]<class T>(T) TILEGEMM_INLINE_LAMBDA {
      TILEGEMM_UNROLL
      for (int index = 0; index < Sums::kSize; ++index) {
        const Run<1> at = element(launch, item, index);
        if (at.row >= launch.m || at.column >= launch.n) continue;
        const float result = convert<float>(at.first<T>(d)[at.split_offset]);
        const bool is_finite = result == result && !is_infinite(result);
        suspects |= (!is_finite || launch.epilogue.activation != Transform::kNone) << index;
      }
    });
    return suspects;
  }

  static TILEGEMM_DEVICE bool in_any_thread(bool mine, Shared& shared) {
    arch::sync_block();
    if (arch::thread_index() == 0) shared.has_work = false;
    arch::sync_block();
    if (mine) shared.has_work = true;
    arch::sync_block();
    return shared.has_work;
  }

  // Each step fetches one slice of K while it multiplies the one before.
  static TILEGEMM_DEVICE Sums multiply(const Repair& repair, const WorkItem& item, Shared& shared) {
    const Parts a_parts = repair.is_in_parts ? Parts::kSideBySide : Parts::kNone;
    const Parts b_parts = repair.is_in_parts ? Parts::kBlocks : Parts::kNone;
    Matrix b_lines = transposed(repair.launch.b);
    b_lines.conjugated ^= repair.is_in_parts;
    Sums sums = {};
    shared.a.is_huge[fetched_line()] = shared.b.is_huge[fetched_line()] = false;
    for (int64_t k = item.k_begin; k < item.k_end + kDepth; k += kDepth) {
      const Fetched a = fetch(repair.launch.a, a_parts, item, item.row, item.rows, k);
      const Fetched b = fetch(b_lines, b_parts, item, item.column, item.columns, k);
      if (k > item.k_begin) add_products(shared, sums);
      arch::sync_block();
      store(a, shared.a, repair.launch.split_flags.limit);
      store(b, shared.b, repair.launch.split_flags.limit);
      arch::sync_block();
    }
    return sums;
  }

  static TILEGEMM_DEVICE void add_products(const Shared& shared, Sums& sums) {
    TILEGEMM_NO_UNROLL
    for (int quad = 0; quad < kDepth / 4; ++quad) {
      Quad a[kPerThread], b[kPerThread];
      TILEGEMM_UNROLL
      for (int i = 0; i < kPerThread; ++i) {
        a[i] = shared.a.values[row_of(i * kPerThread)][quad];
        b[i] = shared.b.values[column_of(i)][quad];
      }
      TILEGEMM_UNROLL
      for (int step = 0; step < 4 * Sums::kSize; ++step) {
        const int k = step / Sums::kSize, index = step % Sums::kSize;
        sums[index] = multiply_add(a[index / kPerThread].elements[k],
                                   b[index % kPerThread].elements[k], sums[index]);
      }
    }
  }

  static TILEGEMM_DEVICE int fetched_line() { return arch::thread_index() / (kDepth / kRun); }
  static TILEGEMM_DEVICE int fetched_k() { return arch::thread_index() % (kDepth / kRun) * kRun; }

  // The operands are the caller's, so they may have another type, bits and a transform.
  static TILEGEMM_DEVICE Fetched fetch(const Matrix& lines, Parts parts, const WorkItem& item,
                                       int64_t first_line, int count, int64_t k) {
    const int64_t left = item.k_end - k - fetched_k();
    if (fetched_line() >= count || left <= 0) return {};
    const Run<kRun> run{.row = first_line + fetched_line(),
                        .column = k + fetched_k(),
                        .count = int(smaller<int64_t>(kRun, left)),
                        .outer = item.outer,
                        .inner = item.inner};
    Fetched values =
        parts == Parts::kNone ? read_any<float>(lines, run) : read_parts<float>(lines, parts, run);
    TILEGEMM_UNROLL
    for (int i = 0; i < kRun; ++i) values[i] = i < run.count ? values[i] : 0;
    return values;
  }

  static TILEGEMM_DEVICE void store(const Fetched& values, Lines& lines, float limit) {
    TILEGEMM_UNROLL
    for (int i = 0; i < kRun; i += 4) {
      lines.values[fetched_line()][(fetched_k() + i) / 4] = {values[i], values[i + 1],
                                                             values[i + 2], values[i + 3]};
    }
    bool is_huge = false;
    TILEGEMM_UNROLL
    for (int i = 0; i < kRun; ++i) is_huge |= is_too_large(values[i], limit);
    if (is_huge) lines.is_huge[fetched_line()] = true;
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
  launch.triangle = {};
  // An odd number of blocks shares out a column of tiles as evenly as a row.
  launch_kernel<RepairKernel>(
      smaller<int64_t>(launch.order.items, RepairKernel::kMinBlocks * device.multiprocessors - 1),
      stream, repair);
}

}  // namespace tilegemm::detail
