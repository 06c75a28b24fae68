// The GEMM kernel for sm_80 and later: cp.async, swizzled shared memory, ldmatrix, mma.sync.
//
// Every wave does everything, with two pipelines in flight. Copies run kStages - 1 tiles of K
// ahead, through a ring in shared memory; fragments run one step ahead, through two sets of
// registers. The one barrier of a tile comes before its last step, when that step's fragments are
// in registers already. It publishes the next stage, and frees this one for the copy that follows.
//
// The operands' type and orders are chosen at run time around the main loop, so that all their
// combinations share one copy of the epilogue.
#pragma once

#include <type_traits>

#include "kernels/operands.h"
#include "kernels/runtime.h"
#include "kernels/staging.h"
#include "tile/tiling.h"

namespace tilegemm::detail {

// How the spec brings one order of one operand into shared memory, and lays it out there.
template <Major kOrder, class StoredCopy, class SwizzleType, int kPaddingElements>
struct Storage {
  using Copy = Oriented<kOrder, StoredCopy>;
  using Swizzle = SwizzleType;
  static constexpr Major kMajor = kOrder;
  static constexpr int kPadding = kPaddingElements;
};

template <class Config>
struct MmaKernel {
  static constexpr bool kOnTarget = Config::kOnTarget;
  static constexpr int kThreads = Config::kThreads;
  static constexpr int kMinBlocks = Config::kBlocksPerSm;
  static constexpr int kSharedBytes = Config::kSharedBytes;
  static constexpr int kStages = Config::kStages;
  static constexpr int kBlockM = Config::kBlockM;
  static constexpr int kBlockN = Config::kBlockN;
  static constexpr int kBlockK = Config::kBlockK;

  // Split float32 arrives as three planes of bfloat16, the largest part first.
  static constexpr bool kSplit = Config::kMath == Math::kSplit;
  static constexpr int kPlanes = kSplit ? 3 : 1;
  static constexpr uint32_t kStoredTypes = kSplit ? type_bit(DType::kBFloat16) : Config::kTypes;

  template <class T>
  using TilingOf =
      Tiling<typename Config::template Atom<T>, kBlockM, kBlockN, Config::kWavesM, Config::kWavesN>;
  using Sums = typename TilingOf<typename Config::Element>::C;  // The same for all of its types.

  // One operand's part of a stage.
  template <class T, int kLines, class Storage>
  struct Planes {
    using Layout = StoredLayout<Storage::kMajor, kLines, kBlockK, Storage::kPadding>;
    SharedTile<T, Layout, typename Storage::Swizzle> planes[kPlanes];

    TILEGEMM_DEVICE void fetch(const Panel& panel, int64_t plane_stride, int64_t k_tile) {
      TILEGEMM_UNROLL
      for (int plane = 0; plane < kPlanes; ++plane) {
        const auto source = panel.aligned<T, Storage::kMajor>(plane * plane_stride);
        copy_async<typename Storage::Copy>(tile<kLines, kBlockK>(source, 0, k_tile),
                                           planes[plane].view());
      }
    }

    template <class Fragment>
    TILEGEMM_DEVICE void read(Fragment (&fragments)[kPlanes], int step) {
      constexpr int kStepK = Fragment::Distribution::kColumns;
      TILEGEMM_UNROLL
      for (int plane = 0; plane < kPlanes; ++plane) {
        load_operand(fragments[plane], tile<kLines, kStepK>(planes[plane].view(), 0, step));
      }
    }
  };

  // The six products of parts that matter in float32. Tensor cores truncate as they add, so these
  // start from zero with the smallest, and join the total by an ordinary, rounded addition.
  template <class Tiling>
  static TILEGEMM_DEVICE void multiply_split(Sums& sums, const typename Tiling::A (&a)[3],
                                             const typename Tiling::B (&b)[3]) {
    constexpr int kPartOfA[] = {2, 0, 1, 1, 0, 0};
    constexpr int kPartOfB[] = {0, 2, 1, 0, 1, 0};
    constexpr int kRowOfAtoms = Tiling::kRepeatsM;
    TILEGEMM_UNROLL
    for (int n = 0; n < Tiling::kRepeatsN; ++n) {
      Registers<float, 4, kRowOfAtoms, 1> partial = {};
      TILEGEMM_UNROLL
      for (int term = 0; term < 6; ++term) {
        gemm<typename Tiling::Atom>(
            reshape<8, kRowOfAtoms>(a[kPartOfA[term]]),
            tile<4, 1>(reshape<4, Tiling::kRepeatsN>(b[kPartOfB[term]]), 0, n), partial);
      }
      TILEGEMM_UNROLL
      for (int i = 0; i < partial.kSize; ++i) sums[n * partial.kSize + i] += partial[i];
    }
  }

