// The Hopper GEMM: persistent and warp-specialised, on TMA and wgmma.
//
//   scheduler   One thread of warpgroup 0. It posts this block's tasks in a ring, so that no other
//               warp spends time or registers on finding its next tile.
//   producers   Two threads of warpgroup 0, one for each operand. They fill a ring of stages, and
//               run on into the next tile while the consumers finish this one.
//   bias warp   The last warp of warpgroup 0. It brings each tile's bias to shared memory, as
//   float32. consumers   The other warpgroups. Cooperative ones share a tile by rows. Ping-pong
//   ones take
//               alternate tiles, so that one's epilogue hides behind the other's main loop.
//
//   posted[slot]     1 arrival, the scheduler's
//   done[slot]       an arrival from each producer, each consumer warp and the bias warp
//   bias_ready       an arrival from each lane of the bias warp
//   full[stage]      2 arrivals, the producers', and the bytes that each announces
//   empty[stage]     an arrival from each warp that read the stage, in each block of the cluster
//   turn[consumer]   ping-pong only: an arrival from each warp of the other consumer, once that has
//                    issued its tile's last wgmma
//
// The two blocks of a cluster take neighbouring tiles. Each loads half of the operand that they
// have in common, for both. No other block is ever waited for.
//
// Operand types and orders choose among copies of the short main loop at run time, so that a tile
// is one kernel, with one copy of the long epilogue.
#pragma once

#include "cuda/arch/tma.h"
#include "cuda/arch/wgmma.h"
#include "cuda/runtime.cuh"
#include "cuda/wgmma_epilogue.cuh"
#include "cuda/wgmma_layout.cuh"
#include "kernels/schedule.h"

namespace tilegemm::detail {

template <class Config>
struct WgmmaKernel {
  using Layout = WgmmaLayout<Config>;
  using Position = RingPosition<Config::kStages>;
  using Slot = RingPosition<Layout::kTaskSlots>;
  using Sums = typename Layout::Sums;

  static TILEGEMM_DEVICE int cluster_size(const Launch& launch) {
    return launch.cluster_m * launch.cluster_n;
  }

  // An int32 bias of an int32 result would not survive as float32, and is read where it is.
  static TILEGEMM_DEVICE bool stages_bias(const Launch& launch) {
    return launch.epilogue.bias.data && launch.epilogue.bias.type != DType::kInt32;
  }

  static TILEGEMM_DEVICE void run(const WgmmaParams& params) {
    // The shuffle tells the compiler that this is uniform, so descriptors stay in uniform
    // registers.
    const int warp = arch::shuffle(arch::thread_index() / arch::kWaveSize, 0);
    set_up(params, warp);
    if (warp < kWarpgroupWarps) {
      if constexpr (Layout::kTradesRegisters) sm90::shrink_registers<Layout::kProducerRegisters>();
      if (warp < 2 && sm90::elect_one()) produce(params, warp);
      if (warp == 2 && sm90::elect_one()) schedule(params.launch);
      if (warp == 3 && stages_bias(params.launch)) stage_bias(params.launch.epilogue.bias);
    } else {
      if constexpr (Layout::kTradesRegisters) sm90::grow_registers<Layout::kConsumerRegisters>();
      consume(params, warp - kWarpgroupWarps);
    }
  }

  // All that can be done while the kernel before this one still runs.
  static TILEGEMM_DEVICE void set_up(const WgmmaParams& params, int warp) {
    constexpr int kWarps = Config::kThreads / arch::kWaveSize;
    const int blocks = cluster_size(params.launch);
    arch::allow_next_kernel();
    if (sm90::elect_one()) {
      if (warp < 2 && params.launch.k > 0) sm90::prefetch_map(&params.operands[warp].map);
      if (warp == 3 && params.has_maps[0]) sm90::prefetch_map(&params.output_maps[0][0]);
      for (int stage = kWarps - 1 - warp; stage < Config::kStages; stage += kWarps) {
        Layout::full(stage).init(2);
        Layout::empty(stage).init(Layout::kTileWarpgroups * kWarpgroupWarps * blocks);
      }
      if (warp < Layout::kTaskSlots) {
        Layout::posted(warp).init(1);
        Layout::done(warp).init(2 + Layout::kConsumers * kWarpgroupWarps +
                                stages_bias(params.launch));
      }
      if (Config::kPingpong && warp < 2) Layout::turn(warp).init(kWarpgroupWarps);
      if (warp == 4 || warp == 5) Layout::bias_ready(warp).init(arch::kWaveSize);
      sm90::fence_mbarrier_init();
    }
    arch::sync_block();
    if (blocks > 1) sm90::sync_cluster();
  }

