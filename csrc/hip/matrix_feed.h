// Brings one operand's tiles of K from global memory to LDS, in chunks of 16 bytes.
//
// There are two ways. load() takes any tile: one that ends early along K, or whose rows are far
// apart. fetch() takes only whole and near ones, and then needs no arithmetic on vectors at all.
// What either finds past the edge of M or N reaches only sums that are never stored.
#pragma once

#include <cstdint>

#include "hip/arch/memory.h"
#include "hip/arch/pace.h"
#include "kernels/chunk.h"
#include "kernels/operands.h"
#include "tile/copy.h"

namespace tilegemm::detail {

// `Order` has the spec's distributions and swizzle, over the tile as it is stored: its rows are
// contiguous, whether they run along K or along M or N.
template <class T, class Order>
using StoredTile =
    SharedTile<T, RowMajor<Order::Copy::kRows, Order::Copy::kColumns>, typename Order::Swizzle>;

template <class T, class Order, class Config>
class MatrixFeed {
  using Copy = typename Order::Copy;
  static constexpr bool kAlongK = Order::kMajor == Major::kK;
  static constexpr int kChunk = sizeof(Chunk) / sizeof(T);
  static constexpr uint32_t kRange = 1u << 31;  // Of a buffer, and so an offset that is outside it.

 public:
  using Shared = StoredTile<T, Order>;
  static constexpr int kChunks = Copy::kRegisters / kChunk;
  using Chunks = Array<Chunk, kChunks>;

  TILEGEMM_DEVICE explicit MatrixFeed(const Panel& panel)
      : first_(reinterpret_cast<uintptr_t>(panel.data) + panel.offset * sizeof(T)),
        pitch_(arch::of_first_lane(uint64_t(kAlongK ? panel.line_stride : panel.depth_stride) *
                                   sizeof(T))),
        lines_(panel.lines),
        wave_leader_(arch::of_first_lane(arch::thread_index())) {
    TILEGEMM_UNROLL
    for (int i = 0; i < kChunks; ++i) {
      const Coordinate at = source(arch::thread_index(), i);
      const uint32_t offset = at.row * uint32_t(pitch_) + at.column * sizeof(T);
      offsets_[i] = (kAlongK ? at.row : at.column) < lines_ ? offset : kRange;
    }
  }

  TILEGEMM_DEVICE bool is_near() const {
    return ((kAlongK ? lines_ : Copy::kRows) - 1) * pitch_ < kRange / 2;
  }

  // Starts loading a tile that is `depth` deep. A chunk outside it repeats one inside.
  TILEGEMM_DEVICE Chunks load(int thread, int k_tile, int depth) {
    tile_ = arch::of_first_lane(first_ + k_tile * tile_bytes());
    const int rows = kAlongK ? lines_ : depth, columns = kAlongK ? depth : lines_;
    Chunks chunks;
    TILEGEMM_UNROLL
    for (int i = 0; i < kChunks; ++i) {
      const Coordinate at = source(thread, i);
      const uint32_t row = smaller(at.row, rows - 1);
      const uint32_t column = smaller(at.column, (columns - 1) & -kChunk);
      chunks[i] = arch::load_chunk<Chunk>(tile_ + row * pitch_ + column * sizeof(T));
    }
    return chunks;
  }

  // Stores what load() gave, with zeros from `depth` on.
  static TILEGEMM_DEVICE void store(int thread, Chunks chunks, int depth, Shared& shared) {
    if (depth < Config::kBlockK) {
      TILEGEMM_UNROLL
      for (int i = 0; i < kChunks; ++i) {
        const Coordinate at = source(thread, i);
        chunks[i] = first_elements(chunks[i], kAlongK          ? depth - at.column
                                              : at.row < depth ? kChunk
                                                               : 0);
      }
    }
    write(thread, chunks, shared);
  }

  // Starts loading the tile before the last one loaded, or zeros if it is not wanted: straight to
  // `shared` with kLoadsDirect, and otherwise to registers, from which put() takes it.
  TILEGEMM_DEVICE void fetch(bool is_wanted, [[maybe_unused]] Shared& shared) {
    tile_ -= tile_bytes();
    const arch::Buffer buffer{tile_, is_wanted ? kRange : 0};
    TILEGEMM_UNROLL
    for (int i = 0; i < kChunks; ++i) {
      if constexpr (Config::kLoadsDirect) {
        arch::load_to_shared(place(wave_leader_, i, shared), buffer, offsets_[i]);
      } else {
        fetched_[i] = arch::load_chunk<Chunk>(buffer, offsets_[i]);
      }
    }
  }

  TILEGEMM_DEVICE void put(Shared& shared) const { write(arch::thread_index(), fetched_, shared); }

  // Where a thread's chunk goes. Direct loads land lane after lane, so they swizzle their source.
  static TILEGEMM_DEVICE Chunk* place(int thread, int chunk, Shared& shared) {
    const ThreadIndex who = thread_at(thread, arch::kWaveSize);
    const auto at = [&](auto view) TILEGEMM_INLINE_LAMBDA {
      return reinterpret_cast<Chunk*>(&partition<Copy>(view, who)(chunk * kChunk));
    };
    return Config::kLoadsDirect ? at(make_tensor(shared.elements, shared.view().layout))
                                : at(shared.view());
  }

 private:
  static TILEGEMM_DEVICE Coordinate source(int thread, int chunk) {
    const Coordinate at = Copy::coordinate(thread_at(thread, arch::kWaveSize), chunk * kChunk);
    if constexpr (!Config::kLoadsDirect) return at;
    const uint32_t index =
        Order::Swizzle::apply((at.row * Copy::kColumns + at.column) * sizeof(T)) / sizeof(T);
    return {int(index / Copy::kColumns), int(index % Copy::kColumns)};
  }

  TILEGEMM_DEVICE uint64_t tile_bytes() const {
    return Config::kBlockK * (kAlongK ? sizeof(T) : pitch_);
  }

  static TILEGEMM_DEVICE Chunk first_elements(Chunk chunk, int count) {
    TILEGEMM_UNROLL
    for (int word = 0; word < 4; ++word) {
      const int bytes = larger(count * int{sizeof(T)} - 4 * word, 0);
      chunk.elements[word] &= bytes < 4 ? (1u << 8 * bytes) - 1 : ~0u;
    }
    return chunk;
  }

  static TILEGEMM_DEVICE void write(int thread, const Chunks& chunks, Shared& shared) {
    TILEGEMM_UNROLL
    for (int i = 0; i < kChunks; ++i) {
      *place(thread, i, shared) = Config::kMath == Math::kTf32 ? as_tf32(chunks[i]) : chunks[i];
    }
  }

  // To nearest, since the instruction would truncate. The carry must not reach a NaN's sign.
  static TILEGEMM_DEVICE Chunk as_tf32(Chunk chunk) {
    TILEGEMM_UNROLL
    for (int word = 0; word < 4; ++word) {
      const uint32_t bits = chunk.elements[word];
      const float value = bit_cast<float>(bits);
      chunk.elements[word] = value != value ? 0x7fc00000 : (bits + 0x1000) & ~0x1fff;
    }
    return chunk;
  }

  uint64_t first_;
  uint64_t tile_ = 0;
  uint64_t pitch_;  // Bytes from one stored row to the next.
  int lines_;
  int wave_leader_;
  uint32_t offsets_[kChunks];
  Chunks fetched_;
};

}  // namespace tilegemm::detail
