#pragma once

#include <cstdint>
#include <cstring>

#include "emulator/block.h"
#include "tile/numeric.h"

namespace tilegemm::arch {

template <class Chunk>
Chunk load_chunk(uintptr_t address) {
  Chunk chunk;
  emulator::read_chunk(&chunk, reinterpret_cast<const char*>(address));
  return chunk;
}

struct Buffer {
  uintptr_t address;
  uint32_t bytes;
};

template <class Chunk>
Chunk load_chunk(Buffer buffer, uint32_t offset) {
  if (offset >= buffer.bytes) return {};
  // What comes of it differs from one GPU to the next.
  if (buffer.bytes - offset < 16) emulator::fault("a chunk lies partly outside its buffer");
  return load_chunk<Chunk>(buffer.address + offset);
}

// Its scalar operands are those of the first lane.
struct DirectLoad {
  void* shared;
  Buffer buffer;

  static void execute(emulator::Lanes<DirectLoad> lanes) {
    for (int i = 1; i < kWaveSize; ++i) lanes(i) = lanes(0);
  }
};

template <class Chunk>
void load_to_shared(Chunk* shared, Buffer buffer, uint32_t offset) {
  DirectLoad scalars{shared, buffer};
  emulator::across_wave<DirectLoad::execute>(scalars);
  const Chunk chunk = load_chunk<Chunk>(scalars.buffer, offset);
  emulator::start_direct_load(static_cast<Chunk*>(scalars.shared) + thread_index() % kWaveSize,
                              &chunk);
}

template <int kPending>
void wait_for_loads() {
  emulator::land_copies(kPending);
}

struct TransposingRead {
  uint16_t run[4];
  uint16_t column[4];

  static void execute(emulator::Lanes<TransposingRead> lanes) {
    for (int lane = 0; lane < kWaveSize; ++lane) {
      for (int row = 0; row < 4; ++row) {
        lanes(lane).column[row] = lanes(lane / 16 * 16 + 4 * row + lane % 16 / 4).run[lane % 4];
      }
    }
  }
};

template <class T>
Array<T, 4> read_transposed(const T* shared) {
  TransposingRead operands;
  emulator::require_access(shared, 8, 8, true);
  std::memcpy(operands.run, shared, 8);
  emulator::across_wave<TransposingRead::execute>(operands);
  return bit_cast<Array<T, 4>>(operands.column);
}

inline uint32_t join_halves(uint32_t first, uint32_t second, bool high) {
  return high ? first >> 16 | (second & 0xffff0000) : (first & 0xffff) | second << 16;
}

}  // namespace tilegemm::arch
