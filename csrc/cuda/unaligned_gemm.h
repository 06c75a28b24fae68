// The GEMM kernel for small products of 16-bit operands whose rows start anywhere.
//
// Such a product is over in a few microseconds, and packing an operand would double that. So lanes
// move single elements, in and out, and many short-lived waves hide each other's latency.
//
// Where rows start on 4 bytes, lanes can move pairs. That is enough for cp.async, so a tile with
// several stages loads pairs, and keeps up with memory over a long K too.
#pragma once

#include "kernels/operands.h"
#include "kernels/staging.h"
#include "tile/tiling.h"

namespace tilegemm::detail {

template <class Config, class Program>
struct UnalignedKernel {
  using Params = Launch;
  static constexpr bool kOnTarget = Config::kOnTarget;
  static constexpr bool kAwaitsPriorKernel = true;
  static constexpr int kThreads = Config::kThreads;
  static constexpr int kMinBlocks = Config::kBlocksPerSm;
  static constexpr int kStagesBytes = Config::kSharedBytes;
  static constexpr int kSharedBytes = kStagesBytes + Config::kParkingBytes;
  static constexpr int kBlockM = Config::kBlockM;
  static constexpr int kBlockN = Config::kBlockN;
  static constexpr int kBlockK = Config::kBlockK;
  static constexpr int kStages = Config::kStages;
  static constexpr int kPadding = 8;  // Elements after a line, to put the next in other banks.

  template <class T>
  using TilingOf = Tiling<Mma16x8x16<T>, kBlockM, kBlockN, Config::kWavesM, Config::kWavesN>;
  using Sums = typename TilingOf<Half>::C;

  // A wave's lanes lie side by side in a line. A thread then needs one address for each line.
  template <int kLines, int kLength, int kWidth,
            int kAcross = smaller(kLength / kWidth, int{arch::kWaveSize}),
            int kDown = kThreads / kAcross>
  using SideBySide = Distribution<
      Axis<Register<kLines / kDown, kLength / kAcross>, Thread<kDown, kAcross>>,
      Axis<Register<kLength / kWidth / kAcross, kWidth>, Thread<kAcross>, Register<kWidth>>>;

  // A tile of an operand on its way to shared memory, where it keeps its own order.
  template <class T, int kExtent, Major kMajor>
  class Operand {
    static constexpr bool kAlongK = kMajor == Major::kK;
    static constexpr int kLines = kAlongK ? kExtent : kBlockK;
    static constexpr int kLength = kAlongK ? kBlockK : kExtent;
    using Copy = SideBySide<kLines, kLength, kStages == 1 ? 1 : 2>;

   public:
    using Tile = SharedTile<T, StoredLayout<kMajor, kExtent, kBlockK, kPadding>>;

    TILEGEMM_DEVICE explicit Operand(const Panel& panel)
        : next_(static_cast<const uint16_t*>(panel.data) + panel.offset),
          line_stride_(kAlongK ? panel.line_stride : panel.depth_stride),
          lines_(kAlongK ? panel.lines : panel.depth),
          length_(kAlongK ? panel.depth : panel.lines) {
      prefetch();
      const Coordinate origin = Copy::origin(this_thread());
      next_ += int64_t{origin.row} * line_stride_ + origin.column;
      lines_ -= origin.row, length_ -= origin.column;
    }

    // What lies outside the panel becomes zero.
    TILEGEMM_DEVICE void load_next() {
      TILEGEMM_UNROLL
      for (int i = 0; i < Copy::kRegisters; ++i) elements_[i] = is_inside(i) ? *source(i) : 0;
      advance();
    }

    TILEGEMM_DEVICE void put(Tile& tile) const {
      const auto mine = partition<Oriented<kMajor, Copy>>(tile.view(), this_thread());
      TILEGEMM_UNROLL
      for (int i = 0; i < Copy::kRegisters; ++i) mine(i) = bit_cast<T>(uint16_t(elements_[i]));
    }

    // Both in one, for pairs. A line of odd length has been packed, and so a zero follows it.
    TILEGEMM_DEVICE void copy_next(Tile& tile) {
      const auto mine = partition<Oriented<kMajor, Copy>>(tile.view(), this_thread());
      TILEGEMM_UNROLL
      for (int i = 0; i < Copy::kRegisters; i += 2) {
        arch::copy_async<4>(&mine(i), source(i), is_inside(i) ? 4 : 0);
      }
      advance();
    }

   private:
    TILEGEMM_DEVICE bool is_inside(int i) const {
      const auto [line, along] = Copy::step(i);
      return line < (along < length_ ? lines_ : 0);
    }

    TILEGEMM_DEVICE const uint16_t* source(int i) const {
      const auto [line, along] = Copy::step(i);
      return next_ + int64_t{line} * line_stride_ + along;
    }

    TILEGEMM_DEVICE void advance() {
      next_ += int64_t{kBlockK} * (kAlongK ? 1 : line_stride_);
      (kAlongK ? length_ : lines_) -= kBlockK;
    }

