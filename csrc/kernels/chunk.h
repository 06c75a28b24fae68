// The widest memory access, and how to get one from an address that is not aligned for it.
#pragma once

#include <cstdint>

#include "epilogue/run.h"

namespace tilegemm::detail {

using Chunk = Vector<uint32_t, 4>;

// The 16 bytes that start `shift` bytes into two neighbouring chunks. It selects rather than
// indexes, which would move the words out of the registers.
TILEGEMM_DEVICE Chunk cut_chunk(const Chunk& first, const Chunk& second, uint32_t shift) {
  auto words = bit_cast<Array<uint32_t, 8>>(Array<Chunk, 2>{first, second});
  TILEGEMM_UNROLL
  for (int i = 0; i < 6; ++i) words[i] = shift & 8 ? words[i + 2] : words[i];
  TILEGEMM_UNROLL
  for (int i = 0; i < 5; ++i) words[i] = shift & 4 ? words[i + 1] : words[i];
  Chunk chunk;
  TILEGEMM_UNROLL
  for (int i = 0; i < 4; ++i) {
    chunk.elements[i] = (uint64_t{words[i + 1]} << 32 | words[i]) >> shift % 4 * 8;
  }
  return chunk;
}

}  // namespace tilegemm::detail
