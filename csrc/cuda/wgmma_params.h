// The wgmma kernel's arguments: a Launch, and the tensor maps that the host makes from it.
#pragma once

#include <cuda.h>

#include "plan/launch.h"

namespace tilegemm::detail {

inline constexpr int kSlabRows = 16;  // A warp's share of one wgmma.

// How one operand gets into a stage. Each of its planes is one or more boxes of lines.
struct OperandLoad {
  CUtensorMap map;  // Axes: along a line, lines, inner batch, outer batch, planes.
  int boxes;
  int box_bytes;   // With both halves, where a cluster shares the loading.
  int half_lines;  // Not 0 if each block of the cluster loads this many lines, for both.
  int span;        // Elements of M or N in a box's line. 0 if K-major.
  bool varies_inner;
  bool varies_outer;
};

struct WgmmaParams {
  OperandLoad operands[2];
  // For a 16-bit d and pre-activation: a whole slab, and the narrower one that may end a tile.
  CUtensorMap output_maps[2][2];
  Launch launch;
  bool has_maps[2];
  bool plain;  // A 16-bit d, with tensor maps, of the sums and at most a bias.
  int experiment;
};

struct WgmmaShape {
  int block_m;
  int block_n;
  int block_k;
  int slab_columns;
  Math math;
};

// Elements in a line of an MN-major box: 128 bytes, unless the tile is narrower.
constexpr int span_of(int extent) { return extent <= 32 ? extent : 64; }

void fill_wgmma_params(WgmmaParams&, const Launch&, const WgmmaShape&, int device);

}  // namespace tilegemm::detail
