// The wgmma kernel's arguments: a Launch, and the tensor maps that the host makes from it.
#pragma once

#include "kernels/encoding.h"

namespace tilegemm::detail {

// Results leave in slabs: a warp's rows of one wgmma, as many columns as make 128 bytes.
inline constexpr int kSlabRows = 16;
inline constexpr int kSlabLineBytes = 128;
inline constexpr int kSlabBytes = kSlabRows * kSlabLineBytes;

constexpr bool has_slabs(DType type) {
  return size_of(type) == 2 || size_of(type) == 4 || type == DType::kFloat8E4M3;
}

// A CUtensorMap. Axes: along a line, lines, inner batch, outer batch, planes.
struct alignas(128) TensorMap {
  uint64_t opaque[16];
};

// How one operand gets into a stage. A plane of it is one box of lines if it is K-major, else one
// for each span. The blocks of a cluster that share the operand each load a part of every box.
struct OperandLoad {
  int part_lines;
  int stage_bytes;
  bool has_map;
  bool varies_inner;
  bool varies_outer;
  bool is_encoded;
};

// Lines of an operand that all threads fetch into the L2 cache at the start, in pieces.
struct Prefetch {
  const char* data;
  int64_t line_stride;
  uint32_t pieces_per_line;
  uint32_t pieces;
};
inline constexpr int kPrefetchBytes = 128;

// What the kernel may assume of gemm's formula.
enum class FormulaKind : uint8_t {
  kAny,
  kHalves,    // c and the outputs have aligned rows of 16-bit elements, which no group cuts.
  kRounding,  // It ends with the bias, and TMA stores all of a 16-bit d.
  kStoring,   // The same for aligned rows of float32, to which TMA may add.
  kCopying,   // It ends with the bias, and d's rows are contiguous, but start anywhere.
};

struct WgmmaParams {
  TensorMap a_map, b_maps[2];
  TensorMap output_maps[kOutputSlots][2];  // For a whole slab, and a narrower one to end a tile.
  OperandLoad a, b;
  Prefetch prefetches[2];
  // A bit for each slot.
  uint32_t mapped_outputs;
  uint32_t streamed_inputs;  // Those with an element for each result, in contiguous rows.
  uint32_t aligned_inputs;
  bool has_one_output;
  bool adds_to_d;    // c is d itself, and TMA does the addition as it stores.
  bool has_factors;  // The formula has an alpha or a scale.
  bool has_bias;
  bool only_rounds;  // kRounding, with no factors.
  FormulaKind formula;
  Launch launch;
};

// One term of a sum: see kernels/terms.h. A stage of it has the bytes of any other, so a 16-bit
// term beside a float8 one has half the depth.
struct WgmmaTerm {
  TensorMap a_map, b_maps[2];
  OperandLoad a, b;
  int first_step, end_step;
  int step_depth;
  int k;
  GroupScales scales[2];
};

// For a kernel that sums or decodes. It takes the first kCount terms of the host's.
template <int kCount>
struct WgmmaParamsWithTerms : WgmmaParams {
  Encoding encoding;
  int count;
  WgmmaTerm terms[kCount];
};

// Elements in a line of an MN-major box: 128 bytes, unless the tile is narrower.
constexpr int span_of(int extent, int element_bytes) {
  return extent * element_bytes <= 64 ? extent : 128 / element_bytes;
}

}  // namespace tilegemm::detail
