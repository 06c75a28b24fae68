// The GEMM kernel for AMD's matrix cores: global memory -> LDS -> MFMA or WMMA.
//
// K is walked from its last tile to its first. Only the last can end early, and it is loaded before
// the loop, which therefore has no branch but its own. While one tile is multiplied, the next is on
// its way: into registers, or on gfx950 straight into a second stage of LDS.
//
// In ping-pong, each SIMD has one wave of either half of the block, and the second half runs one
// barrier late. So one multiplies while the other moves data. With two steps to a tile:
//
//   barrier       |        |          |        |          |        |          |
//   first half    | read 0 | multiply | read 1 | multiply | refill | multiply | read 0
//   second half   |  ...   | read 0   | multiply | read 1 | multiply | refill | multiply
//
// Both halves have read a stage before either refills it, and have refilled before either reads on.
#pragma once

#include <cstdint>
#include <type_traits>

#include "hip/arch/argument.h"
#include "hip/arch/atoms.h"
#include "hip/block_order.h"
#include "hip/matrix_feed.h"
#include "hip/matrix_fragment.h"
#include "hip/matrix_scales.h"
#include "hip/matrix_sums.h"

namespace tilegemm::detail {

// Sums one work item's products, for a of type T and b of type U.
template <class Config, int kProducts, class T, class U, class OrderOfA, class OrderOfB,
          ScaleForm kScales>
class MatrixLoop {
  using Atom = typename Config::template Atom<U, T>;  // MatrixSums exchanges the operands.
  using FeedOfA = MatrixFeed<T, OrderOfA, Config>;
  using FeedOfB = MatrixFeed<U, OrderOfB, Config>;
  static constexpr int kBlockK = Config::kBlockK;
  static constexpr int kSteps = kBlockK / MatrixFragment<T, OrderOfA>::kDepth;
  static constexpr bool kDirect = Config::kLoadsDirect;

  struct Stage {
    typename FeedOfA::Shared a;
    typename FeedOfB::Shared b[kProducts];
  };
  static_assert(Config::kStages * sizeof(Stage) <= Config::kSharedBytes);
  static constexpr int kToOtherStage = (Config::kStages - 1) * sizeof(Stage);

  struct Step {
    MatrixFragment<T, OrderOfA> a;
    MatrixFragment<U, OrderOfB> b[kProducts];

    Step() = default;

    TILEGEMM_DEVICE Step(Stage& stage, int step) {
      a.read(stage.a, step);
      TILEGEMM_UNROLL
      for (int i = 0; i < kProducts; ++i) b[i].read(stage.b[i], step);
    }
  };

 public:
  TILEGEMM_DEVICE MatrixLoop(const Launch& launch, const auto& term, const WorkItem& item)
      : a_(panel_of_a(term, item)),
        b_(operands_of_b<kProducts>(term, item, [](const Panel& panel) { return FeedOfB(panel); })),
        scales_(launch, item),
        depth_(item.k_end - item.k_begin) {}

  // The outer loop runs once, unless an operand's rows are too far apart to fetch.
  template <class Sums>
  TILEGEMM_DEVICE void run(Sums& sums) {
    const bool is_near = a_.is_near() && b_[0].is_near();
    const bool is_late = arch::of_first_lane(arch::thread_index()) >= Config::kThreads / 2;
    TILEGEMM_NO_UNROLL
    for (int tiles = (depth_ + kBlockK - 1) / kBlockK; tiles > 0; tiles = is_near ? 0 : tiles - 1) {
      tiles_left_ = arch::of_first_lane(is_near ? tiles : 1);
      start(tiles - 1);
      if (Config::kPingpong && is_late) turn();
      TILEGEMM_NO_UNROLL
      do {
        if constexpr (Config::kPingpong) {
          multiply_in_turns(sums);
        } else {
          multiply_together(sums);
        }
        stage_ ^= kToOtherStage;
      } while (--tiles_left_ != 0);
      if (Config::kPingpong && !is_late) turn();
      if constexpr (kDirect) arch::wait_for_loads<0>();  // The zeros that follow the last tile.
    }
  }

