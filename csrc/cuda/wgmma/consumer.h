// The warps of the wgmma kernel that multiply. kernel.h has the protocol.
#pragma once

#include "cuda/arch/tma.h"
#include "cuda/arch/wgmma.h"
#include "cuda/wgmma/decoding_instructions.h"
#include "cuda/wgmma/epilogue.h"
#include "cuda/wgmma/instructions.h"
#include "cuda/wgmma/layout.h"
#include "cuda/wgmma/scales.h"
#include "cuda/wgmma/unaligned_lines.h"

namespace tilegemm::detail {

template <class Layout, class Program>
class WgmmaConsumer {
  using Params = typename Layout::Params;
  using Sum = typename Layout::Sum;
  using Sums = typename Layout::Sums;
  static constexpr int kFragment = Layout::kBlockN / 2;
  static constexpr int kTileThreads = Layout::kTileWarps * arch::kWaveSize;

 public:
  TILEGEMM_DEVICE WgmmaConsumer(const Params& params, uint32_t warp, ClusterPlace place)
      : params_(params),
        launch_(params.launch),
        place_(place),
        warp_(warp),
        consumer_(warp / kWarpgroupWarps),
        first_row_(Layout::kPingpong ? 0 : consumer_ * Layout::kWaveM),
        epilogue_(params, warp, warp_row()) {
    // Lane r tells block r of the cluster that a stage is free, if that block loads into it.
    const int lane = sm90::fresh_lane_index();
    releases_ = (place.blocks_in_row(launch_) | place.blocks_in_column(launch_)) >> lane & 1;
    first_empty_ = sm90::address_in_block(Layout::empty(0).address, releases_ ? lane : 0);
    owns_rows_ = owns_rows();
  }

  TILEGEMM_DEVICE void run() {
    Sums sums = {};  // Out here, or ptxas keeps a second set for the first wgmma to overwrite.
    typename Layout::Slot slot;
    uint32_t count = 0;
    if constexpr (Layout::kDecodesA) {
      with_form<0>(operands_form(), [&](auto form) {
        DecodingInstructions<Layout, form()>::fill_table(params_.encoding, thread_in_tile());
      });
      sm90::sync_threads(1, kTileThreads);
    }
    // While the first stage is on its way, a warm-up of the epilogue fetches its instructions and
    // arguments. They must be the very same ones, so it is a turn of this loop.
    for (bool warms_up = epilogue_.can_warm_up();; warms_up = false) {
      const Task& task = Layout::await_task(slot);
      const int steps = sm90::uniform(task.steps);
      if (steps == kNoMoreTasks) break;

      if (Layout::kPingpong && count % 2 != consumer_ && !warms_up) {
        position_.skip(steps);
      } else {
        if (!warms_up) prepare(task, steps, count, sums);
        if (finishes_rows()) epilogue_.finish(task, Layout::vectors(count), sums, warms_up);
      }
      if (warms_up) continue;
      Layout::finish_task(slot);
      ++count, slot.advance();
    }
    // Shared memory must last until TMA and the cluster have read it.
    epilogue_.drain();
    if (!Layout::kPingpong && launch_.cluster_k > 1) sm90::wait_for_cluster();
  }

 private:
  // The blocks of a cluster that splits K share the warps' rows among them. Warps that have one
  // scheduler go to different blocks.
  TILEGEMM_DEVICE bool owns_rows() const {
    if (Layout::kPingpong || launch_.cluster_k == 1) return true;
    const uint32_t turn = warp_ % kWarpgroupWarps * Layout::kConsumers + consumer_;
    return turn % launch_.cluster_k == place_.k;
  }

  // A tile that promotes has no register to remember it in.
  TILEGEMM_DEVICE bool finishes_rows() const {
    return Layout::kPromotes ? owns_rows() : owns_rows_;
  }

  // All that the epilogue needs: its inputs, the sums and the staged vectors.
  TILEGEMM_DEVICE void prepare(const Task& task, int steps, uint32_t count, Sums& sums) {
    arch::wait_for_prior_kernel();
    if (finishes_rows()) epilogue_.prefetch_inputs(task);
    if (Layout::kPingpong && count > 0) Layout::turn(consumer_).wait((count - 1) / 2 % 2);
    multiply(task, steps, sums);
    if (!Layout::kPingpong && launch_.cluster_k > 1) add_up_splits(task, sums);
    if (Layout::stages_vectors(launch_)) Layout::vector_ready(count).wait(count / 2 % 2);
  }

