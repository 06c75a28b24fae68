// A table in shared memory that turns a byte of 4-bit codes into its two values.
#pragma once

#include "cuda/arch/dot.h"
#include "kernels/chunk.h"
#include "kernels/encoding.h"

namespace tilegemm::detail {

inline constexpr int kChunkCodes = 2 * sizeof(Chunk);

// Each entry is repeated over all the banks, so lanes never conflict.
struct PairTable {
  static constexpr int kChunks = 8;
  Chunk entries[kCodes * kCodes][kChunks];

  template <class T, int kThreads>
  TILEGEMM_DEVICE void fill(const Encoding& encoding, int thread) {
    TILEGEMM_NO_UNROLL
    for (int byte = thread; byte < kCodes * kCodes; byte += kThreads) {
      const float low = encoding.table[byte % kCodes], high = encoding.table[byte / kCodes];
      Array<float, sizeof(Chunk) / sizeof(T)> values;
      TILEGEMM_UNROLL
      for (int i = 0; i < values.kSize; ++i) values[i] = i % 2 == encoding.high_first ? low : high;
      const Chunk pairs = bit_cast<Chunk>(convert_each<T>(values));
      TILEGEMM_UNROLL
      for (int i = 0; i < kChunks; ++i) entries[byte][(byte + i) % kChunks] = pairs;
    }
  }

  // One instruction picks the byte, counts it in entries, and adds the lane's place.
  template <class T>
  TILEGEMM_DEVICE Array<T, 2> look_up(uint32_t codes, int byte, int lane) const {
    constexpr uint32_t kEntryBytes = sizeof(entries[0]);
    const uint32_t place =
        arch::dot_bytes(codes, kEntryBytes << 8 * byte, 2 * sizeof(T) * lane % kEntryBytes);
    const auto pair =
        *reinterpret_cast<const Vector<T, 2>*>(reinterpret_cast<const char*>(entries) + place);
    return bit_cast<Array<T, 2>>(pair);
  }
};

}  // namespace tilegemm::detail
