// The GEMM kernel of plain fused multiply-adds: every type, any strides, both vendors.
//
// Shared memory is a ring of stages, each a tile of a and one of b, in an order that the spec
// fixes. An operand that is aligned and already in that order arrives 16 bytes at a time; any
// other, element by element, widened to the type of the sums. So one main loop serves every call. A
// single barrier per tile of K both publishes the stage that has arrived and frees the one just
// used.
#pragma once

#include "kernels/operands.h"
#include "kernels/runtime.h"
#include "kernels/staging.h"
#include "tile/gemm.h"

namespace tilegemm::detail {

template <class Config>
struct FmaKernel {
  using Sum = typename Config::Sum;
  static constexpr bool kOnTarget = Config::kOnTarget;
  static constexpr int kThreads = Config::kThreads;
  static constexpr int kMinBlocks = Config::kBlocksPerSm;
  static constexpr int kSharedBytes = Config::kSharedBytes;
  static constexpr int kStages = Config::kStages;
  static constexpr int kBlockK = Config::kBlockK;
  static constexpr int kVector = kMaxVectorBytes / sizeof(Sum);
  // The depth of one step, so that reads are whole vectors whichever way they run.
  static constexpr int kStepK =
      Config::kSharedA == Major::kK || Config::kSharedB == Major::kK ? kVector : 1;

  // What a and b have in common. `Threads` are the factors that tell a thread its lines.
  template <int kLines, Major kOrder, class StoredCopy, class... Threads>
  struct Side {
    using Tile = SharedTile<Sum, StoredLayout<kOrder, kLines, kBlockK, kVector>>;

    static constexpr int kMine = kLines / (Threads::kExtent * ...);
    static constexpr int kRun = kOrder == Major::kK ? 1 : alignment_after(kVector, kMine);
    // The contiguous axis comes first in the registers.
    static constexpr int kLineStride = kOrder == Major::kK ? kStepK : 1;
    static constexpr int kDepthStride = kOrder == Major::kK ? 1 : kMine;
    template <int kStride>
    using Lines = Axis<Register<kMine / kRun, kRun * kStride>, Threads..., Register<kRun, kStride>>;
    using Step = Distribution<Lines<kLineStride>, Axis<Register<kStepK, kDepthStride>>>;
    using StepLayout =
        Layout<Mode<Int<kMine>, Int<kLineStride>>, Mode<Int<kStepK>, Int<kDepthStride>>>;

    // Elementwise copies. Eight lanes along K fill a memory sector, and can still write to
    // different banks when they transpose.
    using AlongK =
        Distribution<Axis<Register<kLines * 8 / kThreads, kBlockK / 8>, Thread<kThreads / 8, 8>>,
                     Axis<Register<kBlockK / 8>, Thread<8>>>;
    using AlongLines = typename BlockRaked<kBlockK, kLines, kThreads, 1>::Transposed;

    template <class Distribution, class Source>
    static TILEGEMM_DEVICE void copy_elements(const Source& source, Tile& stage) {
      if constexpr (std::is_same_v<typename Source::Element, Sum>) {
        copy_async<Distribution>(source, stage.view());
      } else {
        RegisterTile<Sum, Distribution> widened;
        load(widened, source);
        store(widened, stage.view());
      }
    }

    static TILEGEMM_DEVICE void fetch(const Panel& panel, DType type, int64_t k_tile, Tile& stage) {
      with_listed_type<Config::kTypes>(type, [&](auto tag) TILEGEMM_INLINE_LAMBDA {
        using T = typename decltype(tag)::Type;
        if constexpr (std::is_same_v<T, Sum>) {
          if (panel.is_aligned<T, kOrder>()) {
            return copy_async<Oriented<kOrder, StoredCopy>>(
                tile<kLines, kBlockK>(panel.aligned<T, kOrder>(), 0, k_tile), stage.view());
          }
        }
        const auto source = tile<kLines, kBlockK>(panel.strided<T>(), 0, k_tile);
        if (panel.runs_along_k()) {
          copy_elements<AlongK>(source, stage);
        } else {
          copy_elements<AlongLines>(source, stage);
        }
      });
    }
  };

  // Lanes go in squares of 2 x 2. Neighbours then read the same vectors in pairs, of a and of b,
  // which shared memory serves in half the cycles.
  static constexpr int kThreadsM = Config::kThreadsM;
  static constexpr int kThreadsN = Config::kThreadsN;
  using A = Side<Config::kBlockM, Config::kSharedA, typename Config::CopyA,
                 Thread<kThreadsM / 2, 2 * kThreadsN>, Thread<2, 2>>;
  using B = Side<Config::kBlockN, Config::kSharedB, typename Config::CopyB,
                 Thread<kThreadsN / 2, 4>, Thread<2, 1>>;
  using Sums = RegisterTile<
      Sum, Distribution<typename A::template Lines<B::kMine>, typename B::template Lines<1>>>;

  struct Stage {
    typename A::Tile a;
    typename B::Tile b;
  };
  static_assert(kStages * sizeof(Stage) <= kSharedBytes);

  static TILEGEMM_DEVICE void multiply(Sums& sums, Stage& stage) {
    TILEGEMM_UNROLL
    for (int step = 0; step < kBlockK / kStepK; ++step) {
      RegisterTile<Sum, typename A::Step> a;
      RegisterTile<Sum, typename B::Step> b;
      load(a, tile<Config::kBlockM, kStepK>(stage.a.view(), 0, step));
      load(b, tile<Config::kBlockN, kStepK>(stage.b.view(), 0, step));
      gemm(make_tensor(a.values, typename A::StepLayout{}),
           make_tensor(b.values, typename B::StepLayout{}),
           make_tensor(sums.values, RowMajor<A::kMine, B::kMine>{}));
    }
  }

  static TILEGEMM_DEVICE void run(const Launch& launch) {
    Stage* stages = reinterpret_cast<Stage*>(arch::shared_memory());
    WorkQueue queue(launch, Config::kBlockM, Config::kBlockN, arch::block_index(),
                    arch::block_count());
    for (WorkItem item; queue.next(item);) {
      const Panel a = panel_of_a(launch, item);
      const Panel b = panel_of_b(launch, item);
      const int64_t k_tiles = ceil_div(a.depth, kBlockK);
      Sums sums = {};

      // Fetching runs kStages - 1 tiles ahead of multiplying.
      int filling = 0;
      TILEGEMM_NO_UNROLL
      for (int64_t k_tile = 0; k_tile < k_tiles + kStages - 1; ++k_tile) {
        arch::wait_for_copies<kStages - 2>();
        arch::sync_block();
        if (k_tile < k_tiles) {
          A::fetch(a, launch.a.type, k_tile, stages[filling].a);
          B::fetch(b, launch.a.type, k_tile, stages[filling].b);
        }
        arch::commit_copies();
        filling = filling == kStages - 1 ? 0 : filling + 1;
        if (k_tile >= kStages - 1) multiply(sums, stages[filling]);
      }
      finish_tile<kThreads, kSharedBytes>(launch, item, sums);
    }
  }
};

template <class Config>
void launch_fma(const Launch& launch, const Stream& stream) {
  launch_kernel<FmaKernel<Config>>(launch.blocks, stream, launch);
}

}  // namespace tilegemm::detail
