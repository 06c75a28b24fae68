// The Hopper GEMM: persistent and warp-specialised, on TMA and wgmma.
//
// The first warpgroup serves the others, a job to each warp:
//
// - The scheduler posts this block's tasks in a ring, so that no other warp spends time or
//   registers on finding its next tile.
// - Two producers, one for each operand, fill a ring of stages. They run on into the next tile
//   while the consumers finish this one.
// - The vector warp brings each tile's part of some inputs, such as the bias, to shared memory.
//
// The other warpgroups are consumers. Cooperative ones share a tile by rows. Ping-pong ones take
// alternate tiles, so that one's epilogue hides behind the other's main loop. A tile for 4-bit
// weights has decoders too, which stand between the producer of b and the consumers.
//
//   posted[slot]     the scheduler arrives
//   done[slot]       every other warp that has a job arrives
//   full[stage]      both producers arrive, and announce their bytes. Without TMA, each lane does.
//   landed[stage]    with decoders, b's producer arrives here instead, and their warps at `full`
//   empty[stage]     each warp that read the stage arrives, from each block that shares an operand
//   turn[consumer]   each warp of the other consumer arrives, once it has issued its last wgmma
//   vector_ready[2]  each lane of the vector warp arrives
//
// A cluster's blocks take neighbouring tiles, and each loads a part of the operands that they have
// in common, for all of them. Or they split one tile's K, and add up through shared memory. No
// block ever waits for one outside its cluster.
//
// Operand types and orders choose among copies of the short loops at run time, so that a tile is
// one kernel, with one copy of the epilogue.
#pragma once

#include "cuda/wgmma/consumer.h"
#include "cuda/wgmma/decoder.h"
#include "cuda/wgmma/layout.h"
#include "cuda/wgmma/producer.h"
#include "epilogue/element_types.h"
#include "kernels/schedule.h"

namespace tilegemm::detail {

template <class Config, class Program>
struct WgmmaKernel {
  using Layout = WgmmaLayout<Config, Program>;
  using Params = typename Layout::Params;
  static constexpr bool kOnTarget = Config::kOnTarget;
  static constexpr bool kAwaitsPriorKernel = true;
  static constexpr int kThreads = Config::kThreads;
  static constexpr int kMinBlocks = Config::kBlocksPerSm;
  static constexpr int kSharedBytes = Config::kSharedBytes;

  using Slot = typename Layout::Slot;
  static constexpr int kStartBarrier = 3;  // The consumers have 1 and 2, and decoders the rest.

  static TILEGEMM_DEVICE void run(const Params& params) {
    const int warp = sm90::uniform(arch::thread_index() / arch::kWaveSize);
    const Launch& launch = params.launch;
    const ClusterPlace place(launch);
    arch::allow_next_kernel();
    if (warp < kWarpgroupWarps) {
      if constexpr (Layout::kTradesRegisters) sm90::shrink_registers<Layout::kProducerRegisters>();
      if (warp == 2) return schedule(launch, place);
      if (sm90::elect_one()) prefetch_map(params, warp);
      await_barriers(launch);
      if (warp == 0) return WgmmaProducer<Layout, Side::kA>::run(params, place);
      if (warp == 1) return WgmmaProducer<Layout, Side::kB>::run(params, place);
      if constexpr (Layout::kVectors > 0) {
        if (Layout::stages_vectors(launch)) stage_vectors(launch.epilogue);
      }
    } else if (const int team = warp / kWarpgroupWarps - 1 - Layout::kConsumers;
               Layout::kDecoders > 0 && team >= 0) {
      if constexpr (Layout::kDecoders > 0) {
        sm90::shrink_registers<Layout::kDecoderRegisters>();
        await_barriers(launch);
        WgmmaDecoder<Layout>(params, team).run();
      }
    } else {
      if (sm90::elect_one()) init_stage_barriers(launch, warp - kWarpgroupWarps);
      await_barriers(launch);
      prefetch_operands(params);
      if constexpr (Layout::kTradesRegisters) sm90::grow_registers<Layout::kConsumerRegisters>();
      WgmmaConsumer<Layout, Program>(params, warp - kWarpgroupWarps, place).run();
    }
  }