 private:
  // Brings a tile to LDS, and fetches the next.
  TILEGEMM_DEVICE void start(int k_tile) {
    // Or these addresses would hold registers all through the loop.
    const int thread = arch::anew(arch::thread_index());
    const int depth = smaller(depth_ - k_tile * kBlockK, int{kBlockK});
    const auto a = a_.load(thread, k_tile, depth);
    typename FeedOfB::Chunks b[kProducts];
    TILEGEMM_UNROLL
    for (int i = 0; i < kProducts; ++i) b[i] = b_[i].load(thread, k_tile, depth);
    scales_.start(k_tile);
    stage_ = 0;
    fetch(tiles_left_ > 1, next_stage());

    FeedOfA::store(thread, a, depth, stage().a);
    TILEGEMM_UNROLL
    for (int i = 0; i < kProducts; ++i) FeedOfB::store(thread, b[i], depth, stage().b[i]);
    arch::sync_shared();
  }

  template <class Sums>
  TILEGEMM_DEVICE void multiply_together(Sums& sums) {
    Step steps[kSteps];
    TILEGEMM_UNROLL
    for (int index = 0; index < kSteps; ++index) {
      steps[index] = Step(stage(), index);
      if constexpr (kScales == ScaleForm::kNone)
        sums.template add<Atom>(steps[index].a, steps[index].b);
    }
    if constexpr (kScales != ScaleForm::kNone) sums.template add_scaled<Atom>(steps, scales_);
    arch::keep_order();
    if constexpr (kDirect) arch::wait_for_loads<0>();
    if constexpr (kDirect || Config::kStages == 1) arch::sync_shared();
    refill();
    if constexpr (!kDirect) arch::sync_shared();
  }

  template <class Sums>
  TILEGEMM_DEVICE void multiply_in_turns(Sums& sums) {
    TILEGEMM_UNROLL
    for (int index = 0; index < kSteps - 1; ++index) {
      multiply_in_turn<1>(sums, Step(stage(), index), 0);
    }
    const Step last(stage(), kSteps - 1);
    multiply_in_turn<2>(sums, last, 0);
    refill();
    if constexpr (kDirect) arch::wait_for_loads<FeedOfA::kChunks + kProducts * FeedOfB::kChunks>();
    multiply_in_turn<2>(sums, last, 1);
  }

  template <int kParts, class Sums>
  static TILEGEMM_DEVICE void multiply_in_turn(Sums& sums, const Step& step, int part) {
    turn();
    arch::set_priority<1>();
    sums.template add<Atom, kParts>(step.a, step.b, part);
    arch::set_priority<0>();
    turn();
  }

  static TILEGEMM_DEVICE void turn() {
    arch::keep_order();
    arch::sync_shared();
    arch::keep_order();
  }

  // Once the tile in hand has been read: stores the next if it is in registers, and fetches the one
  // after that.
  TILEGEMM_DEVICE void refill() {
    if constexpr (!kDirect) {
      a_.put(next_stage().a);
      TILEGEMM_UNROLL
      for (int i = 0; i < kProducts; ++i) b_[i].put(next_stage().b[i]);
    }
    fetch(tiles_left_ > 2, stage());
  }

  TILEGEMM_DEVICE void fetch(bool is_wanted, Stage& target) {
    scales_.advance();
    a_.fetch(is_wanted, target.a);
    TILEGEMM_UNROLL
    for (int i = 0; i < kProducts; ++i) b_[i].fetch(is_wanted, target.b[i]);
  }

  static TILEGEMM_DEVICE Stage& stage_at(int offset) {
    return *reinterpret_cast<Stage*>(arch::shared_memory() + offset);
  }
  TILEGEMM_DEVICE Stage& stage() const { return stage_at(stage_); }
  TILEGEMM_DEVICE Stage& next_stage() const { return stage_at(stage_ ^ kToOtherStage); }