  static TILEGEMM_DEVICE void schedule(const Launch& launch) {
    // Only groups need global memory to find their tiles.
    if (launch.groups.axis != Groups::Axis::kNone) arch::wait_for_prior_kernel();
    const int pair_shift = cluster_size(launch) - 1;
    const int down = arch::block_index() & (launch.cluster_m - 1) ? Config::kBlockM : 0;
    const int across = arch::block_index() & (launch.cluster_n - 1) ? Config::kBlockN : 0;
    WorkQueue queue(launch, Config::kBlockM * launch.cluster_m, Config::kBlockN * launch.cluster_n,
                    arch::block_index() >> pair_shift, arch::block_count() >> pair_shift);
    for (Slot slot;; slot.advance()) {
      Layout::done(slot.index).wait(slot.phase ^ 1);
      Task& task = Layout::task(slot.index);
      WorkItem item;
      if (!queue.next(item)) {
        task.steps = kNoMoreTasks;
        return Layout::posted(slot.index).arrive();
      }
      task = {
          .row = int(item.row) + down,
          .column = int(item.column) + across,
          .rows = smaller(item.rows - down, int{Config::kBlockM}),
          .columns = smaller(item.columns - across, int{Config::kBlockN}),
          .k_begin = int(item.k_begin),
          .k_end = int(item.k_end),
          .outer = item.outer,
          .inner = item.inner,
          .split = item.split,
          .steps = int(uint32_t(item.k_end - item.k_begin + Config::kBlockK - 1) / Config::kBlockK),
          .blank = item.blank};
      Layout::posted(slot.index).arrive();
    }
  }

  static TILEGEMM_DEVICE const Task& await_task(Slot slot) {
    Layout::posted(slot.index).wait(slot.phase);
    return Layout::task(slot.index);
  }

  // Calls copy(offset in the operand's part of a stage, coordinates) for each box of one K step.
  template <class Copy>
  static TILEGEMM_DEVICE void for_each_box(const OperandLoad& load, int side, const Task& task,
                                           int k, Copy copy) {
    const int first = side == 0 ? task.row : task.column;
    const bool second_half = load.half_lines && arch::block_index() % 2;
    const int line = second_half ? load.half_lines : 0;
    Array<int, 5> at = {load.span ? first : k, (load.span ? k : first) + line,
                        load.varies_inner ? int(task.inner) : 0,
                        load.varies_outer ? int(task.outer) : 0, 0};
    int offset = second_half ? load.box_bytes / 2 : 0;
    TILEGEMM_NO_UNROLL
    for (int box = 0; box < load.boxes; ++box, at[0] += load.span, offset += load.box_bytes) {
      TILEGEMM_UNROLL
      for (at[4] = 0; at[4] < Layout::kPlanes; ++at[4]) {
        copy(offset + at[4] * (side == 0 ? Layout::kAPlaneBytes : Layout::kBPlaneBytes), at);
      }
    }
  }

  static TILEGEMM_DEVICE void produce(const WgmmaParams& params, int side) {
    const OperandLoad& load = params.operands[side];
    const int bytes = Layout::kPlanes * load.boxes * load.box_bytes;
    const uint32_t first_stage = Layout::address(side * Layout::kPlanes * Layout::kAPlaneBytes);

    if (const Task task = await_task({}); task.steps > 0 && (params.experiment & 1)) {
      const int end = smaller(task.k_end, task.k_begin + Config::kStages * Config::kBlockK);
      TILEGEMM_NO_UNROLL
      for (int k = task.k_begin; k < end; k += Config::kBlockK) {
        for_each_box(load, side, task, k,
                     [&](int, Array<int, 5> at) { sm90::prefetch_box(&load.map, at); });
      }
    }
    arch::wait_for_prior_kernel();

    Position position;
    for (Slot slot;; slot.advance()) {
      const Task task = await_task(slot);
      if (task.steps == kNoMoreTasks) break;
      TILEGEMM_NO_UNROLL
      for (int k = task.k_begin; k < task.k_end; k += Config::kBlockK, position.advance()) {
        const sm90::Mbarrier full = Layout::full(position.index);
        const uint32_t stage = first_stage + position.index * Layout::kStageBytes;
        Layout::empty(position.index).wait(position.phase ^ 1);
        full.arrive_expecting(bytes);
        for_each_box(load, side, task, k, [&](int offset, Array<int, 5> at) {
          load.half_lines ? sm90::load_box_to_pair(stage + offset, &load.map, at, full)
                          : sm90::load_box(stage + offset, &load.map, at, full);
        });
      }
      Layout::done(slot.index).arrive();
    }

    // A block must outlive the other's arrivals at its barriers.
    if (cluster_size(params.launch) > 1) {
      TILEGEMM_NO_UNROLL
      for (int stage = 0; stage < Config::kStages; ++stage, position.advance()) {
        Layout::empty(position.index).wait(position.phase ^ 1);
      }
    }
  }