  // A kernel's start costs 8 clocks an instruction, so every warp does a share of it.
  static TILEGEMM_DEVICE void prefetch_map(const Params& params, int warp) {
    if constexpr (Layout::kHasTerms) {
      TILEGEMM_NO_UNROLL
      for (int index = 0; index < params.count && warp < 2; ++index)
        sm90::prefetch_map(warp == 0 ? &params.terms[index].a_map : params.terms[index].b_maps);
    }
    const bool has_map = warp == 0   ? params.a.has_map
                         : warp == 1 ? params.b.has_map
                                     : params.mapped_outputs & 1;
    if (has_map)
      sm90::prefetch_map(warp == 0   ? &params.a_map
                         : warp == 1 ? params.b_maps
                                     : params.output_maps[0]);
  }

  static TILEGEMM_DEVICE void init_stage_barriers(const Launch& launch, int consumer_warp) {
    constexpr int kWarps = Layout::kConsumers * kWarpgroupWarps;
    const int unaligned = Config::kRealigns ? launch.a_unaligned + launch.b_unaligned : 0;
    TILEGEMM_UNROLL
    for (int first = 0; first < Config::kStages; first += kWarps) {
      const int stage = first + consumer_warp;
      if (stage >= Config::kStages) break;
      const int of_b = Layout::kDecoders > 0 ? kWarpgroupWarps : 1;
      Layout::full(stage).init(1 + of_b + unaligned * (arch::kWaveSize - 1));
      if (Layout::kDecoders > 0) Layout::landed(stage).init(1);
      Layout::empty(stage).init(Layout::kTileWarps * (launch.cluster_m + launch.cluster_n - 1));
    }
    if (Config::kPingpong && consumer_warp / 2 == 3)
      Layout::turn(consumer_warp % 2).init(kWarpgroupWarps);
    if (consumer_warp / 2 == 1) Layout::vector_ready(consumer_warp).init(arch::kWaveSize);
    sm90::fence_mbarrier_init();
  }

  static TILEGEMM_DEVICE bool shares_operands(const Launch& launch) {
    return launch.cluster_m + launch.cluster_n > 2;
  }

  static TILEGEMM_DEVICE void await_barriers(const Launch& launch) {
    sm90::sync_threads(kStartBarrier, Config::kThreads);
    if (!shares_operands(launch)) return;
    sm90::arrive_at_cluster();
    sm90::wait_for_cluster();
  }

  static TILEGEMM_DEVICE void prefetch_operands(const WgmmaParams& params) {
    constexpr uint32_t kFetchers = Layout::kConsumers * kWarpgroupThreads;
    const uint32_t first =
        arch::block_index() * kFetchers + arch::thread_index() - kWarpgroupThreads;
    TILEGEMM_NO_UNROLL
    for (const Prefetch& prefetch : params.prefetches) {
      TILEGEMM_NO_UNROLL
      for (uint32_t piece = first; piece < prefetch.pieces;
           piece += arch::block_count() * kFetchers) {
        const uint32_t line = piece / prefetch.pieces_per_line;
        arch::prefetch_to_l2(prefetch.data + line * prefetch.line_stride +
                             (piece - line * prefetch.pieces_per_line) * kPrefetchBytes);
      }
    }
  }

  // It uses no barriers but its own, and so can find the first tile while the others set up.
  static TILEGEMM_DEVICE void schedule(const Launch& launch, ClusterPlace place) {
    constexpr int kWarps = Config::kThreads / arch::kWaveSize;
    if (sm90::elect_one()) {
      TILEGEMM_UNROLL
      for (int slot = 0; slot < Layout::kTaskSlots; ++slot) {
        Layout::posted(slot).init(1);
        Layout::done(slot).init(kWarps - (Layout::stages_vectors(launch) ? 1 : 2));
      }
    }
    arch::sync_wave();
    sm90::arrive_among_threads(kStartBarrier, Config::kThreads);
    if (shares_operands(launch)) sm90::arrive_at_cluster();

    WorkQueue queue(launch, Config::kBlockM * launch.cluster_m, Layout::kTileN * launch.cluster_n,
                    sm90::cluster_index(), sm90::cluster_count());
    if (sm90::elect_one()) {
      if (launch.groups.axis == Groups::Axis::kNone) {
        post_tasks(place, [&](WorkItem& item) { return queue.next_dense(item, place.k); });
      } else {
        arch::wait_for_prior_kernel();  // Only groups need global memory to find their tiles.
        post_tasks(place, [&](WorkItem& item) { return queue.next_grouped(item); });
      }
    }
    arch::sync_wave();
    if (shares_operands(launch)) sm90::wait_for_cluster();
  }