  TILEGEMM_DEVICE void multiply(const Task& task, int steps, Sums& sums) {
    // An empty tile's sums are zero. Here that costs every tile a select for each sum, so large
    // ones wait until after the loop. With a warm-up, ptxas would then serialise the wgmmas.
    if (Layout::kPromotes || (Layout::kWarmsUp && steps == 0)) sums = {};
    // A warpgroup whose rows are all outside leaves the tensor cores to the others.
    const bool idles =
        sm90::uniform(task.rows) <= first_row_ && launch_.groups.axis != Groups::Axis::kDepth;
    if (idles) {
      pass_stages(steps);
    } else {
      with_form<0>(operands_form(), [&](auto form) {
        with_majors<Layout>(launch_, [&](auto a_major, auto b_major) {
          main_loop<decltype(form)::value, a_major(), b_major()>(task, steps, sums);
        });
      });
    }
    if (Layout::kPingpong && sm90::elect_one()) Layout::turn(1 - consumer_).arrive();

    // After the loops have joined: inside them, the compiler would give each its own accumulators.
    if constexpr (!Layout::kPromotes) {
      sm90::wait_for_wgmma<0>();
      sm90::pin(sums);
      if (steps > 0 && !idles) release(position_.previous());
      if (!Layout::kWarmsUp && steps == 0) {
        sums = {};
        arch::sync_wave();  // Keeps the branch.
      }
    }
  }

  TILEGEMM_DEVICE void pass_stages(int steps) {
    TILEGEMM_NO_UNROLL
    for (int step = 0; step < steps; ++step, position_.advance()) {
      Layout::full(position_.index).wait(position_.phase);
      arch::sync_wave();
      release(position_.index);
    }
  }

  template <int kForm, Major kAMajor, Major kBMajor>
  TILEGEMM_DEVICE void main_loop(const Task& task, int steps, Sums& sums) {
    if constexpr (Layout::kSplits) {
      SplitInstructions<Layout, kAMajor, kBMajor> instructions(warp_row(), launch_);
      promoting_loop(instructions, NoScales{}, steps, sums);
      instructions.flag_large_values();
    } else if constexpr (Layout::kMath == Math::kTf32 && kAMajor == Major::kMN) {
      turning_loop(steps, sums);
    } else if constexpr (Layout::kDecodesA) {
      decoding_loop<kForm>(task, steps, sums);
    } else {
      PlainInstructions<Layout, kForm, kAMajor, kBMajor> instructions(first_row_);
      if constexpr (Layout::kPromotes) {
        const int narrow_steps = steps_in_float8(task, steps);
        with_scales(task, narrow_steps, [&](auto scales) TILEGEMM_INLINE_LAMBDA {
          promoting_loop(instructions, scales, narrow_steps, sums);
        });
        if constexpr (Layout::kHasWideTerms) {
          PlainInstructions<Layout, Layout::kForms, kAMajor, kBMajor> wide(first_row_);
          promoting_loop(wide, NoScales{}, steps - narrow_steps, sums);
        }
      } else {
        chained_loop<kAMajor, kBMajor>(instructions, task, steps, sums);
      }
    }
  }

  // The terms after the first may be of 16 bits, as an adapter's are.
  TILEGEMM_DEVICE int steps_in_float8(const Task& task, int steps) const {
    if constexpr (Layout::kHasWideTerms) {
      const int left = params_.terms[0].end_step - sm90::uniform(task.k_begin) / Layout::kBlockK;
      return smaller(steps, larger(left, 0));
    } else {
      return steps;
    }
  }

  template <class Visit>
  TILEGEMM_DEVICE void with_scales(const Task& task, int steps, Visit visit) const {
    if constexpr (Layout::kTakesBlockScales) {
      const BlockScales& b = launch_.b_scales;
      if (b.matrix.row_stride != 0 && b.line_bits == 0) {
        return visit(StageScales<Layout, true>(launch_, task, warp_row(), steps > 0));
      }
      if (launch_.a_scales.matrix.data || b.matrix.data) {
        return visit(StageScales<Layout, false>(launch_, task, warp_row(), steps > 0));
      }
    }
    visit(NoScales{});
  }

  TILEGEMM_DEVICE int warp_row() const { return first_row_ + warp_ % kWarpgroupWarps * kSlabRows; }

  // Keeps one stage's instructions in flight while it issues the next one's.
  template <Major kAMajor, Major kBMajor, class Instructions>
  TILEGEMM_DEVICE void chained_loop(const Instructions& instructions, const Task& task, int steps,
                                    Sums& sums) {
    constexpr bool kCanEndGroup = kAMajor == Major::kMN && kBMajor == Major::kMN;
    const bool is_cut = kCanEndGroup && launch_.groups.axis == Groups::Axis::kDepth;
    const int cut_step = is_cut ? steps - 1 : -1;
    const UnalignedLines<Layout, Side::kA, kAMajor> a(launch_, task);
    const UnalignedLines<Layout, Side::kB, kBMajor> b(launch_, task);
    uint32_t previous = 0;
    TILEGEMM_NO_UNROLL
    for (int step = 0; step < steps; ++step, position_.advance()) {
      Layout::full(position_.index).wait(position_.phase);
      if (kCanEndGroup && step == cut_step) clear_past_group(task);
      if constexpr (Layout::kRealigns) {
        if (launch_.a_unaligned || launch_.b_unaligned) realign(a, b);
      }
      sm90::fence_wgmma();
      TILEGEMM_UNROLL
      for (int repeat = 0; repeat < Layout::kRepeats; ++repeat) {
        instructions.issue(&sums[repeat * kFragment], position_.index, repeat, step > 0);
      }
      sm90::commit_wgmma();
      sm90::wait_for_wgmma<1>();
      release(previous, step > 0);
      previous = position_.index;
    }
  }

