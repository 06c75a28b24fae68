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
#include "kernels/runtime.h"
#include "kernels/staging.h"
#include "tile/gemm.h"

namespace tilegemm::detail {

template <class Config, class OrderOfA, class OrderOfB>
struct MatrixKernel {
  static constexpr bool kOnTarget = Config::kOnTarget;
  static constexpr int kThreads = Config::kThreads;
  static constexpr int kMinBlocks = Config::kBlocksPerSm;
  static constexpr int kSharedBytes = Config::kSharedBytes;
  static constexpr int kStages = Config::kStages;
  static constexpr int kBlockK = Config::kBlockK;

  using Sums = RegisterTile<typename Config::Sum,
                            Distribution<typename OrderOfA::SumAxis, typename OrderOfB::SumAxis>>;

  template <class T>
  static TILEGEMM_DEVICE void main_loop(const Launch& launch, const WorkItem& item, Sums& sums) {
    using Atom = typename Config::template Atom<T>;
    using A = MatrixOperand<T, OrderOfA, kBlockK>;
    using B = MatrixOperand<T, OrderOfB, kBlockK>;
    struct Stage {
      typename A::Shared a;
      typename B::Shared b;
    };
    static_assert(kStages * sizeof(Stage) <= kSharedBytes);
    Stage* stages = reinterpret_cast<Stage*>(arch::shared_memory());
    const auto sums_by_atom = reshape<Atom::DistributionC::kRegisters, A::Read::Rows::kRegisters,
                                      B::Read::Rows::kRegisters>(sums);

    A a(panel_of_a(launch, item));
    B b(panel_of_b(launch, item));
    a.fetch(0);
    b.fetch(0);

    const int64_t k_tiles = ceil_div(item.k_end - item.k_begin, kBlockK);
    TILEGEMM_NO_UNROLL
    for (int64_t k_tile = 0; k_tile < k_tiles; ++k_tile) {
      Stage& stage = stages[k_tile % kStages];
      a.put(k_tile, stage.a);
      b.put(k_tile, stage.b);
      arch::sync_block();

      if (k_tile + 1 < k_tiles) {
        a.fetch(k_tile + 1);
        b.fetch(k_tile + 1);
      }

      TILEGEMM_UNROLL
      for (int step = 0; step < kBlockK / A::kStepK; ++step) {
        const auto a_fragment = A::read(stage.a, step);
        const auto b_fragment = B::read(stage.b, step);
        gemm<Atom>(A::template by_atom<Atom>(a_fragment), B::template by_atom<Atom>(b_fragment),
                   sums_by_atom);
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

    Sums sums = {};
    with_listed_type<Config::kTypes>(launch.a.type, [&](auto tag) TILEGEMM_INLINE_LAMBDA {
      main_loop<typename decltype(tag)::Type>(launch, item, sums);
    });
    finish_tile<kThreads, kSharedBytes>(arch::reread(launch), item, sums);
  }
};

// A kernel for each pair of orders: in a shared one, the addresses of all four would hold
// registers.
template <class Config>
void launch_matrix_gemm(const Launch& launch, const Stream& stream) {
  const auto start = [&](auto a, auto b) {
    launch_kernel<MatrixKernel<Config, decltype(a), decltype(b)>>(launch.blocks, stream, launch);
  };
  const auto choose_b = [&](auto a) {
    launch.b_major == Major::kK ? start(a, typename Config::BK{})
                                : start(a, typename Config::BMN{});
  };
  launch.a_major == Major::kK ? choose_b(typename Config::AK{}) : choose_b(typename Config::AMN{});
}

}  // namespace tilegemm::detail