  static TILEGEMM_DEVICE void stage_bias(const Matrix& bias) {
    const bool across = bias.column_stride != 0;  // Down the rows, if the operands were swapped.
    arch::wait_for_prior_kernel();
    Slot slot, previous_user;
    for (uint32_t count = 0;; ++count, slot.advance()) {
      const Task& task = await_task(slot);
      if (task.steps == kNoMoreTasks) break;
      if (count >= 2) {
        Layout::done(previous_user.index).wait(previous_user.phase);
        previous_user.advance();
      }
      const int length = task.blank ? 0 : across ? task.columns : task.rows;
      with_type<float, Types::kUsual>(bias.type, [&](auto stored) {
        const auto* first = origin<const decltype(stored)>(bias, task) +
                            task.row * bias.row_stride + task.column * bias.column_stride;
        _Pragma("unroll 4") for (int i = arch::thread_index() % arch::kWaveSize;
                                 i < Layout::kBiasLength; i += arch::kWaveSize) {
          const int64_t offset = i * (bias.row_stride + bias.column_stride);
          Layout::bias(count)[i] = i < length ? convert<float>(first[offset]) : 0;
        }
      });
      Layout::bias_ready(count).arrive();
      arch::sync_wave();
      if (sm90::elect_one()) Layout::done(slot.index).arrive();
    }
  }

  static TILEGEMM_DEVICE int first_row_of(int consumer) {
    return Config::kPingpong ? 0 : consumer * Config::kWaveM;
  }

  static TILEGEMM_DEVICE void consume(const WgmmaParams& params, int warp) {
    const Launch& launch = params.launch;
    const int consumer = uint32_t(warp) / kWarpgroupWarps;
    WgmmaEpilogue<Layout> epilogue(
        params, warp, first_row_of(consumer) + uint32_t(warp) % kWarpgroupWarps * kSlabRows);
    Position position;
    Slot slot;
    Sums sums = {};  // Out here, or ptxas keeps a second set for the first wgmma to overwrite.
    arch::wait_for_prior_kernel();

    for (uint32_t count = 0;; ++count, slot.advance()) {
      const Task& task = await_task(slot);
      const int steps = arch::shuffle(task.steps, 0);
      if (steps == kNoMoreTasks) break;
      if (Config::kPingpong && count % 2 != consumer) {
        position.skip(steps);
      } else {
        epilogue.prefetch(task);
        if (Config::kPingpong && count > 0) Layout::turn(consumer).wait((count - 1) / 2 % 2);
        multiply(params, task, steps, consumer, position, sums);
        if (stages_bias(launch)) Layout::bias_ready(count).wait(count / 2 % 2);
        epilogue.finish_tile(task, Layout::bias(count), sums);
      }
      arch::sync_wave();
      if (sm90::elect_one()) Layout::done(slot.index).arrive();
    }
    epilogue.drain();
  }

