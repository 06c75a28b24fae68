// The kernels for huge batches of small matrices, where memory is the limit.
//
// SmallByThreads gives a few results to each thread, and reads its operands straight through the
// cache: for the tiniest matrices, and for shallow products. SmallByWaves gives a whole tile to
// each wave, which has shared memory of its own and never waits for another. Both take any size and
// any strides, and neither splits K or takes groups. The formula takes more registers than all the
// rest, so only rounding has a kernel of its own.
#pragma once

#include <type_traits>

#include "kernels/operands.h"
#include "kernels/staging.h"
#include "tile/batched.h"
#include "tile/tiling.h"

namespace tilegemm::detail {

// Takes the last digit, of base `count`, off `index`. Most counts are 1, and need no division.
TILEGEMM_DEVICE uint32_t take_digit(uint32_t& index, uint32_t count) {
  if (count == 1) return 0;
  const uint32_t whole = index;
  index = whole < count ? 0 : whole / count;
  return whole - index * count;
}

// The work item of `tile_m` x `tile_n` results in each of `matrices` matrices.
TILEGEMM_DEVICE WorkItem small_item(const SmallLaunch& small, uint32_t index, int matrices,
                                    int tile_m, int tile_n) {
  const Launch& launch = small.launch;
  WorkItem item = {};
  item.column = int64_t{take_digit(index, launch.tiles_n)} * tile_n;
  item.row = int64_t{take_digit(index, launch.tiles_m)} * tile_m;
  item.inner = take_digit(index, small.chunks) * matrices;
  item.outer = index;
  item.rows = smaller<int64_t>(tile_m, launch.m - item.row);
  item.columns = smaller<int64_t>(tile_n, launch.n - item.column);
  item.k_end = launch.k;
  return item;
}

template <class Config, class Program, bool kOnlyRounds>
struct SmallByThreads {
  using Params = SmallLaunch;
  using Sum = typename Config::Sum;
  static constexpr bool kOnTarget = Config::kOnTarget;
  static constexpr int kThreads = Config::kThreads;
  static constexpr int kMinBlocks = kOnlyRounds ? Config::kBlocksPerSm : 1;
  static constexpr int kSharedBytes = 0;
  static constexpr int kMatrices = Config::kMatrices;  // These three are one thread's.
  static constexpr int kRows = Config::kBlockM;
  static constexpr int kColumns = Config::kBlockN;
  static constexpr int kLines = kMatrices * kRows;
  using Share = BatchShare<kMatrices, kRows, kColumns>;
  using Sums = Registers<Sum, kMatrices, kRows, kColumns>;

  template <class T>
  static TILEGEMM_DEVICE auto batch_of(const Panel& panel, int matrices, const Matrix& matrix) {
    const auto first = panel.strided<T>();
    return make_tensor(first.data, make_layout(mode(matrices, matrix.inner_stride),
                                               first.layout.first, first.layout.rest.first));
  }

  // The sums of the thread's first row of its first matrix, `line` places on.
  static TILEGEMM_DEVICE Array<Sum, kColumns> line_of(const Sums& sums, int line) {
    Array<Sum, kColumns> values;
    TILEGEMM_UNROLL
    for (int j = 0; j < kColumns; ++j) values[j] = sums[line + j * kLines];
    return values;
  }

  template <class Finisher>
  static TILEGEMM_DEVICE void finish_lines(const Epilogue& epilogue, const WorkItem& item,
                                           int matrices, const Share& share, Sums sums) {
    const auto finish_line = [&](int line,
                                 const Array<Sum, kColumns>& values) TILEGEMM_INLINE_LAMBDA {
      const unsigned matrix = share.matrix(line % kMatrices), row = share.row(line / kMatrices);
      if (matrix >= unsigned(matrices) || row >= unsigned(item.rows)) return;
      const Run<kColumns> run{.row = item.row,
                              .column = item.column + share.column(0),
                              .count = smaller(kColumns, item.columns - share.column(0)),
                              .outer = item.outer,
                              .inner = item.inner,
                              .rows_on = int(row),
                              .matrices_on = matrix};
      finish_run<Finisher>(epilogue, run, values);
    };
    if constexpr (Finisher::kIsShort) {
      TILEGEMM_UNROLL
      for (int line = 0; line < kLines; ++line) finish_line(line, line_of(sums, line));
    } else {  // The sums file past it.
      TILEGEMM_NO_UNROLL
      for (int line = 0; line < kLines; ++line) {
        finish_line(line, line_of(sums, 0));
        TILEGEMM_UNROLL
        for (int i = 1; i < Sums::kSize; ++i) sums[i - 1] = sums[i];
      }
    }
  }

