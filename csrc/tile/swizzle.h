// Swizzles permute the bytes of a tile in shared memory, so that a column spreads over the banks.
//
// A swizzle has apply(byte offset). It moves whole chunks of kChunkBytes, within lines of
// kLineBytes, and repeats after kPeriodBytes.
#pragma once

#include "tile/config.h"

namespace tilegemm {

struct NoSwizzle {
  static constexpr int kChunkBytes = 16;
  static constexpr int kLineBytes = 16;
  static constexpr int kPeriodBytes = 16;

  static TILEGEMM_HOST_DEVICE constexpr int apply(int byte_offset) { return byte_offset; }
};

// Cuts memory into lines of kLine bytes, and moves chunk c of line l to chunk c ^ (l % kLines).
template <int kLine, int kLines, int kChunk = 16>
struct LineSwizzle {
  static_assert((kLine & (kLine - 1)) == 0 && (kLines & (kLines - 1)) == 0 &&
                    (kChunk & (kChunk - 1)) == 0,
                "a swizzle needs rows whose bytes are a power of two: pad the rows instead");
  static_assert(kLines * kChunk <= kLine, "a chunk must stay in its line: use fewer lines");
  static constexpr int kChunkBytes = kChunk;
  static constexpr int kLineBytes = kLine;
  static constexpr int kPeriodBytes = kLines * kLineBytes;

  static TILEGEMM_HOST_DEVICE constexpr int apply(int byte_offset) {
    const auto offset = static_cast<unsigned>(byte_offset);
    return static_cast<int>(offset ^ (offset / kLineBytes % kLines * kChunk));
  }
};

// The XOR layout for rows of kRowBytes. Short rows share a line that spans all the 4-byte banks,
// and each line's chunks are permuted by the line's number.
template <int kRowBytes, int kBanks = 32, int kChunkBytes = 16,
          int kLineBytes = (kRowBytes > 4 * kBanks ? kRowBytes : 4 * kBanks)>
using XorSwizzle = LineSwizzle<kLineBytes, kLineBytes / kChunkBytes, kChunkBytes>;

}  // namespace tilegemm
