// Tile distributions: which thread holds which element of a tile, and in which of its registers.
//
// Each axis of the tile is a mixed-radix number whose digits, outermost first, are factors. A
// factor takes its digit, (index / stride) % extent, from the wave, lane or register index:
//
//   Distribution<Axis<Wave<4, 1>, Lane<4, 8>>, Axis<Lane<8, 1>, Register<8, 1>>>
//
// is a 16 x 64 tile in which a wave has four rows, and a lane eight neighbours of one row. Digits
// of the wave or lane index that no factor uses mean replication: those threads hold copies.
#pragma once

#include "tile/config.h"

namespace tilegemm {

struct ThreadIndex {
  int thread;  // In the block.
  int wave;
  int lane;
};

TILEGEMM_HOST_DEVICE constexpr ThreadIndex thread_at(int thread, int wave_size) {
  const auto index = static_cast<unsigned>(thread);
  return {thread, static_cast<int>(index / wave_size), static_cast<int>(index % wave_size)};
}

struct Coordinate {
  int row;
  int column;

  friend TILEGEMM_HOST_DEVICE constexpr Coordinate operator+(Coordinate x, Coordinate y) {
    return {x.row + y.row, x.column + y.column};
  }
};

enum class Owner { kThread, kWave, kLane, kRegister };

template <Owner kFactorOwner, int kFactorExtent, int kFactorStride>
struct Factor {
  static_assert(kFactorExtent > 0 && kFactorStride > 0,
                "a factor's extent and stride must be positive: is the tile too small for this "
                "many threads, or for this vector?");
  static constexpr Owner kOwner = kFactorOwner;
  static constexpr int kExtent = kFactorExtent;
  static constexpr int kStride = kFactorStride;

  static TILEGEMM_HOST_DEVICE constexpr int digit(ThreadIndex who, int register_index) {
    const unsigned index = kOwner == Owner::kThread ? who.thread
                           : kOwner == Owner::kWave ? who.wave
                           : kOwner == Owner::kLane ? who.lane
                                                    : register_index;
    return static_cast<int>(index / kStride % kExtent);
  }
};

template <int kExtent, int kStride = 1>
using Wave = Factor<Owner::kWave, kExtent, kStride>;
template <int kExtent, int kStride = 1>
using Lane = Factor<Owner::kLane, kExtent, kStride>;
template <int kExtent, int kStride = 1>
using Register = Factor<Owner::kRegister, kExtent, kStride>;
// A digit of the index in the block, for distributions that serve waves of any size.
template <int kExtent, int kStride = 1>
using Thread = Factor<Owner::kThread, kExtent, kStride>;

template <class... Factors>
struct Axis {
  static constexpr int kExtent = (1 * ... * Factors::kExtent);
  static constexpr int kRegisters =
      (1 * ... * (Factors::kOwner == Owner::kRegister ? Factors::kExtent : 1));

  // This axis with more factors outside it.
  template <class... Outer>
  using Inside = Axis<Outer..., Factors...>;

  static TILEGEMM_HOST_DEVICE constexpr int position([[maybe_unused]] ThreadIndex who,
                                                     [[maybe_unused]] int register_index) {
    int result = 0;
    ((result = result * Factors::kExtent + Factors::digit(who, register_index)), ...);
    return result;
  }

  // How many consecutive registers are neighbours along this axis.
  static TILEGEMM_HOST_DEVICE constexpr int run() {
    int length = 1;
    ((length = Factors::kExtent == 1                                          ? length
               : Factors::kOwner == Owner::kRegister && Factors::kStride == 1 ? Factors::kExtent
                                                                              : 1),
     ...);
    return length;
  }
};

template <class RowAxis, class ColumnAxis>
struct Distribution {
  using Rows = RowAxis;
  using Columns = ColumnAxis;
  using Transposed = Distribution<ColumnAxis, RowAxis>;

  static constexpr int kRows = Rows::kExtent;
  static constexpr int kColumns = Columns::kExtent;
  static constexpr int kRegisters = Rows::kRegisters * Columns::kRegisters;  // Of each thread.
  static constexpr int kRowRun = Rows::run();
  static constexpr int kColumnRun = Columns::run();

  static TILEGEMM_HOST_DEVICE constexpr Coordinate coordinate(ThreadIndex who, int register_index) {
    return {Rows::position(who, register_index), Columns::position(who, register_index)};
  }

  // A coordinate is the thread's origin plus the register's step, which unrolling makes constant.
  static TILEGEMM_HOST_DEVICE constexpr Coordinate origin(ThreadIndex who) {
    return coordinate(who, 0);
  }
  static TILEGEMM_HOST_DEVICE constexpr Coordinate step(int register_index) {
    return coordinate({0, 0, 0}, register_index);
  }
};

namespace detail {

template <int kRows, int kColumns, int kThreads, int kVector>
struct Rake {
  static_assert(kColumns % kVector == 0, "the vector must divide a row of the tile");
  static constexpr int kAcross = kColumns / kVector < kThreads ? kColumns / kVector : kThreads;
  static constexpr int kDown = kThreads / kAcross;
  static constexpr int kSweeps = kColumns / kVector / kAcross;
  static constexpr int kPasses = kRows / kDown;
  static_assert(kAcross * kDown == kThreads && kAcross * kSweeps * kVector == kColumns &&
                    kDown * kPasses == kRows,
                "the threads must cover the tile evenly: change the tile, the number of threads "
                "or the vector");

  using Pass = Register<kPasses, kSweeps * kVector>;
  using Columns = Axis<Register<kSweeps, kVector>, Thread<kAcross>, Register<kVector>>;
};

template <int kRows, int kColumns, int kThreads, int kVector, int kWaveSize>
struct WaveRake : Rake<kRows, kColumns, kThreads, kVector> {
  using Base = Rake<kRows, kColumns, kThreads, kVector>;
  static_assert(kWaveSize % Base::kAcross == 0, "a wave must cover whole rows: widen the vector");

  using Rows = Axis<Wave<kThreads / kWaveSize>, typename Base::Pass,
                    Lane<kWaveSize / Base::kAcross, Base::kAcross>>;
};

}  // namespace detail

// Three ways to copy a row-major tile, kVector elements at a time. Neighbouring threads are side
// by side in a row; they differ in who has consecutive rows: the block, a wave or a thread.
template <int kRows, int kColumns, int kThreads, int kVector,
          class Rake = detail::Rake<kRows, kColumns, kThreads, kVector>>
using BlockRaked = Distribution<Axis<typename Rake::Pass, Thread<Rake::kDown, Rake::kAcross>>,
                                typename Rake::Columns>;

template <int kRows, int kColumns, int kThreads, int kVector, int kWaveSize,
          class Rake = detail::WaveRake<kRows, kColumns, kThreads, kVector, kWaveSize>>
using WaveRaked = Distribution<typename Rake::Rows, typename Rake::Columns>;

template <int kRows, int kColumns, int kThreads, int kVector,
          class Rake = detail::Rake<kRows, kColumns, kThreads, kVector>>
using ThreadRaked = Distribution<Axis<Thread<Rake::kDown, Rake::kAcross>, typename Rake::Pass>,
                                 typename Rake::Columns>;

}  // namespace tilegemm