  // A stage's instructions must end before the next one's a takes their registers.
  TILEGEMM_DEVICE void turning_loop(int steps, Sums& sums) {
    TurningInstructions<Layout> instructions(warp_row());
    TILEGEMM_NO_UNROLL
    for (int step = 0; step < steps; ++step, position_.advance()) {
      Layout::full(position_.index).wait(position_.phase);
      instructions.read_a(position_.index);
      sm90::fence_wgmma();
      instructions.issue(&sums[0], position_.index, step > 0);
      sm90::commit_wgmma();
      sm90::wait_for_wgmma<0>();
      release(position_.index, step + 1 < steps);  // multiply() releases the last.
    }
  }

  // One half of a stage is decoded while the instructions of the half before it run. Reads of
  // shared memory start before the instructions that precede their use, which hide them.
  template <int kForm>
  TILEGEMM_DEVICE void decoding_loop(const Task& task, int steps, Sums& sums) {
    DecodingInstructions<Layout, kForm> instructions(params_.terms[0].scales[0], task, warp_row());
    const auto fetch = [&](int step) TILEGEMM_INLINE_LAMBDA {
      instructions.find_scales(step);
      Layout::full(position_.index).wait(position_.phase);
      instructions.read_codes(position_.index);
    };
    const auto issue = [&](uint32_t stage, int half, bool accumulate) TILEGEMM_INLINE_LAMBDA {
      sm90::fence_wgmma();
      instructions.issue(&sums[0], stage, half, accumulate);
      sm90::commit_wgmma();
      sm90::wait_for_wgmma<1>();
    };
    if (steps == 0) return;
    fetch(0);
    TILEGEMM_NO_UNROLL
    for (int step = 0; step < steps; ++step) {
      const uint32_t stage = position_.index;
      instructions.look_up(0);
      instructions.scale(0);
      instructions.look_up(1);
      issue(stage, 0, step > 0);
      release(position_.previous(), step > 0);
      instructions.scale(1);
      position_.advance();
      if (step + 1 < steps) fetch(step + 1);
      issue(stage, 1, true);
    }
  }

  // Tensor cores truncate as they add. So each stage is summed apart, and added in float32.
  template <class Instructions, class Scales>
  TILEGEMM_DEVICE void promoting_loop(Instructions& instructions, Scales scales, int steps,
                                      Sums& sums) {
    TILEGEMM_NO_UNROLL
    for (int step = 0; step < steps; ++step, position_.advance()) {
      Layout::full(position_.index).wait(position_.phase);
      TILEGEMM_UNROLL
      for (int repeat = 0; repeat < Layout::kRepeats; ++repeat) {
        Array<float, kFragment> part;
        if constexpr (Layout::kSplits) instructions.split_a(position_.index);
        sm90::fence_wgmma();
        instructions.issue(&part[0], position_.index, repeat, false);
        sm90::commit_wgmma();
        if (repeat == 0) scales.advance(step + 1 < steps);
        sm90::wait_for_wgmma<0>();
        sm90::pin(part);
        if (repeat + 1 == Layout::kRepeats) release(position_.index);
        scales.add(repeat, &sums[repeat * kFragment], part);
      }
    }
  }

  TILEGEMM_DEVICE void release(uint32_t stage, bool was_read = true) const {
    sm90::arrive_in_cluster_if(releases_ && was_read, first_empty_ + 8 * stage);
  }

  // A group's last stage runs on into the next group's rows of K. Both operands are cleared there,
  // since zero times a neighbour's NaN would still spoil the sum.
  TILEGEMM_DEVICE void clear_past_group(const Task& task) const {
    const int kept = uint32_t(task.depth) % Layout::kBlockK;
    if (kept == 0) return;
    const int thread = thread_in_tile();
    const auto clear = [&]<class Operand>(Operand) {
      char* const first_box =
          arch::shared_memory() + position_.index * Layout::kStageBytes + Operand::kOffset;
      TILEGEMM_NO_UNROLL
      for (int byte = kept * Operand::template kLineBytes<Major::kMN> + 16 * thread;
           byte < Operand::kSpanBytes; byte += 16 * kTileThreads) {
        TILEGEMM_UNROLL
        for (int box = 0; box < Operand::kSpans; ++box) {
          *reinterpret_cast<Vector<int, 4>*>(first_box + box * Operand::kSpanBytes + byte) = {};
        }
      }
    };
    clear(typename Layout::A{});
    clear(typename Layout::B{});
    publish_stage();
  }

