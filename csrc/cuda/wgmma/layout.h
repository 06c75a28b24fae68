// All that follows from a wgmma tile's spec: its warps, registers and shared memory.
#pragma once

#include "cuda/arch/async_copy.h"
#include "cuda/arch/cluster.h"
#include "cuda/arch/mbarrier.h"
#include "cuda/arch/wgmma.h"
#include "cuda/pair_table.h"
#include "cuda/wgmma/params.h"
#include "epilogue/formula.h"
#include "kernels/forms.h"
#include "tile/arch.h"

namespace tilegemm::detail {

inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kInstructionM = 64;

// Where a lane's value i lies among 16 rows of sums, or of a in registers. Each 8 make a square.
TILEGEMM_DEVICE int row_in_square(int lane, int i) { return lane / 4 + i / 2 % 2 * 8; }
TILEGEMM_DEVICE int column_in_square(int lane, int i) { return lane % 4 * 2 + i / 4 * 8 + i % 2; }

// Where TMA puts the byte at `offset` of some lines.
template <int kLineBytes>
TILEGEMM_DEVICE uint32_t swizzled(uint32_t offset) {
  return offset ^ (offset / 128 % (kLineBytes / 16) * 16);
}

enum class Side { kA, kB };

// One block's share of a WorkItem, in the 32 bits that a launch's coordinates fit.
struct alignas(16) Task {
  int row, column;
  int rows, columns;  // Not positive where a block of a cluster is past an edge.
  uint32_t outer, inner;
  uint32_t split;
  int blank;
  int k_begin, depth;
  int steps;  // Stages of K, or kNoMoreTasks.
};
inline constexpr int kNoMoreTasks = -1;

// A block's place in its cluster. Ranks run down the rows of tiles, then across, then along K.
struct ClusterPlace {
  uint32_t m, n, k;

  // cluster_m and cluster_n are 1, 2 or 4, so half of each is its logarithm.
  TILEGEMM_DEVICE explicit ClusterPlace(const Launch& launch) {
    const uint32_t rank = sm90::rank_in_cluster();
    m = rank & (launch.cluster_m - 1);
    n = (rank >> launch.cluster_m / 2) & (launch.cluster_n - 1);
    k = rank >> (launch.cluster_m / 2 + launch.cluster_n / 2);
  }

  TILEGEMM_DEVICE uint32_t rank_of_split(const Launch& launch, uint32_t split) const {
    return m + launch.cluster_m * (n + launch.cluster_n * split);
  }

  // Masks of the ranks that have this block's rows of a, and its columns of b.
  TILEGEMM_DEVICE uint32_t blocks_in_row(const Launch& launch) const {
    const uint32_t every = launch.cluster_m == 1 ? 0xff : launch.cluster_m == 2 ? 0x55 : 0x11;
    const int size = launch.cluster_m * launch.cluster_n;
    return (every & ((1 << size) - 1)) << (m + size * k);
  }
  TILEGEMM_DEVICE uint32_t blocks_in_column(const Launch& launch) const {
    return ((1 << launch.cluster_m) - 1) << (rank_of_split(launch, k) - m);
  }
};

// A place in a ring of buffers, and the parity of its lap.
template <int kSize>
struct RingPosition {
  uint32_t index = 0;
  uint32_t phase = 0;

  template <int kSteps = 1>
  TILEGEMM_DEVICE void advance() {
    if ((index += kSteps) >= kSize) index = kSteps == 1 ? 0 : index - kSize, phase ^= 1;
  }

  TILEGEMM_DEVICE uint32_t previous() const { return (index == 0 ? kSize : index) - 1; }

  TILEGEMM_DEVICE void skip(uint32_t steps) {
    phase ^= (index + steps) / kSize & 1;
    index = (index + steps) % kSize;
  }
};

// An operand's part of a stage: planes of lines, as TMA writes them and wgmma reads them.
template <int kExtent_, int kStoredExtent, int kDepth, int kElementBytes, int kPlanes_,
          int kOffset_>
struct StagedOperand {
  static constexpr int kExtent = kExtent_;
  static constexpr int kPlanes = kPlanes_;
  static constexpr int kOffset = kOffset_;
  static constexpr int kRowBytes = kDepth * kElementBytes;
  static constexpr int kPlaneBytes = kStoredExtent * kRowBytes;
  static constexpr int kEnd = kOffset + kPlanes * kPlaneBytes;
  static_assert(kPlaneBytes % 1024 == 0, "swizzles act on addresses");