  template <class Next>
  static TILEGEMM_DEVICE void post_tasks(ClusterPlace place, Next next) {
    const int down = place.m * Config::kBlockM, across = place.n * Layout::kTileN;
    Slot slot;
    for (WorkItem item; next(item);) {
      const uint32_t depth = uint32_t(item.k_end) - uint32_t(item.k_begin);
      Layout::task(slot.index) = {.row = int(item.row) + down,
                                  .column = int(item.column) + across,
                                  .rows = smaller(item.rows - down, int{Config::kBlockM}),
                                  .columns = smaller(item.columns - across, int{Layout::kTileN}),
                                  .outer = item.outer,
                                  .inner = item.inner,
                                  .split = item.split,
                                  .blank = item.blank,
                                  .k_begin = int(item.k_begin),
                                  .depth = int(depth),
                                  .steps = int((depth + Config::kBlockK - 1) / Config::kBlockK)};
      Layout::posted(slot.index).arrive();
      slot.advance();
      Layout::done(slot.index).wait(slot.phase ^ 1);
    }
    Layout::task(slot.index).steps = kNoMoreTasks;
    Layout::posted(slot.index).arrive();
  }

  using Entries = Array<float, Layout::kVectorLength / arch::kWaveSize>;

  // A lane's share, as 32-bit values: floats, or the bits of integers.
  static TILEGEMM_DEVICE Entries load_vector(const Matrix& vector, const Task& task, int lane) {
    const int length = vector.column_stride != 0 ? task.columns : task.rows;
    Entries entries;
    with_type<float, UsualTypes>(vector.type, [&]<class Stored>(Stored) TILEGEMM_INLINE_LAMBDA {
      const Stored* first = origin<const Stored>(vector, task) + task.row * vector.row_stride +
                            task.column * vector.column_stride;
      Array<Stored, Entries::kSize> loaded = {};
      TILEGEMM_UNROLL
      for (int i = 0, at = lane; i < Entries::kSize; ++i, at += arch::kWaveSize) {
        if (at < length) loaded[i] = first[at * (vector.row_stride + vector.column_stride)];
      }
      entries = convert_each<float>(loaded);
    });
    return entries;
  }

  static TILEGEMM_DEVICE void stage_vectors(const Epilogue& epilogue) {
    arch::wait_for_prior_kernel();
    Slot slot, previous_user;
    for (uint32_t count = 0;; ++count, slot.advance()) {
      const Task& task = Layout::await_task(slot);
      if (task.steps == kNoMoreTasks) break;
      const int lane = sm90::fresh_lane_index();
      const auto await_buffers = [&]() TILEGEMM_INLINE_LAMBDA {
        if (count < Layout::kVectorSets) return;
        Layout::done(previous_user.index).wait(previous_user.phase);
        previous_user.advance();
      };
      const auto put = [&](int place, const Entries& entries) TILEGEMM_INLINE_LAMBDA {
        float* const first = Layout::vectors(count) + place * Layout::kVectorLength + lane;
        TILEGEMM_UNROLL
        for (int i = 0; i < Entries::kSize; ++i) first[i * arch::kWaveSize] = entries[i];
      };
      if constexpr (Layout::kStagesScales) {  // One at a time, for want of registers.
        await_buffers();
        TILEGEMM_NO_UNROLL
        for (int input = 0, place = 0; place < Layout::kVectors; ++input) {
          if (!(Layout::kStagedVectors >> input & 1)) continue;
          const Matrix& vector = epilogue.inputs[input];
          if (vector.data) put(place, load_vector(vector, task, lane));
          ++place;
        }
      } else {  // Loads go first: once the buffers are free, a short main loop would not hide them.
        Entries entries[Layout::kVectors];
        TILEGEMM_UNROLL
        for (int input = 0; input < kInputSlots; ++input) {
          if (!(Layout::kStagedVectors >> input & 1)) continue;
          entries[place_among(Layout::kStagedVectors, input)] =
              load_vector(epilogue.inputs[input], task, lane);
        }
        await_buffers();
        TILEGEMM_UNROLL
        for (int place = 0; place < Layout::kVectors; ++place) put(place, entries[place]);
      }
      arch::sync_wave();
      Layout::vector_ready(count).arrive();
      Layout::finish_task(slot);
    }
  }
};

}  // namespace tilegemm::detail
