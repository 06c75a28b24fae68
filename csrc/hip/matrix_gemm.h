// The GEMM kernel for AMD's matrix cores: global memory -> registers -> LDS -> MFMA or WMMA.
//
// While the waves multiply one tile of K out of LDS, the next is on its way into their registers.
// With one stage a barrier guards each side of the store to LDS; with two, one barrier does both.
// The compiler places every wait.
//
// Neither operand is transposed on the way, since these GPUs have no instruction for it. LDS holds
// each as it lies in memory. Where M or N is contiguous, a lane reads neighbouring rows at once and
// gives one to each atom, so the rows of the sums depend on the operand's order too.
#pragma once

#include <cstdint>

#include "hip/arch/argument.h"
#include "hip/arch/atoms.h"
#include "hip/block_order.h"
#include "hip/matrix_operand.h"
#include "kernels/staging.h"
#include "tile/gemm.h"

namespace tilegemm::detail {

// A kernel for each pair of orders: in a shared one, the addresses of all four would hold
// registers.
template <class Config, class Program, Major kAMajor, Major kBMajor>
struct MatrixKernel {
  using Params = Launch;
  using OrderOfA = typename Config::template A<kAMajor>;
  using OrderOfB = typename Config::template B<kBMajor>;
  static constexpr int kProducts = Program::kProducts;
  static constexpr bool kOnTarget = Config::kOnTarget;
  static constexpr int kThreads = Config::kThreads;
  static constexpr int kMinBlocks = Config::kBlocksPerSm;
  static constexpr int kSharedBytes = Config::kSharedBytes;
  static constexpr int kStages = Config::kStages;
  static constexpr int kBlockK = Config::kBlockK;

  using Sums = RegisterTile<typename Config::Sum,
                            Distribution<typename OrderOfA::SumAxis, typename OrderOfB::SumAxis>>;

  template <class T>
  static TILEGEMM_DEVICE void main_loop(const Launch& launch, const WorkItem& item,
                                        Sums (&sums)[kProducts]) {
    using Atom = typename Config::template Atom<T>;
    using A = MatrixOperand<T, OrderOfA, kBlockK>;
    using B = MatrixOperand<T, OrderOfB, kBlockK>;
    struct Stage {
      typename A::Shared a;
      typename B::Shared b[kProducts];
    };
    static_assert(kStages * sizeof(Stage) <= kSharedBytes);
    Stage* stages = reinterpret_cast<Stage*>(arch::shared_memory());

    A a(panel_of_a(launch, item));
    auto b = operands_of_b<kProducts>(launch, item, [](const Panel& panel) { return B(panel); });
    const auto fetch = [&](int64_t k_tile) TILEGEMM_INLINE_LAMBDA {
      a.fetch(k_tile);
      TILEGEMM_UNROLL
      for (int i = 0; i < kProducts; ++i) b[i].fetch(k_tile);
    };
    fetch(0);

    const int64_t k_tiles = ceil_div(item.k_end - item.k_begin, kBlockK);
    TILEGEMM_NO_UNROLL
    for (int64_t k_tile = 0; k_tile < k_tiles; ++k_tile) {
      Stage& stage = stages[k_tile % kStages];
      a.put(k_tile, stage.a);
      TILEGEMM_UNROLL
      for (int i = 0; i < kProducts; ++i) b[i].put(k_tile, stage.b[i]);
      arch::sync_block();

      if (k_tile + 1 < k_tiles) fetch(k_tile + 1);

      TILEGEMM_UNROLL
      for (int step = 0; step < kBlockK / A::kStepK; ++step) {
        const auto a_fragment = A::read(stage.a, step);
        TILEGEMM_UNROLL
        for (int i = 0; i < kProducts; ++i) {
          const auto b_fragment = B::read(stage.b[i], step);
          gemm<Atom>(A::template by_atom<Atom>(a_fragment), B::template by_atom<Atom>(b_fragment),
                     reshape<Atom::DistributionC::kRegisters, A::Read::Rows::kRegisters,
                             B::Read::Rows::kRegisters>(sums[i]));
        }
      }
      if constexpr (kStages == 1) arch::sync_block();
    }
  }

  // The planner gives each work item a block. A loop over items would cost a quarter more
  // registers, for addresses that the compiler then keeps from one item to the next.
  static TILEGEMM_DEVICE void run(const Launch& launch) {
    const uint32_t blocks = arch::block_count();
    WorkQueue queue(launch, Config::kBlockM, Config::kBlockN,
                    order_by_die(arch::block_index(), blocks), blocks);
    WorkItem item;
    if (!queue.next(item)) return;

    Sums sums[kProducts] = {};
    with_listed_type<Config::kTypes>(launch.a.type, [&](auto tag) TILEGEMM_INLINE_LAMBDA {
      main_loop<typename decltype(tag)::Type>(launch, item, sums);
    });
    finish_tile<Program, kThreads, kSharedBytes>(arch::reread(launch), item, sums);
  }
};

}  // namespace tilegemm::detail