  TILEGEMM_DEVICE void realign(const auto& a, const auto& b) const {
    if (launch_.a_unaligned) a.template realign<kTileThreads>(position_.index, thread_in_tile());
    if (launch_.b_unaligned) b.template realign<kTileThreads>(position_.index, thread_in_tile());
    publish_stage();
  }

  TILEGEMM_DEVICE int thread_in_tile() const {
    return warp_ % Layout::kTileWarps * arch::kWaveSize + sm90::fresh_lane_index();
  }

  // After the tile's threads have written to a stage, and before wgmma reads it.
  TILEGEMM_DEVICE void publish_stage() const {
    sm90::fence_shared_writes();
    sm90::sync_threads(Layout::kPingpong ? 1 + consumer_ : 1, kTileThreads);
  }

  // The cluster's blocks have each summed a part of K. They lay their sums out where the stages
  // were, and each gathers the rows that it finishes.
  TILEGEMM_DEVICE void add_up_splits(const Task& task, Sums& sums) const {
    constexpr int kSpare = Layout::kSpareRegisters - 16 * Layout::kDecodesA;
    constexpr int kLoadsAtOnce = Layout::kConsumerRegisters < 200 || kSpare < 96 ? 24
                                 : kSpare <= 104                                 ? 48
                                                                                 : 64;
    // These vectors decide the sums' register banks. Swapping neighbours gives each the other bank
    // than the part that a scale multiplies: with all three in one, the promotion would stall.
    constexpr int kSwap = Layout::kTakesBlockScales;
    constexpr int kWarpBytes = sizeof(Sums) * arch::kWaveSize;
    static_assert(Layout::kTileWarps * kWarpBytes <= Layout::kSlabsOffset || Layout::kPingpong);
    const int offset = warp_ * kWarpBytes + 16 * sm90::fresh_lane_index();
    sm90::sync_threads(1, kTileThreads);
    TILEGEMM_UNROLL
    for (int i = 0; i < Sums::kSize; i += 4) {
      *reinterpret_cast<Vector<Sum, 4>*>(arch::shared_memory() + offset + 128 * i) = {
          sums[i + kSwap], sums[i + 1 - kSwap], sums[i + 2 + kSwap], sums[i + 3 - kSwap]};
    }
    sm90::publish_shared_to_cluster();
    sm90::arrive_at_cluster();
    sm90::wait_for_cluster();

    if (finishes_rows()) {
      TILEGEMM_NO_UNROLL
      for (int distance = 1; distance < launch_.cluster_k; ++distance) {
        const int split =
            place_.k + distance - (place_.k + distance < launch_.cluster_k ? 0 : launch_.cluster_k);
        const uint32_t theirs =
            sm90::address_in_block(Layout::address(offset), place_.rank_of_split(launch_, split));
        TILEGEMM_UNROLL
        for (int i = 0; i < Sums::kSize; i += 4) {
          if (i > 0 &&
              i % kLoadsAtOnce == 0) {  // Or the compiler starts more loads than it has room for.
            sm90::pin(sums);
            if (i >= Layout::needed_sums(task.columns)) break;
          }
          const auto part = bit_cast<Array<Sum, 4>>(sm90::load_from_cluster(theirs + 128 * i));
          TILEGEMM_UNROLL
          for (int j = 0; j < 4; ++j)
            sums[i + j] = multiply_add(Sum{1}, part[j ^ kSwap], sums[i + j]);
        }
      }
    }
    sm90::arrive_at_cluster();
  }

  // A weight's codes take the other operand's type.
  TILEGEMM_DEVICE int operands_form() const {
    return Layout::form_of(Layout::kDecodesA ? launch_.b.type : launch_.a.type,
                           Layout::kDecoders ? launch_.a.type : launch_.b.type);
  }

  // Calls body with `form` as a constant.
  template <int kForm, class Body>
  static TILEGEMM_DEVICE void with_form(int form, Body body) {
    if constexpr (kForm + 1 < Layout::kForms) {
      if (form != kForm) return with_form<kForm + 1>(form, body);
    }
    body(std::integral_constant<int, kForm>{});
  }

  const Params& params_;
  const Launch& launch_;
  const ClusterPlace place_;
  const uint32_t warp_;
  const uint32_t consumer_;
  const int first_row_;  // Of the warpgroup, in the tile.
  WgmmaEpilogue<Layout, Program> epilogue_;
  typename Layout::Position position_;
  bool releases_, owns_rows_;
  uint32_t first_empty_;
};

}  // namespace tilegemm::detail