  static TILEGEMM_DEVICE void run(const SmallLaunch& small) {
    const Launch& launch = small.launch;
    const Spread spread{small.matrices, small.rows, small.columns};
    const Share share(spread, arch::thread_index());
    const int chunk = kMatrices * spread.matrices;
    const WorkItem item = small_item(small, arch::block_index(), chunk, kRows * spread.rows,
                                     kColumns * spread.columns);
    const int matrices = smaller<int64_t>(chunk, launch.batch.inner - item.inner);
    if (!share.has_work() || share.column(0) >= item.columns) return;

    Sums sums = {};
    with_listed_type<Config::kTypes>(launch.a.type, [&](auto tag) TILEGEMM_INLINE_LAMBDA {
      using T = typename decltype(tag)::Type;
      batched_gemm(share, batch_of<T>(panel_of_a(launch, item), matrices, launch.a),
                   batch_of<T>(panel_of_b(launch, item), matrices, launch.b), sums);
      if constexpr (kOnlyRounds) {
        finish_lines<Rounding<T, kColumns, Form::kAbsent>>(launch.epilogue, item, matrices, share,
                                                           sums);
      }
    });
    if constexpr (!kOnlyRounds) finish_lines<Program>(launch.epilogue, item, matrices, share, sums);
  }
};

template <class Config, class Program, bool kOnlyRounds>
struct SmallByWaves {
  using Params = SmallLaunch;
  using Sum = typename Config::Sum;
  static constexpr bool kOnTarget = Config::kOnTarget;
  static constexpr int kThreads = Config::kThreads;
  static constexpr int kMinBlocks = ceil_div(Config::kBlocksPerSm, kOnlyRounds ? 1 : 2);
  static constexpr int kSharedBytes = Config::kSharedBytes;
  static constexpr int kLanes = Config::kWaveSize;
  static constexpr int kWaves = kThreads / kLanes;
  static constexpr int kM = Config::kBlockM;
  static constexpr int kN = Config::kBlockN;
  static constexpr int kK = Config::kBlockK;

  template <class T>
  static constexpr int kVector = kMaxVectorBytes / sizeof(T);

  // No factor looks past the lane, so every wave has the same distribution, over its own tiles.
  template <int kRows, int kColumns, int kRun>
  using WaveCopy = BlockRaked<kRows, kColumns, kLanes, smaller(kRun, kRows* kColumns / kLanes)>;

  // The rows that an elementwise copy takes at a time: eight accesses in flight.
  template <int kRows, int kColumns>
  static constexpr int kBand = smaller(kRows, 8 * kLanes / kColumns);

  template <class T, Major kMajor, int kLines>
  using Operand = SharedTile<T, StoredLayout<kMajor, kLines, kK, kVector<T>>>;
  using Result = SharedTile<Sum, RowMajor<kM, kN, kN + 8>>;

  // A wave's memory holds a and b, and later the result.
  static constexpr int kWaveBytes = kSharedBytes / kWaves;
  template <class Tile>
  static TILEGEMM_DEVICE auto place(int offset_bytes = 0) {
    static_assert(sizeof(Tile) <= kWaveBytes);
    char* mine = arch::shared_memory() + this_thread().wave * kWaveBytes;
    return reinterpret_cast<Tile*>(mine + offset_bytes)->view();
  }

  // Calls visit(view) on the operand's place in shared memory, which has the operand's own order.
  template <class T, int kLines, class Visit>
  static TILEGEMM_DEVICE void with_place(const Panel& panel, int offset_bytes, Visit visit) {
    if (panel.runs_along_k()) {
      visit(place<Operand<T, Major::kK, kLines>>(offset_bytes));
    } else {
      visit(place<Operand<T, Major::kMN, kLines>>(offset_bytes));
    }
  }

