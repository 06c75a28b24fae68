// The wgmma kernel's arguments: a Launch, and the tensor maps that the host makes from it.
#pragma once

#include <cuda.h>

#include "plan/launch.h"

namespace tilegemm::detail {

// Results leave in slabs: a warp's rows of one wgmma, as many columns as make 128 bytes.
inline constexpr int kSlabRows = 16;
inline constexpr int kSlabLineBytes = 128;
inline constexpr int kSlabBytes = kSlabRows * kSlabLineBytes;

// How one operand gets into a stage. A plane of it is one box of lines if it is K-major, else one
// for each span. The blocks of a cluster that share the operand each load a part of every box.
struct OperandLoad {
  CUtensorMap map;  // Axes: along a line, lines, inner batch, outer batch, planes.
  int part_lines;
  int stage_bytes;
  bool has_map;
  bool varies_inner;
  bool varies_outer;
};

// Lines of an operand that all threads fetch into the L2 cache at the start, in pieces.
struct Prefetch {
  const char* data;
  int64_t line_stride;
  uint32_t pieces_per_line;
  uint32_t pieces;
};
inline constexpr int kPrefetchBytes = 128;

struct OutputStore {
  CUtensorMap maps[2];  // For a whole slab, and for the narrower one that may end a tile.
  bool has_maps;
};

struct WgmmaParams {
  OperandLoad a, b;
  OutputStore d, pre_activation;
  Prefetch prefetches[2];
  Launch launch;
  bool c_has_chunks;   // Its rows are contiguous, and start on 16 bytes.
  bool adds_to_d;      // c is d itself, and TMA does the addition as it stores.
  bool skips_formula;  // At most a bias and an activation, and TMA stores all of a 16-bit d.
};

struct WgmmaShape {
  int block_m;
  int block_n;
  int block_k;
  bool rounds_to_tf32;
};

// Elements in a line of an MN-major box: 128 bytes, unless the tile is narrower.
constexpr int span_of(int extent, int element_bytes) {
  return extent * element_bytes <= 64 ? extent : 128 / element_bytes;
}

void fill_wgmma_params(WgmmaParams&, const Launch&, const WgmmaShape&, int device);

}  // namespace tilegemm::detail
