// All that follows from a wgmma tile's spec: its warps, registers and shared memory.
#pragma once

#include "cuda/arch/async_copy.h"
#include "cuda/arch/mbarrier.h"
#include "cuda/wgmma_params.h"
#include "tile/arch.h"

namespace tilegemm::detail {

inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kInstructionM = 64;

// One block's share of a WorkItem, in the 32 bits that a launch's coordinates fit.
struct alignas(16) Task {
  int row, column;
  int rows, columns;  // Not positive where the second block of a cluster is past an edge.
  int k_begin, k_end;
  uint32_t outer, inner;
  uint32_t split;
  int steps;  // Stages of K, or kNoMoreTasks.
  int blank;
};
inline constexpr int kNoMoreTasks = -1;

// A place in a ring of buffers, and the parity of its lap.
template <int kSize>
struct RingPosition {
  uint32_t index = 0;
  uint32_t phase = 0;

  TILEGEMM_DEVICE void advance() {
    if (++index == kSize) index = 0, phase ^= 1;
  }

  TILEGEMM_DEVICE void skip(uint32_t steps) {
    phase ^= (index + steps) / kSize & 1;
    index = (index + steps) % kSize;
  }
};

template <class Config>
struct WgmmaLayout : Config {
  using Config::kBlockK, Config::kBlockM, Config::kBlockN, Config::kStages, Config::kWaveM;
  using Sum = typename Config::Sum;

  static constexpr int kConsumers = Config::kThreads / kWarpgroupThreads - 1;
  static constexpr int kTileWarpgroups = kBlockM / kWaveM;
  static constexpr int kRepeats = kWaveM / kInstructionM;
  static_assert(kConsumers == kTileWarpgroups * (Config::kPingpong ? 2 : 1));

  // A thread's sums for one instruction: number i is in row lane / 4 + 8 * (i / 2 % 2) of its
  // warp's 16, and column 8 * (i / 4) + 2 * (lane % 4) + i % 2.
  using Fragment = Array<Sum, kBlockN / 2>;
  using Sums = Array<Fragment, kRepeats>;

  // The producer gives up registers only where the consumers need more than an even share.
  static constexpr bool kTradesRegisters = kConsumers > 1;
  static constexpr int kProducerRegisters = kConsumers == 2 ? 40 : 32;
  static constexpr int kConsumerRegisters = kConsumers == 2 ? 232 : 160;

  // Shared memory: the stages, each warp's slab buffers, two tiles' bias, tasks and barriers.
  static constexpr int kPlanes = Config::kMath == Math::kSplit ? 3 : 1;
  static constexpr int kLineBytes = kBlockK * Config::kElementBytes;
  static constexpr int kAPlaneBytes = kBlockM * kLineBytes;
  static constexpr int kBPlaneBytes = Config::kStoredN * kLineBytes;
  static constexpr int kStageBytes = kPlanes * (kAPlaneBytes + kBPlaneBytes);
  static constexpr int kSlabBytes = kSlabRows * Config::kSlabColumns * 2;
  static constexpr int kWarpSlabBytes = Config::kSlabBuffers * kSlabBytes;
  static constexpr int kSlabsOffset = kStages * kStageBytes;
  static constexpr int kTaskSlots = 4;
  static constexpr int kBiasOffset = kSlabsOffset + kConsumers * kWarpgroupWarps * kWarpSlabBytes;
  static constexpr int kBiasLength = 256;
  static constexpr int kTasksOffset = kBiasOffset + 2 * kBiasLength * sizeof(float);
  static constexpr int kBarriersOffset = kTasksOffset + kTaskSlots * sizeof(Task);
  static_assert(kAPlaneBytes % 1024 == 0 && kBPlaneBytes % 1024 == 0, "swizzles act on addresses");
  static_assert(kBarriersOffset + 8 * (2 * kStages + 2 * kTaskSlots + 4) <= Config::kSharedBytes);

  static TILEGEMM_DEVICE uint32_t address(int offset) {
    return arch::shared_address(arch::shared_memory()) + offset;
  }

  static TILEGEMM_DEVICE Task& task(int slot) {
    return reinterpret_cast<Task*>(arch::shared_memory() + kTasksOffset)[slot];
  }

  // Tasks take turns with two buffers.
  static TILEGEMM_DEVICE float* bias(uint32_t count) {
    return reinterpret_cast<float*>(arch::shared_memory() + kBiasOffset) + count % 2 * kBiasLength;
  }

  using Barrier = sm90::Mbarrier;
  static TILEGEMM_DEVICE Barrier barrier(int index) {
    return {address(kBarriersOffset + 8 * index)};
  }
  static TILEGEMM_DEVICE Barrier turn(int consumer) { return barrier(consumer); }
  static TILEGEMM_DEVICE Barrier bias_ready(uint32_t count) { return barrier(2 + count % 2); }
  static TILEGEMM_DEVICE Barrier posted(int slot) { return barrier(4 + slot); }
  static TILEGEMM_DEVICE Barrier done(int slot) { return barrier(4 + kTaskSlots + slot); }
  static TILEGEMM_DEVICE Barrier full(int stage) { return barrier(4 + 2 * kTaskSlots + stage); }
  static TILEGEMM_DEVICE Barrier empty(int stage) { return full(kStages + stage); }
};

}  // namespace tilegemm::detail
