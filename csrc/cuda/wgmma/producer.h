// The warp of the wgmma kernel that loads one operand. kernel.h has the protocol.
#pragma once

#include "cuda/arch/tma.h"
#include "cuda/wgmma/layout.h"
#include "cuda/wgmma/unaligned_lines.h"

namespace tilegemm::detail {

// The whole warp runs the loop, so that its state stays in the uniform registers that TMA reads:
// a small tile leaves only a hundred clocks for each stage.
template <class Layout, Side kSide>
struct WgmmaProducer {
  static constexpr bool kIsA = kSide == Side::kA;
  using Params = typename Layout::Params;
  using Operand = typename Layout::template Of<kSide>;

  static TILEGEMM_DEVICE void run(const Params& params, ClusterPlace place) {
    const Launch& launch = params.launch;
    const uint32_t sharers = kIsA ? place.blocks_in_row(launch) : place.blocks_in_column(launch);
    with_major<kIsA ? Layout::kMajorsOfA : Layout::kMajorsOfB>(
        kIsA ? launch.a_major : launch.b_major, [&](auto major) {
          if constexpr (Layout::kRealigns) {
            if (kIsA ? launch.a_unaligned : launch.b_unaligned) return copy_tasks<major()>(launch);
          }
          (kIsA ? launch.cluster_n : launch.cluster_m) > 1
              ? load_tasks<major(), true>(params, kIsA ? place.n : place.m, sharers)
              : load_tasks<major(), false>(params, 0, 0);
        });
  }

  template <Major kMajor, bool kShared>
  static TILEGEMM_DEVICE void load_tasks(const Params& params, int part, uint32_t sharers) {
    constexpr bool kAlongK = kMajor == Major::kK;
    constexpr bool kDecodes = !kIsA && Layout::kDecoders > 0;
    constexpr int kBoxes = kAlongK ? 1 : Operand::kSpans;
    const uint64_t policy =
        sm90::cache_policy(kIsA ? params.launch.streams_a : params.launch.streams_b);
    const int first_line = part * (kIsA ? params.a : params.b).part_lines;
    const uint32_t first_stage =
        Layout::address(Operand::kOffset + first_line * Operand::template kLineBytes<kMajor>);

    typename Layout::Position position;
    for (typename Layout::Slot slot;; slot.advance()) {
      const Task& task = Layout::await_task(slot);
      const int all_steps = sm90::uniform(task.steps);
      if (all_steps == kNoMoreTasks) break;

      // The `term` has maps and loads: it is the kernel's parameters, or one of their terms.
      const auto load_steps = [&](const auto& term, int k_begin, int depth,
                                  int steps) TILEGEMM_INLINE_LAMBDA {
        const OperandLoad& load = kIsA ? term.a : term.b;
        // Along a line, a byte is two codes.
        const int halves = kIsA ? Layout::kDecodesA : kDecodes && load.is_encoded;
        // TMA is slow to fill a box with zeros. One that is all outside reaches no stored result,
        // so it may as well hold the matrix's first lines.
        int starts[kBoxes];
        TILEGEMM_UNROLL
        for (int box = 0; box < kBoxes; ++box) {
          const int within = kAlongK ? first_line : box * Operand::kSpan;
          const bool is_inside = within < (kIsA ? task.rows : task.columns);
          const int start = is_inside ? (kIsA ? task.row : task.column) + within : 0;
          starts[box] = sm90::uniform(start) >> (kAlongK ? 0 : halves);
        }
        const int inner = load.varies_inner ? sm90::uniform(task.inner) : 0;
        const int outer = load.varies_outer ? sm90::uniform(task.outer) : 0;
        int k = kAlongK ? k_begin >> halves : k_begin + first_line;
        if (kAlongK) depth >>= halves;
        arch::wait_for_prior_kernel();

        TILEGEMM_NO_UNROLL
        for (int step = 0; step < steps; ++step, k += depth, position.advance()) {
          const sm90::Mbarrier full =
              kDecodes ? Layout::landed(position.index) : Layout::full(position.index);
          const uint32_t stage = first_stage + position.index * Layout::kStageBytes;
          Layout::empty(position.index).wait(position.phase ^ 1);
          if (sm90::elect_one()) {
            full.arrive_expecting(load.stage_bytes);
            TILEGEMM_UNROLL
            for (int index = 0; index < Operand::kPlanes * kBoxes; ++index) {
              const int plane = index / kBoxes, box = index % kBoxes;
              const uint32_t target =
                  stage + plane * Operand::kPlaneBytes + box * Operand::kSpanBytes;
              const bool is_pair = Layout::kProducts == 2;  // Its planes have a map each.
              const TensorMap* map = kIsA ? &term.a_map : &term.b_maps[is_pair ? plane : 0];
              const int own_k = k + Layout::kDecodesA * plane * Layout::kPlaneK;
              const Array<int, 5> at = {kAlongK ? own_k : starts[box], kAlongK ? starts[box] : k,
                                        inner, outer, Layout::kSplits ? plane : 0};
              kShared ? sm90::load_box_to_all(target, map, at, full, policy, sharers)
                      : sm90::load_box(target, map, at, full, policy);
            }
          }
        }
      };
      if constexpr (Layout::kHasTerms) {
        Layout::for_each_term(params, task, [&](const WgmmaTerm& term, int first, int steps) {
          load_steps(term, first * term.step_depth, term.step_depth, steps);
        });
      } else {
        load_steps(params, sm90::uniform(task.k_begin), Layout::kBlockK, all_steps);
      }
      Layout::finish_task(slot);
    }

    // A block must outlive the others' arrivals at its barriers.
    if constexpr (kShared) {
      TILEGEMM_NO_UNROLL
      for (int stage = 0; stage < Layout::kStages; ++stage, position.advance()) {
        Layout::empty(position.index).wait(position.phase ^ 1);
      }
    }
  }

  template <Major kMajor>
  static TILEGEMM_DEVICE void copy_tasks(const Launch& launch) {
    typename Layout::Position position;
    for (typename Layout::Slot slot;; slot.advance()) {
      const Task& task = Layout::await_task(slot);
      const int steps = sm90::uniform(task.steps);
      if (steps == kNoMoreTasks) break;
      UnalignedLines<Layout, kSide, kMajor> lines(launch, task);
      Layout::finish_task(slot);
      arch::wait_for_prior_kernel();

      TILEGEMM_NO_UNROLL
      for (int step = 0; step < steps; ++step, position.advance()) {
        const sm90::Mbarrier full = Layout::full(position.index);
        Layout::empty(position.index).wait(position.phase ^ 1);
        lines.copy_next_step(position.index);
        full.arrive_after_copies();
        arch::sync_wave();
      }
    }
    arch::commit_copies();
    arch::wait_for_copies<0>();
  }
};

}  // namespace tilegemm::detail