  // A K-major plane is one box, with a line for each row. An MN-major one is a box for each span.
  static constexpr int kSpan = span_of(kExtent, kElementBytes);
  static constexpr int kSpans = ceil_div(kExtent, kSpan);
  static constexpr int kSpanBytes = kSpan * kRowBytes;
  template <Major kMajor>
  static constexpr int kLineBytes = kMajor == Major::kK ? kRowBytes : kSpan * kElementBytes;

  // A chunk for each line, for UnalignedLines.
  static constexpr int kOverhangBytes = 16 * kSpans * kDepth;
};

template <class Config, class Program>
struct WgmmaLayout : Config {
  using Config::kBlockK, Config::kBlockM, Config::kBlockN, Config::kStages, Config::kWaveM;
  using Config::kDecoders, Config::kDecodesA;
  using Sum = typename Config::Sum;

  static constexpr bool kHasTerms = Config::kSums || kDecoders > 0 || kDecodesA;
  using Params = std::conditional_t<kHasTerms, WgmmaParamsWithTerms<Config::kSums ? kMostTerms : 1>,
                                    WgmmaParams>;

  // Of a pair, each b fills half of the block's columns.
  static constexpr int kProducts = Program::kProducts;
  static constexpr int kTileN = kBlockN / kProducts;

  static constexpr int kConsumers = Config::kThreads / kWarpgroupThreads - 1 - kDecoders;
  static constexpr int kTileWarps = kBlockM / kWaveM * kWarpgroupWarps;
  static constexpr int kRepeats = kWaveM / kInstructionM;
  static_assert(kConsumers * kWarpgroupWarps == kTileWarps * (Config::kPingpong ? 2 : 1));

  // A thread's sums, for one instruction after another. Each eight lie in a square of 16 x 16.
  using Sums = Array<Sum, kRepeats * kBlockN / 2>;

  // Those from this one on lie outside a tile that has only so many columns.
  static TILEGEMM_DEVICE int needed_sums(int columns) {
    return (kRepeats * kBlockN - kTileN) / 2 + (columns + 7) / 8 * 4;
  }

  // Of the epilogue. A warm-up of more sums than these would hold up the main loop.
  static constexpr bool kHasHalves =
      kIsFormula<Program> && std::is_same_v<Sum, float> && Config::kMath == Math::kNative;
  static constexpr bool kWarmsUp =
      kHasHalves && !Config::kPromotes && !kDecodesA && Sums::kSize <= 48;

  // The producer gives up registers only where the consumers need more than an even share.
  static constexpr bool kTradesRegisters = kConsumers * Config::kBlocksPerSm + kDecoders > 1;
  static constexpr int kOfThree = Config::kPromotes ? 160 : 152;
  static constexpr int kDecoderRegisters = 56;
  static constexpr int kConsumerRegisters = kDecoders > 0     ? Config::kRegisters
                                            : kConsumers == 1 ? 200
                                            : kConsumers == 2 ? 232
                                                              : kOfThree;
  static constexpr int kProducerRegisters = kDecoders > 0     ? 40
                                            : kConsumers == 1 ? 56
                                            : kConsumers == 2 ? 40
                                                              : 512 - 3 * kOfThree;
  static constexpr int kSpareRegisters = kConsumerRegisters - Sums::kSize;

  // Shared memory: the stages, each warp's slab buffers, a 4-bit a's table, two tiles' staged
  // vectors, tasks and barriers. Of split float32, b comes packed as three planes of bfloat16, and
  // the consumers split a.
  static constexpr bool kSplits = Config::kMath == Math::kSplit;
  using A = std::conditional_t<
      kDecodesA, StagedOperand<kBlockM, kBlockM, kBlockK / 2, 1, 1, 0>,
      StagedOperand<kBlockM, kBlockM, kBlockK, kSplits ? 4 : Config::kElementBytes, 1, 0>>;
  // Beside codes, a stage may be deeper than a line of b. Its planes then follow each other along
  // K.
  static constexpr int kPlaneK = kDecodesA ? 64 : kBlockK;
  using B = StagedOperand<kTileN, Config::kStoredN / kProducts, kPlaneK, Config::kElementBytes,
                          kSplits ? 3 : kProducts * kBlockK / kPlaneK, A::kEnd>;
  template <Side kSide>
  using Of = std::conditional_t<kSide == Side::kA, A, B>;
  static constexpr int kStageBytes =
      B::kEnd + (Config::kRealigns ? A::kOverhangBytes + B::kOverhangBytes : 0);
  static constexpr int kWarpSlabBytes = Config::kSlabBuffers * kSlabBytes;
  static constexpr int kSlabsOffset = kStages * kStageBytes;
  static constexpr int kTaskSlots = 4;
  static constexpr int kPairsOffset = kSlabsOffset + kConsumers * kWarpgroupWarps * kWarpSlabBytes;
  static constexpr int kVectorsOffset = kPairsOffset + kDecodesA * sizeof(PairTable);
  // The formula's scales take the room of the second tile's vectors.
  static constexpr bool kStagesScales = kIsFormula<Program> && Config::kStagesScales;
  static constexpr uint32_t kStagedVectors =
      Program::kStagedVectors | kStagesScales * (1 << slot::kAScale | 1 << slot::kBScale);
  static constexpr int kVectors = place_among(kStagedVectors), kVectorSets = kStagesScales ? 1 : 2;
  static constexpr int kVectorLength = round_up(larger(int{kBlockM}, int{kTileN}), arch::kWaveSize);
  static constexpr int kTasksOffset =
      kVectorsOffset + kVectorSets * kVectors * kVectorLength * sizeof(float);
  static constexpr int kBarriersOffset = kTasksOffset + kTaskSlots * sizeof(Task);
  static constexpr int kStageBarriers = kDecoders > 0 ? 3 : 2;
  static_assert(kBarriersOffset + 8 * (kStageBarriers * kStages + 2 * kTaskSlots + 4) <=
                Config::kSharedBytes);

