// The GEMM kernel for sm_80 and later: cp.async, swizzled shared memory, ldmatrix, mma.sync.
//
// The operands' type and orders are chosen at run time around the main loop, so that all their
// combinations share one copy of the epilogue.
#pragma once

#include "kernels/operands.h"
#include "kernels/pipeline.h"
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

template <class Config, class Program>
struct MmaKernel {
  using Params = LaunchOf<Config>;
  static constexpr bool kOnTarget = Config::kOnTarget;
  static constexpr bool kAwaitsPriorKernel = true;
  static constexpr int kThreads = Config::kThreads;
  static constexpr int kMinBlocks = Config::kBlocksPerSm;
  static constexpr int kStagesBytes = Config::kSharedBytes;
  static constexpr int kSharedBytes = kStagesBytes + Config::kParkingBytes;
  static_assert(sizeof(WorkItem) <= Config::kParkingBytes);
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

  // An operand of run_pipeline(). `OnePlane` is its fragment of one plane.
  template <class OnePlane, class Storage>
  struct Operand {
    using T = typename OnePlane::Element;
    using Copy = typename Storage::Copy;
    static constexpr int kLines = OnePlane::Distribution::kRows;
    static constexpr int kStepK = OnePlane::Distribution::kColumns;
    using Layout = StoredLayout<Storage::kMajor, kLines, kBlockK, Storage::kPadding>;
    using Tile = SharedTile<T, Layout, typename Storage::Swizzle>[kPlanes];
    using Fragment = OnePlane[kPlanes];

    Panel panel;
    int64_t plane_stride;
    PanelCursor<T> cursors[kPlanes];

    TILEGEMM_DEVICE Operand(const Panel& panel, int64_t plane_stride)
        : panel(panel), plane_stride(plane_stride) {
      TILEGEMM_UNROLL
      for (int i = 0; i < kPlanes; ++i) cursors[i].template start<Copy>(plane(i));
    }

    TILEGEMM_DEVICE auto plane(int index) const {
      return panel.aligned<T, Storage::kMajor>(index * plane_stride);
    }

    TILEGEMM_DEVICE void fetch(int64_t k_tile, Tile& stage) const {
      TILEGEMM_UNROLL
      for (int i = 0; i < kPlanes; ++i) {
        copy_async<Copy>(tile<kLines, kBlockK>(plane(i), 0, k_tile), stage[i].view());
      }
    }

    TILEGEMM_DEVICE void fetch_next(Tile& stage) {
      TILEGEMM_UNROLL
      for (int i = 0; i < kPlanes; ++i)
        cursors[i].template copy_next<Copy>(plane(i), stage[i].view());
    }

    static TILEGEMM_DEVICE void read(Fragment& fragment, Tile& stage, int step) {
      TILEGEMM_UNROLL
      for (int i = 0; i < kPlanes; ++i) {
        load_operand(fragment[i], tile<kLines, kStepK>(stage[i].view(), 0, step));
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

  template <class T, Major kAMajor, Major kBMajor>
  static TILEGEMM_DEVICE void main_loop(const Params& launch, const WorkItem& item,
                                        Sums (&sums)[Program::kProducts]) {
    using Tiling = TilingOf<T>;
    using A = Operand<typename Tiling::A, typename Config::template A<kAMajor>>;
    using B = Operand<typename Tiling::B, typename Config::template B<kBMajor>>;
    const auto multiply = [&](const auto& a, const auto& b, int product) TILEGEMM_INLINE_LAMBDA {
      if constexpr (kSplit) {
        multiply_split<Tiling>(sums[product], a, b);
      } else {
        Tiling::multiply_add(sums[product], a[0], b[0]);
      }
    };
    const auto make_b = [&](const Panel& panel)
                            TILEGEMM_INLINE_LAMBDA { return B(panel, launch.b_plane_stride); };
    for_each_term(launch, item, [&](const auto& term, const WorkItem& part) TILEGEMM_INLINE_LAMBDA {
      run_pipeline<Config, kBlockK / Tiling::Atom::kK>(
          A(panel_of_a(term, part), launch.a_plane_stride),
          operands_of_b<Program::kProducts>(term, part, make_b), part, multiply);
    });
  }

  // One work item per block. In a loop over them, the compiler would compute the addresses of
  // every main loop up front, and spill them.
  static TILEGEMM_DEVICE void run(const Params& launch) {
    WorkItem item;
    if (!find_item<Config>(launch, item)) return;

    // The item waits for the epilogue behind the stages, since the main loop needs every register.
    WorkItem& parked = *reinterpret_cast<WorkItem*>(arch::shared_memory() + kStagesBytes);
    if (arch::thread_index() == 0) parked = item;

    Sums sums[Program::kProducts] = {};
    with_forms<Config, kStoredTypes>(launch, [&](auto tag, auto a, auto b) TILEGEMM_INLINE_LAMBDA {
      main_loop<typename decltype(tag)::Type, a(), b()>(launch, item, sums);
    });
    arch::sync_block();
    finish_tile<Program, kThreads, kStagesBytes>(launch, WorkItem(parked), sums);
  }
};

}  // namespace tilegemm::detail