  template <class View>
  static TILEGEMM_DEVICE void fetch(const Panel& panel, int64_t k_tile, const View& destination) {
    using T = typename View::Element;
    constexpr Major kMajor = View::Layout::static_stride(1) == 1 ? Major::kK : Major::kMN;
    constexpr int kLines = static_extent<View>(0);
    constexpr int kRows = kMajor == Major::kK ? kLines : kK;
    constexpr int kColumns = kMajor == Major::kK ? kK : kLines;
    if (panel.is_aligned<T, kMajor>()) {
      return copy_async<Oriented<kMajor, WaveCopy<kRows, kColumns, kVector<T>>>>(
          tile<kLines, kK>(panel.aligned<T, kMajor>(), 0, k_tile), destination);
    }
    using Elements = Oriented<kMajor, WaveCopy<kBand<kRows, kColumns>, kColumns, 1>>;
    const auto source = tile<kLines, kK>(panel.strided<T>(), 0, k_tile);
    TILEGEMM_NO_UNROLL
    for (int band = 0; band < kRows / kBand<kRows, kColumns>; ++band) {
      const int i = kMajor == Major::kK ? band : 0, j = band - i;
      RegisterTile<T, Elements> values;
      load(values, tile<Elements::kRows, Elements::kColumns>(source, i, j));
      store(values, tile<Elements::kRows, Elements::kColumns>(destination, i, j));
    }
  }

  template <class T>
  using TilingOf = typename Config::template WaveTiling<T>;
  using Sums = typename TilingOf<typename Config::Element>::C;

  template <class T>
  static TILEGEMM_DEVICE void multiply(const Panel& a, const Panel& b, Sums& sums) {
    using Tiling = TilingOf<T>;
    constexpr int kStepK = Tiling::Atom::kK;
    constexpr int kOffsetOfB = (kM * kK + (kM + kK - smaller(kM, kK)) * kVector<T>)*sizeof(T);
    TILEGEMM_NO_UNROLL
    for (int64_t k_tile = 0; k_tile * kK < a.depth; ++k_tile) {
      with_place<T, kM>(a, 0, [&](auto tile) TILEGEMM_INLINE_LAMBDA { fetch(a, k_tile, tile); });
      with_place<T, kN>(b, kOffsetOfB,
                        [&](auto tile) TILEGEMM_INLINE_LAMBDA { fetch(b, k_tile, tile); });
      arch::commit_copies();
      arch::wait_for_copies<0>();
      arch::sync_wave();

      with_place<T, kM>(a, 0, [&](auto a_tile) TILEGEMM_INLINE_LAMBDA {
        with_place<T, kN>(b, kOffsetOfB, [&](auto b_tile) TILEGEMM_INLINE_LAMBDA {
          TILEGEMM_UNROLL
          for (int step = 0; step < kK / kStepK; ++step) {
            typename Tiling::A a_fragment;
            typename Tiling::B b_fragment;
            load_operand(a_fragment, tile<kM, kStepK>(a_tile, 0, step));
            load_operand(b_fragment, tile<kN, kStepK>(b_tile, 0, step));
            Tiling::multiply_add(sums, a_fragment, b_fragment);
          }
        });
      });
      arch::sync_wave();
    }
  }

  static TILEGEMM_DEVICE void run(const SmallLaunch& small) {
    const Launch& launch = small.launch;
    const uint32_t index = arch::block_index() * kWaves + this_thread().wave;
    if (index >= small.items) return;
    const WorkItem item = small_item(small, index, 1, kM, kN);

    Sums sums = {};
    const auto finish = [&]<class Finisher>(Finisher) TILEGEMM_INLINE_LAMBDA {
      const auto staged = place<Result>();
      store(sums, staged);
      arch::sync_wave();
      // The item is worked out again: kept through the loop, it makes ptxas spill.
      finish_staged<Finisher, kLanes, /*kRuns=*/kVector<typename Config::Element>, 1>(
          launch, small_item(small, index, 1, kM, kN), staged, this_thread().lane);
    };
    with_listed_type<Config::kTypes>(launch.a.type, [&](auto tag) TILEGEMM_INLINE_LAMBDA {
      using T = typename decltype(tag)::Type;
      multiply<T>(panel_of_a(launch, item), panel_of_b(launch, item), sums);
      if constexpr (kOnlyRounds) finish(Rounding<T, kVector<T>, Form::kAbsent>{});
    });
    if constexpr (!kOnlyRounds) finish(Program{});
  }
};

}  // namespace tilegemm::detail