  static TILEGEMM_DEVICE uint32_t address(int offset) {
    return arch::shared_address(arch::shared_memory()) + offset;
  }

  static TILEGEMM_DEVICE int slab_buffer(int warp, int index) {
    return kSlabsOffset + warp * kWarpSlabBytes + index * kSlabBytes;
  }

  static TILEGEMM_DEVICE PairTable& pairs() {
    return *reinterpret_cast<PairTable*>(arch::shared_memory() + kPairsOffset);
  }

  static TILEGEMM_DEVICE Task& task(int slot) {
    return reinterpret_cast<Task*>(arch::shared_memory() + kTasksOffset)[slot];
  }

  static TILEGEMM_DEVICE bool stages_vectors(const Launch& launch) {
    if (!kIsFormula<Program>) return kVectors > 0;
    const auto has = [&](int slot) { return launch.epilogue.inputs[slot].data != nullptr; };
    return has(slot::kBias) || (kStagesScales && (has(slot::kAScale) || has(slot::kBScale)));
  }

  // Tasks take turns with the sets of buffers.
  static TILEGEMM_DEVICE float* vectors(uint32_t count) {
    return reinterpret_cast<float*>(arch::shared_memory() + kVectorsOffset) +
           count % kVectorSets * kVectors * kVectorLength;
  }

  using Barrier = sm90::Mbarrier;
  static TILEGEMM_DEVICE Barrier barrier(int index) {
    return {address(kBarriersOffset + 8 * index)};
  }
  static TILEGEMM_DEVICE Barrier turn(int consumer) { return barrier(consumer); }
  static TILEGEMM_DEVICE Barrier vector_ready(uint32_t count) { return barrier(2 + count % 2); }
  static TILEGEMM_DEVICE Barrier posted(int slot) { return barrier(4 + slot); }
  static TILEGEMM_DEVICE Barrier done(int slot) { return barrier(4 + kTaskSlots + slot); }
  static TILEGEMM_DEVICE Barrier full(int stage) { return barrier(4 + 2 * kTaskSlots + stage); }
  static TILEGEMM_DEVICE Barrier empty(int stage) { return full(kStages + stage); }
  static TILEGEMM_DEVICE Barrier landed(int stage) { return full(2 * kStages + stage); }

  using Position = RingPosition<kStages>;
  using Slot = RingPosition<kTaskSlots>;

  static TILEGEMM_DEVICE const Task& await_task(Slot slot) {
    posted(slot.index).wait(slot.phase);
    return task(slot.index);
  }

  // Calls visit(term, the first of its steps that the task has, how many).
  template <class Visit>
  static TILEGEMM_DEVICE void for_each_term(const Params& params, const Task& task, Visit visit) {
    const int begin = sm90::uniform(task.k_begin) / kBlockK,
              end = begin + sm90::uniform(task.steps);
    TILEGEMM_NO_UNROLL
    for (int index = 0; index < (Config::kSums ? params.count : 1); ++index) {
      const WgmmaTerm& term = params.terms[index];
      const int first = larger(begin, term.first_step), steps = smaller(end, term.end_step) - first;
      if (steps > 0) visit(term, first - term.first_step, steps);
    }
  }

  static TILEGEMM_DEVICE void finish_task(Slot slot) {
    arch::sync_wave();
    if (sm90::elect_one()) done(slot.index).arrive();
  }
};

}  // namespace tilegemm::detail