  static TILEGEMM_DEVICE void multiply(const WgmmaParams& params, const Task& task, uint32_t steps,
                                       int consumer, Position& position, Sums& sums) {
    const Launch& launch = params.launch;
    const sm90::Descriptor first_a =
        describe(launch.a_major, Config::kBlockM, first_row_of(consumer) * Layout::kLineBytes);
    const sm90::Descriptor first_b =
        describe(launch.b_major, Config::kBlockN, Layout::kPlanes * Layout::kAPlaneBytes);
    const int form = Config::form_of(launch);

    // Issues and commits a stage's instructions for 64 rows.
    const auto issue = [&](typename Layout::Fragment& fragment, int repeat, bool accumulate) {
      const uint32_t stage = position.index * Layout::kStageBytes;
      const sm90::Descriptor a = first_a + (stage + repeat * kInstructionM * Layout::kLineBytes);
      Config::issue_stage(fragment, form, a.bits(), (first_b + stage).bits(), accumulate);
    };
    const auto release = [&](uint32_t stage) {
      Layout::empty(stage).arrive_in_block(arch::thread_index() % arch::kWaveSize,
                                           cluster_size(launch));
    };

    if constexpr (Config::kPromotes) {
      // Tensor cores truncate as they add. So each stage is summed apart, and added in float32.
      sums = {};
      TILEGEMM_NO_UNROLL
      for (uint32_t step = 0; step < steps; ++step, position.advance()) {
        Layout::full(position.index).wait(position.phase);
        TILEGEMM_UNROLL
        for (int repeat = 0; repeat < Layout::kRepeats; ++repeat) {
          typename Layout::Fragment part;
          issue(part, repeat, false);
          sm90::wait_for_wgmma<0>();
          sm90::pin(part);
          if (repeat + 1 == Layout::kRepeats) release(position.index);
          TILEGEMM_UNROLL
          for (int i = 0; i < part.kSize; ++i) sums[repeat][i] += part[i];
        }
      }
      pass_turn(consumer);
    } else {
      uint32_t previous = 0;
      TILEGEMM_NO_UNROLL
      for (uint32_t step = 0; step < steps; ++step, position.advance()) {
        Layout::full(position.index).wait(position.phase);
        if (!Config::kKMajorOnly && step + 1 == steps &&
            launch.groups.axis == Groups::Axis::kDepth) {
          clear_past_group(position.index, task, consumer);
        }
        TILEGEMM_UNROLL
        for (int repeat = 0; repeat < Layout::kRepeats; ++repeat) {
          issue(sums[repeat], repeat, step > 0);
        }
        sm90::wait_for_wgmma<Layout::kRepeats>();
        if (step > 0) release(previous);
        previous = position.index;
      }
      pass_turn(consumer);
      sm90::wait_for_wgmma<0>();
      TILEGEMM_UNROLL
      for (int repeat = 0; repeat < Layout::kRepeats; ++repeat) sm90::pin(sums[repeat]);
      if (steps > 0) release(previous);
    }
  }

  // An operand of `extent` rows, `offset` bytes into the first stage.
  static TILEGEMM_DEVICE sm90::Descriptor describe(Major major, int extent, int offset) {
    const int mn_line_bytes = 2 * span_of(extent);
    return major == Major::kK ? sm90::Descriptor::at(Layout::address(offset), Layout::kLineBytes, 0)
                              : sm90::Descriptor::at(Layout::address(offset), mn_line_bytes,
                                                     Config::kBlockK * mn_line_bytes);
  }

  // A group's last stage runs on into the next group's rows of K. Both operands are cleared there,
  // since zero times a neighbour's NaN would still spoil the sum.
  static TILEGEMM_DEVICE void clear_past_group(uint32_t stage, const Task& task, int consumer) {
    constexpr int kThreads = Layout::kTileWarpgroups * kWarpgroupThreads;
    const uint32_t kept = uint32_t(task.k_end - task.k_begin) % Config::kBlockK;
    if (kept == 0) return;
    char* const base = arch::shared_memory() + stage * Layout::kStageBytes;
    TILEGEMM_NO_UNROLL
    for (uint32_t offset = (arch::thread_index() - kWarpgroupThreads) % kThreads * 16;
         offset < Layout::kStageBytes; offset += kThreads * 16) {
      const uint32_t line = offset < Layout::kAPlaneBytes ? offset / (2 * span_of(Config::kBlockM))
                                                          : offset / (2 * span_of(Config::kBlockN));
      if (line % Config::kBlockK >= kept) *reinterpret_cast<Vector<int, 4>*>(base + offset) = {};
    }
    sm90::fence_shared_writes();
    sm90::sync_threads(Config::kPingpong ? 1 + consumer : 1, kThreads);
  }

  static TILEGEMM_DEVICE void pass_turn(int consumer) {
    if (Config::kPingpong && sm90::elect_one()) Layout::turn(1 - consumer).arrive();
  }
};

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kBlocksPerSm)
    tilegemm_wgmma(const __grid_constant__ WgmmaParams params) {
  if constexpr (Config::kOnTarget) WgmmaKernel<Config>::run(params);
}

template <class Config>
void launch_wgmma(const Launch& launch, const Stream& stream) {
  static PreparedDevices prepared;
  WgmmaParams params;
  fill_wgmma_params(
      params, launch,
      {Config::kBlockM, Config::kBlockN, Config::kBlockK, Config::kSlabColumns, Config::kMath},
      stream.device);
  launch_entry(
      reinterpret_cast<const void*>(&tilegemm_wgmma<Config>), prepared,
      {launch.blocks, Config::kThreads, Config::kSharedBytes, launch.cluster_m * launch.cluster_n},
      stream, &params);
}

}  // namespace tilegemm::detail
