// One operand's way through AMD's matrix kernel: fetch to registers, put in LDS, read for the atom.
#pragma once

#include <cstdint>

#include "kernels/operands.h"
#include "tile/copy.h"

namespace tilegemm::detail {

// `Order` has the spec's distributions and swizzle, over the tile as it is stored: its rows are
// contiguous, whether they run along K or along M or N.
template <class T, class Order, int kBlockK>
class MatrixOperand {
  using Copy = typename Order::Copy;
  static constexpr Major kMajor = Order::kMajor;
  static constexpr int kChunk = kMaxVectorBytes / sizeof(T);
  static constexpr int kChunks = Copy::kRegisters / kChunk;

 public:
  using Shared = SharedTile<T, RowMajor<Copy::kRows, Copy::kColumns>, typename Order::Swizzle>;
  using Read = Oriented<kMajor, typename Order::Read>;  // Indexed (m or n, k).
  using Fragment = RegisterTile<T, Read>;
  static constexpr int kStepK = Read::kColumns;

  TILEGEMM_DEVICE explicit MatrixOperand(const Panel& panel) : panel_(panel) {}

  // Starts loading a tile's whole chunks. Touching a part of one here would wait for the load.
  TILEGEMM_DEVICE void fetch(int64_t k_tile) {
    const auto source = stored_tile(k_tile);
    const auto mine = partition<Copy>(source, this_thread());
    const auto chunk = [&](int i) { return *reinterpret_cast<const Chunk*>(&mine(i * kChunk)); };
    if (source.template extent<0>() == Copy::kRows && source.template extent<1>() == Copy::kColumns)
        [[likely]] {
      TILEGEMM_UNROLL
      for (int i = 0; i < kChunks; ++i) in_flight_[i] = chunk(i);
    } else {
      TILEGEMM_UNROLL
      for (int i = 0; i < kChunks; ++i) {
        in_flight_[i] = {};
        if (mine.contains(i * kChunk + kChunk - 1)) in_flight_[i] = chunk(i);
      }
    }
  }

  // Stores the tile that was fetched. The whole block calls it, and a barrier completes it.
  TILEGEMM_DEVICE void put(int64_t k_tile, Shared& shared) const {
    const auto destination = shared.view();
    const auto mine = partition<Copy>(destination, this_thread());
    TILEGEMM_UNROLL
    for (int i = 0; i < kChunks; ++i) *reinterpret_cast<Chunk*>(&mine(i * kChunk)) = in_flight_[i];

    // Rows that end inside a chunk: those last few elements replace the zeros just stored.
    const auto source = stored_tile(k_tile);
    const int columns = source.template extent<1>();
    if (columns % kChunk == 0) [[likely]]
      return;
    arch::sync_block();
    TILEGEMM_NO_UNROLL
    for (int i = arch::thread_index(); i < source.template extent<0>() * kChunk; i += kThreads) {
      const int row = i / kChunk, column = columns / kChunk * kChunk + i % kChunk;
      if (column < columns) destination(row, column) = source(row, column);
    }
  }

  static TILEGEMM_DEVICE Fragment read(Shared& shared, int step) {
    Fragment fragment;
    load(fragment, tile<Read::kRows, kStepK>(oriented(shared.view()), 0, step));
    return fragment;
  }

  // A fragment as gemm takes it: (a lane's values for one atom, atoms down, atoms along K). One
  // 16-byte read may feed several atoms, as any order of K will do that both operands share.
  template <class Atom>
  static TILEGEMM_DEVICE auto by_atom(const Fragment& fragment) {
    constexpr int kValues = Atom::DistributionA::kRegisters;
    constexpr int kDown = Read::Rows::kRegisters;
    constexpr int kAlong = Read::Columns::kRegisters;
    constexpr int kDownStride = kMajor == Major::kK ? kAlong : 1;
    constexpr int kAlongStride = kMajor == Major::kK ? 1 : kDown;
    return make_tensor(fragment.values,
                       make_layout(mode(Int<kValues>{}, Int<kAlongStride>{}),
                                   mode(Int<kDown>{}, Int<kDownStride>{}),
                                   mode(Int<kAlong / kValues>{}, Int<kValues * kAlongStride>{})));
  }

 private:
  using Chunk = Words<kMaxVectorBytes>;
  static constexpr int kThreads = Copy::kRows * Copy::kColumns / Copy::kRegisters;

  // Turns (m or n, k) into the stored order, and back.
  template <class View>
  static TILEGEMM_DEVICE auto oriented(const View& view) {
    if constexpr (kMajor == Major::kK) {
      return view;
    } else {
      return transpose(view);
    }
  }

  TILEGEMM_DEVICE auto stored_tile(int64_t k_tile) const {
    return oriented(tile<Read::kRows, kBlockK>(panel_.aligned<T, kMajor>(), 0, k_tile));
  }

  Panel panel_;
  Chunk in_flight_[kChunks];
};

}  // namespace tilegemm::detail
