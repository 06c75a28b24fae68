// The GEMM kernel of plain fused multiply-adds: every type, any strides, both vendors.
//
// The spec fixes the order of each operand in shared memory. One that is aligned and already in
// that order arrives 16 bytes at a time; any other, element by element, widened to the type of the
// sums. So one main loop serves every call.
#pragma once

#include "kernels/operands.h"
#include "kernels/pipeline.h"
#include "kernels/staging.h"
#include "tile/gemm.h"

namespace tilegemm::detail {

template <class Config, class Program>
struct FmaKernel {
  using Params = LaunchOf<Config>;
  using Sum = typename Config::Sum;
  static constexpr bool kOnTarget = Config::kOnTarget;
  static constexpr bool kAwaitsPriorKernel = true;
  static constexpr int kThreads = Config::kThreads;
  static constexpr int kMinBlocks = Config::kBlocksPerSm;
  static constexpr int kSharedBytes = Config::kSharedBytes;
  static constexpr int kBlockK = Config::kBlockK;
  static constexpr int kVector = kMaxVectorBytes / sizeof(Sum);
  // The depth of one step, so that reads are whole vectors whichever way they run.
  static constexpr int kStepK =
      Config::kSharedA == Major::kK || Config::kSharedB == Major::kK ? kVector : 1;

  template <class View>
  static constexpr bool kWidens = !std::is_same_v<typename View::Element, Sum>;

  // An operand of run_pipeline(). `Threads` are the factors that tell a thread its lines.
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
    using Fragment = RegisterTile<Sum, Step>;
    using StepLayout =
        Layout<Mode<Int<kMine>, Int<kLineStride>>, Mode<Int<kStepK>, Int<kDepthStride>>>;

    // Elementwise copies. Eight lanes along K fill a memory sector, and can still write to
    // different banks when they transpose.
    using AlongK =
        Distribution<Axis<Register<kLines * 8 / kThreads, kBlockK / 8>, Thread<kThreads / 8, 8>>,
                     Axis<Register<kBlockK / 8>, Thread<8>>>;
    using AlongLines = typename BlockRaked<kBlockK, kLines, kThreads, 1>::Transposed;

    enum class Way { kVectors, kAlongK, kAlongLines };

    Panel panel;
    DType type;
    Way way;
    PanelCursor<Sum> cursor;  // For an operand that needs no widening.
    int64_t next_tile = 0;    // For one that does.

    TILEGEMM_DEVICE Side(const Panel& panel, DType type) : panel(panel), type(type) {
      way = size_of(type) == sizeof(Sum) && panel.is_aligned<Sum, kOrder>() ? Way::kVectors
            : panel.runs_along_k()                                          ? Way::kAlongK
                                                                            : Way::kAlongLines;
      with_source([&]<class Copy, class View>(Copy, const View& source) TILEGEMM_INLINE_LAMBDA {
        if constexpr (!kWidens<View>) cursor.template start<Copy>(source);
      });
    }

    // Calls visit(the distribution of its copy, a view of the panel).
    template <class Visit>
    TILEGEMM_DEVICE void with_source(Visit visit) const {
      with_listed_type<Config::kTypes>(type, [&](auto tag) TILEGEMM_INLINE_LAMBDA {
        using T = typename decltype(tag)::Type;
        if constexpr (std::is_same_v<T, Sum>) {
          if (way == Way::kVectors) {
            return visit(Oriented<kOrder, StoredCopy>{}, panel.aligned<T, kOrder>());
          }
        }
        way == Way::kAlongK ? visit(AlongK{}, panel.strided<T>())
                            : visit(AlongLines{}, panel.strided<T>());
      });
    }

    template <class Copy, class View>
    static TILEGEMM_DEVICE void copy(const View& source, int64_t k_tile, Tile& stage) {
      if constexpr (kWidens<View>) {
        RegisterTile<Sum, Copy> widened;
        load(widened, tile<kLines, kBlockK>(source, 0, k_tile));
        store(widened, stage.view());
      } else {
        copy_async<Copy>(tile<kLines, kBlockK>(source, 0, k_tile), stage.view());
      }
    }

    TILEGEMM_DEVICE void fetch(int64_t k_tile, Tile& stage) const {
      with_source([&]<class Copy>(Copy, const auto& source)
                      TILEGEMM_INLINE_LAMBDA { copy<Copy>(source, k_tile, stage); });
    }

    TILEGEMM_DEVICE void fetch_next(Tile& stage) {
      with_source([&]<class Copy, class View>(Copy, const View& source) TILEGEMM_INLINE_LAMBDA {
        if constexpr (kWidens<View>) {
          copy<Copy>(source, next_tile++, stage);
        } else {
          cursor.template copy_next<Copy>(source, stage.view());
        }
      });
    }

    static TILEGEMM_DEVICE void read(Fragment& fragment, Tile& stage, int step) {
      load(fragment, tile<kLines, kStepK>(stage.view(), 0, step));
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

  static TILEGEMM_DEVICE void run(const Params& launch) {
    WorkItem item;
    if (!find_item<Config>(launch, item)) return;

    Sums sums[Program::kProducts] = {};
    // Computes the transpose, which keeps an element of b in the reuse cache while a's go by.
    const auto multiply = [&](const auto& a, const auto& b, int product) TILEGEMM_INLINE_LAMBDA {
      gemm(make_tensor(b.values, typename B::StepLayout{}),
           make_tensor(a.values, typename A::StepLayout{}),
           make_tensor(sums[product].values, ColumnMajor<B::kMine, A::kMine>{}));
    };
    const auto make_b = [&](const Panel& panel)
                            TILEGEMM_INLINE_LAMBDA { return B(panel, launch.a.type); };
    for_each_term(launch, item, [&](const auto& term, const WorkItem& part) TILEGEMM_INLINE_LAMBDA {
      run_pipeline<Config, kBlockK / kStepK>(A(panel_of_a(term, part), launch.a.type),
                                             operands_of_b<Program::kProducts>(term, part, make_b),
                                             part, multiply);
    });
    // Vector stores would tie each sum to the register bank of the b that it meets, and most
    // multiply-adds would then take two cycles.
    finish_tile<Program, kThreads, kSharedBytes, /*kOneByOne=*/sizeof(Sum) == 4>(launch, item,
                                                                                 sums);
  }
};

}  // namespace tilegemm::detail