  template <class T, class PlanesOfA, class PlanesOfB>
  static TILEGEMM_DEVICE void main_loop(const Launch& launch, const WorkItem& item, Sums& sums) {
    using Tiling = TilingOf<T>;
    constexpr int kSteps = kBlockK / Tiling::Atom::kK;
    static_assert(kSteps % 2 == 0, "the two sets of fragments take turns");
    struct Stage {
      PlanesOfA a;
      PlanesOfB b;
    };
    static_assert(kStages * sizeof(Stage) <= kSharedBytes);
    Stage* stages = reinterpret_cast<Stage*>(arch::shared_memory());

    const Panel a = panel_of_a(launch, item);
    const Panel b = panel_of_b(launch, item);
    const int64_t k_tiles = ceil_div(a.depth, kBlockK);
    const auto fetch = [&](int64_t k_tile, int stage) TILEGEMM_INLINE_LAMBDA {
      if (k_tile < k_tiles) {
        stages[stage].a.fetch(a, launch.a_plane_stride, k_tile);
        stages[stage].b.fetch(b, launch.b_plane_stride, k_tile);
      }
      arch::commit_copies();  // Even an empty group, so that the waits can count.
    };

    TILEGEMM_NO_UNROLL
    for (int stage = 0; stage < kStages - 1; ++stage) fetch(stage, stage);
    arch::wait_for_copies<kStages - 2>();
    arch::sync_block();

    typename Tiling::A a_fragments[2][kPlanes];
    typename Tiling::B b_fragments[2][kPlanes];
    int reading = 0;
    int vacant = kStages - 1;
    stages[reading].a.read(a_fragments[0], 0);
    stages[reading].b.read(b_fragments[0], 0);

    TILEGEMM_NO_UNROLL
    for (int64_t k_tile = 0; k_tile < k_tiles; ++k_tile) {
      TILEGEMM_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        if (step == kSteps - 1) {
          arch::wait_for_copies<kStages - 2>();
          arch::sync_block();
          vacant = reading;
          reading = reading == kStages - 1 ? 0 : reading + 1;
        }
        const int now = step % 2;
        stages[reading].a.read(a_fragments[1 - now], (step + 1) % kSteps);
        stages[reading].b.read(b_fragments[1 - now], (step + 1) % kSteps);
        if constexpr (kSplit) {
          multiply_split<Tiling>(sums, a_fragments[now], b_fragments[now]);
        } else {
          Tiling::multiply_add(sums, a_fragments[now][0], b_fragments[now][0]);
        }
        if (step == 0) fetch(k_tile + kStages - 1, vacant);
      }
    }
  }

  template <class T>
  static TILEGEMM_DEVICE void choose_orders(const Launch& launch, const WorkItem& item,
                                            Sums& sums) {
    using AK = Planes<T, kBlockM, typename Config::AK>;
    using BK = Planes<T, kBlockN, typename Config::BK>;
    if constexpr (Config::kKMajorOnly) {
      main_loop<T, AK, BK>(launch, item, sums);
    } else {
      using AMN = Planes<T, kBlockM, typename Config::AMN>;
      using BMN = Planes<T, kBlockN, typename Config::BMN>;
      if (launch.a_major == Major::kK) {
        launch.b_major == Major::kK ? main_loop<T, AK, BK>(launch, item, sums)
                                    : main_loop<T, AK, BMN>(launch, item, sums);
      } else {
        launch.b_major == Major::kK ? main_loop<T, AMN, BK>(launch, item, sums)
                                    : main_loop<T, AMN, BMN>(launch, item, sums);
      }
    }
  }

  // One work item per block. In a loop over them, the compiler would compute the addresses of
  // every main loop up front, and spill them.
  static TILEGEMM_DEVICE void run(const Launch& launch) {
    WorkQueue queue(launch, kBlockM, kBlockN, arch::block_index(), arch::block_count());
    WorkItem item;
    if (!queue.next(item)) return;
    Sums sums = {};
    with_listed_type<kStoredTypes>(launch.a.type, [&](auto tag) TILEGEMM_INLINE_LAMBDA {
      choose_orders<typename decltype(tag)::Type>(launch, item, sums);
    });
    finish_tile<kThreads, kSharedBytes>(launch, item, sums);
  }
};

template <class Config>
void launch_mma(const Launch& launch, const Stream& stream) {
  launch_kernel<MmaKernel<Config>>(launch.blocks, stream, launch);
}

}  // namespace tilegemm::detail