  FeedOfA a_;
  Array<FeedOfB, kProducts> b_;
  MatrixScales<kProducts, OrderOfA, OrderOfB, kScales> scales_;
  int depth_;
  int tiles_left_ = 0;  // For the inner loop, with the one in hand.
  int stage_ = 0;       // The byte at which that one lies.
};

// A kernel for each pair of orders: in a shared one, the addresses of all four would hold
// registers.
template <class Config, class Program, Major kAMajor, Major kBMajor>
struct MatrixKernel {
  using Params = LaunchOf<Config>;
  using OrderOfA = typename Config::template A<kAMajor>;
  using OrderOfB = typename Config::template B<kBMajor>;
  static constexpr bool kOnTarget = Config::kOnTarget;
  static constexpr int kThreads = Config::kThreads;
  static constexpr int kMinBlocks = Config::kBlocksPerSm;
  static constexpr int kSharedBytes = Config::kSharedBytes;

  // The planner gives each work item a block. A loop over items would cost a quarter more
  // registers, for addresses that the compiler then keeps from one item to the next.
  static TILEGEMM_DEVICE void run(const Params& launch) {
    const uint32_t blocks = arch::block_count();
    WorkQueue queue(launch, Config::kBlockM, Config::kBlockN,
                    order_by_die(arch::block_index(), blocks), blocks);
    WorkItem item;
    if (!queue.next(item)) return;
    keep_in_scalar_registers(item);

    MatrixSums<Config, Program, OrderOfA, OrderOfB> sums;
    const auto multiply = [&]<class T, class U>(TypeTag<T>, TypeTag<U>) TILEGEMM_INLINE_LAMBDA {
      with_scales<T, U>(launch, [&](auto scales) TILEGEMM_INLINE_LAMBDA {
        using Loop = MatrixLoop<Config, Program::kProducts, T, U, OrderOfA, OrderOfB,
                                decltype(scales)::value>;
        for_each_term(launch, item,
                      [&](const auto& term, const WorkItem& part)
                          TILEGEMM_INLINE_LAMBDA { Loop(launch, term, part).run(sums); });
      });
    };
    with_listed_type<Config::kTypes>(launch.a.type, [&](auto a) TILEGEMM_INLINE_LAMBDA {
      if constexpr (Config::kMixesFloat8) {
        with_listed_type<Config::kTypes>(launch.b.type,
                                         [&](auto b) TILEGEMM_INLINE_LAMBDA { multiply(a, b); });
      } else {
        multiply(a, a);
      }
    });
    sums.finish(arch::reread(launch), item);
  }

  // Checkpoints are e4m3, so only that has a loop of its own for blocks of columns.
  template <class T, class U, class Visit>
  static TILEGEMM_DEVICE void with_scales([[maybe_unused]] const Launch& launch, Visit visit) {
    if constexpr (Config::kTakesBlockScales && !Config::kSums) {
      const BlockScales& b = launch.b_scales;
      if (launch.a_scales.matrix.data || b.matrix.data) {
        if constexpr (!kIsE5M2<T> && !kIsE5M2<U>) {
          if (b.matrix.row_stride == 0 || b.line_bits != 0) {
            return visit(std::integral_constant<ScaleForm, ScaleForm::kByBlock>{});
          }
        }
        return visit(std::integral_constant<ScaleForm, ScaleForm::kByColumn>{});
      }
    }
    visit(std::integral_constant<ScaleForm, ScaleForm::kNone>{});
  }

  // Finding it takes vector instructions, after which it would stay in each lane's registers.
  static TILEGEMM_DEVICE void keep_in_scalar_registers(WorkItem& item) {
    const auto keep = [](auto&... fields) TILEGEMM_INLINE_LAMBDA {
      ((fields = uint32_t(arch::of_first_lane(int(fields)))), ...);
    };
    keep(item.row, item.column, item.k_begin, item.k_end, item.rows, item.columns, item.outer,
         item.inner, item.split);
  }
};

}  // namespace tilegemm::detail