    // The first few tiles, a cache line for each thread.
    TILEGEMM_DEVICE void prefetch() const {
      constexpr int kPiece = 128 / sizeof(T);
      constexpr unsigned kPieces =
          kAlongK ? ceil_div(kThreads, kLines) : ceil_div(kLength, kPiece) + 1;
      const int line = arch::thread_index() / kPieces;
      const int along = arch::thread_index() % kPieces * kPiece;
      if (line < lines_ && length_ > 0 && along < length_ + kPiece - 1) {
        arch::prefetch_to_l2(next_ + int64_t{line} * line_stride_ + smaller(along, length_ - 1));
      }
    }

    const uint16_t* next_;
    int line_stride_;
    int lines_, length_;  // From the thread's first element of the next tile, to the panel's edges.
    uint32_t elements_[Copy::kRegisters];  // Narrower ones would be packed, which waits for them.
  };

  template <class T, Major kAMajor, Major kBMajor>
  static TILEGEMM_DEVICE void main_loop(const Launch& launch, const WorkItem& item, Sums& sums) {
    using Tiling = TilingOf<T>;
    constexpr int kStepK = Tiling::Atom::kK;
    using A = Operand<T, kBlockM, kAMajor>;
    using B = Operand<T, kBlockN, kBMajor>;
    A a(panel_of_a(launch, item));
    B b(panel_of_b(launch, item));
    struct Stage {
      typename A::Tile a;
      typename B::Tile b;
    };
    static_assert(kStages * sizeof(Stage) <= kStagesBytes);
    Stage* const stages = reinterpret_cast<Stage*>(arch::shared_memory());
    const auto multiply = [&](Stage& stage) TILEGEMM_INLINE_LAMBDA {
      TILEGEMM_UNROLL
      for (int step = 0; step < kBlockK / kStepK; ++step) {
        typename Tiling::A a_fragment;
        typename Tiling::B b_fragment;
        load_operand(a_fragment, tile<kBlockM, kStepK>(stage.a.view(), 0, step));
        load_operand(b_fragment, tile<kBlockN, kStepK>(stage.b.view(), 0, step));
        Tiling::multiply_add(sums, a_fragment, b_fragment);
      }
    };

    arch::wait_for_prior_kernel();
    arch::allow_next_kernel();
    const int depth = item.k_end - item.k_begin;
    if constexpr (kStages == 1) {
      a.load_next(), b.load_next();
      TILEGEMM_NO_UNROLL
      for (int left = depth; left > 0; left -= kBlockK) {
        a.put(stages->a), b.put(stages->b);
        if (left > kBlockK) a.load_next(), b.load_next();
        arch::sync_block();
        multiply(*stages);
        arch::sync_block();
      }
    } else {
      constexpr int kAhead = (kStages - 1) * kBlockK;
      Stage* oldest = stages;
      TILEGEMM_NO_UNROLL
      for (int k = -kAhead; k < depth; k += kBlockK) {
        if (k + kAhead < depth) a.copy_next(oldest->a), b.copy_next(oldest->b);
        arch::commit_copies();
        if (++oldest == stages + kStages) oldest = stages;
        if (k >= 0) multiply(*oldest);
        arch::wait_for_copies<kStages - 2>();
        arch::sync_block();
      }
    }
  }

  static TILEGEMM_DEVICE void run(const Launch& launch) {
    WorkItem item;
    if (!WorkQueue(launch, kBlockM, kBlockN, arch::block_index(), 0).next_dense(item)) return;

    // The item waits for the epilogue behind the stages, since the main loop needs every register.
    WorkItem& parked = *reinterpret_cast<WorkItem*>(arch::shared_memory() + kStagesBytes);
    if (arch::thread_index() == 0) parked = item;

    if (const Matrix& bias = launch.epilogue.inputs[slot::kBias];
        launch.rounding_run && bias.data && arch::thread_index() < item.columns) {
      arch::prefetch_to_l2(static_cast<const char*>(bias.data) +
                           (item.column + arch::thread_index()) * bias.column_stride *
                               size_of(bias.type));
    }

    Sums sums = {};
    with_forms<Config>(launch, [&](auto tag, auto a, auto b) TILEGEMM_INLINE_LAMBDA {
      main_loop<typename decltype(tag)::Type, a(), b()>(launch, item, sums);
    });

    using Staged = SharedTile<float, RowMajor<kBlockM, kBlockN, kBlockN + kPadding>>;
    static_assert(sizeof(Staged) <= kStagesBytes);
    const auto staged = reinterpret_cast<Staged*>(arch::shared_memory())->view();
    store(sums, staged);
    arch::sync_block();
    finish_staged<Program, kThreads, /*kRuns=*/2, 1>(launch, WorkItem(parked), staged,
                                                     arch::thread_index());
  }
};

}  // namespace tilegemm::detail
