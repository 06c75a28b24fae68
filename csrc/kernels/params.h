// The arguments of the GEMM kernels. Plain data, which a run-time compiler can read too.
#pragma once

#include <cmath>
#include <cstdint>

#include "epilogue/slots.h"
#include "kernels/divisor.h"

namespace tilegemm::detail {

inline constexpr int kSectorBytes = 32;  // The least that the L2 cache moves.

inline constexpr int kMostTerms = 8;  // Of a sum of products.

// Two levels cover broadcasting and permuted attention heads. The binding loops over any more.
struct Batch {
  int64_t outer = 1;
  int64_t inner = 1;

  constexpr int64_t count() const { return outer * inner; }
};

// The group that a row of tiles belongs to. It is empty for a row of tiles that no group needs.
struct alignas(16) GroupRows {
  uint32_t begin, end;  // In the launch's slice.
  uint32_t group;       // One past the last for the rows past the last end.
  uint32_t first_tile_row;
};

// However the groups cut the rows.
constexpr int64_t most_tile_rows(int64_t rows, int64_t groups, int tile_m) {
  return (rows + smaller(groups + 1, rows) * (tile_m - 1)) / tile_m;
}

// Groups cut one axis at ends that only the device reads. A matrix that has one slice per group
// steps by its `inner_stride`, and the batch is 1 x 1.
struct Groups {
  enum class Axis : uint8_t {
    kNone,
    kRows,   // b has a slice per group, and so may inputs and reductions of columns.
    kDepth,  // d has a slice per group.
  };
  Axis axis = Axis::kNone;
  DType type = DType::kInt32;
  bool fills_rest = true;  // Rows past the last end become zero, or else are left alone.
  const void* ends = nullptr;
  int64_t stride = 1;
  int64_t count = 0;
  int64_t first_row = 0;  // Of a slice of the problem. The ends count from the whole one's start.
  int64_t extent = 0;     // Of the whole one's axis.

  // Scratch that passes/groups.cpp fills in.
  int64_t* safe_ends = nullptr;  // Ascending, and within the extent.
  GroupRows* tile_rows = nullptr;

  TILEGEMM_HOST_DEVICE int64_t begin_of(int64_t group) const {
    return group == 0 ? 0 : safe_ends[group - 1];
  }
};

// How a tile multiplies float32. Every other type is kNative.
enum class Math : uint8_t { kNative, kTf32, kSplit };

// Which axis of an operand is contiguous: K, or the operand's other one (M for a, N for b).
enum class Major : uint8_t { kK, kMN };

// Split float32 values are scaled by this first, which makes every bit of the smallest subnormal a
// normal bfloat16. So only large finite values are out of the three parts' reach.
inline constexpr double kSplitScale = 1 << 24;

TILEGEMM_HOST_DEVICE bool is_infinite(float value) { return ::fabsf(value) > 0x1.fffffep127f; }

// Say whether an operand holds such a value. Each block of a pack has a flag of its own, and lowers
// it first, which saves the launch that would clear them.
struct SplitFlags {
  static constexpr int kValuesEach = 2048;

  int8_t* bytes = nullptr;
  uint32_t count = 0;  // A multiple of 16.
  float limit = 0;
};

inline constexpr int kScaleBlock = 128;

// A block's scale is its largest finite magnitude, or this if that is less, over the type's largest
// value. Its elements are multiplied by the scale's reciprocal, and both are normal numbers.
inline constexpr float kLeastBlockMagnitude = 0x1p-110f;
constexpr float largest_float8(DType type) {
  return type == DType::kFloat8E4M3 ? 448 : type == DType::kFloat8E4M3Fnuz ? 240 : 57344;
}

// A float8 operand's scales: one for each kScaleBlock of K, in each of its lines or blocks of
// lines.
struct BlockScales {
  Matrix matrix;      // Of float32, lines by blocks of K. Without data, every scale is 1.
  int line_bits = 0;  // 2^bits lines share a scale: 1, or kScaleBlock.
};

// The lower triangle of a Gram matrix, in squares of whole tiles. Its right half, turned about,
// fills the corner above the diagonal of its left half, and the launch walks that rectangle.
struct Triangle {
  uint32_t squares = 0;                    // Along the diagonal, or 0 if the launch has every tile.
  uint32_t row_bits = 0, column_bits = 0;  // A square has 2^bits tiles each way.
  uint32_t last_row = 0, last_column = 0;  // Of the matrix's tiles.

  constexpr uint32_t tiles_m() const { return (squares | 1) << row_bits; }
  constexpr uint32_t tiles_n() const { return (squares + 1) / 2 << column_bits; }

  // From the rectangle's tile to the matrix's. One past the edge repeats its neighbour's work.
  TILEGEMM_HOST_DEVICE void unfold(uint32_t& row, uint32_t& column) const {
    const uint32_t down = row >> row_bits, across = column >> column_bits, gap = ~squares & 1;
    const bool is_turned = down < across + gap;
    row += ((is_turned ? squares - 1 - down : down - gap) - down) << row_bits;
    column += ((is_turned ? squares - gap - across : across) - across) << column_bits;
    row = smaller(row, last_row), column = smaller(column, last_column);
  }
};

// How a launch numbers its work items: by tile, then split, then matrix or group. A cluster's
// blocks have one item between them.
struct ItemOrder {
  uint32_t items = 1;
  Divisor tiles, splits, inner;
  // Tiles are walked in bands, of rows or else of columns, so that those in flight form a compact
  // tile group. Consecutive tiles cross the band.
  bool bands_of_columns = false;
  Divisor band, last_band;  // Their widths.
  Divisor band_tiles;
};

// One GEMM kernel's work. a and b are of a type that the tile lists, with no bit or transform left.
//
// The fma and small families take any strides and alignment. For the others, the major axis has
// stride 1, and the base and every other stride are multiples of 16 bytes. Extents are arbitrary,
// so a row may end inside a 16-byte chunk: what follows it is neither ours nor surely mapped.
struct Launch {
  int64_t m = 0;  // m, n and the batch are not empty; k may be 0.
  int64_t n = 0;
  int64_t k = 0;
  Batch batch;
  Matrix a;
  Matrix b;
  Major a_major = Major::kK;
  Major b_major = Major::kK;
  bool a_unaligned = false;  // For a tile that realigns: the lines may start anywhere.
  bool b_unaligned = false;
  bool a_padded = false;  // Zeros follow each line, to the end of its last sector.
  bool b_padded = false;

  // The operand is read only once, and is too large to stay in the L2 cache.
  bool streams_a = false;
  bool streams_b = false;
  bool streams_outputs = false;  // They would only push the operands out of it.

  // Split s sums K from s * split_depth on, into d moved by s * split_stride elements.
  int64_t splits = 1;
  int64_t split_depth = 0;  // A multiple of the tile's block_k.
  int64_t split_stride = 0;

  int64_t blocks = 1;    // The grid. Blocks take work items until none is left.
  uint32_t tiles_m = 1;  // Per matrix. A cluster's tiles count as one.
  uint32_t tiles_n = 1;
  ItemOrder order;
  Triangle triangle;
  int cluster_m = 1;
  int cluster_n = 1;
  int cluster_k = 1;  // If not 1, it equals `splits`, and a cluster adds up its own partial sums.

  // Start only once the GPU is empty. Hopper then puts every eight blocks in one group of
  // multiprocessors, where loads of the same line from the L2 cache are served as one.
  bool placed = false;
  int spreading_bytes = 0;  // See Grid.

  // If the formula only adds a bias to each row and rounds: the whole_run() of d. Otherwise 0.
  int rounding_run = 0;
  uint32_t reduced_outputs = 0;  // A bit for each slot that holds a reduction's partials.
  Groups groups;                 // Along the depth, both operands are Major::kMN.
  Epilogue epilogue;

  // The rest is seldom read. It comes last, since a kernel waits for each cache line that it needs.
  void* second_b = nullptr;  // Of a pair, which share their strides.
  int stored_splits = 1;     // For the epilogue kernel to add up. They are `split_stride` apart.

  // Math::kSplit: an operand is three bfloat16 planes, this many elements apart. A wgmma tile takes
  // a as it is, and may raise any of the flags.
  int64_t a_plane_stride = 0;
  int64_t b_plane_stride = 0;
  SplitFlags split_flags;

  // For a tile that takes them. The lines of b are its columns.
  BlockScales a_scales;
  BlockScales b_scales;
  void* second_b_scales = nullptr;
  Matrix result_scales;  // Of a program's float8 outputs. Its inner batch steps through them.
};

// One term of a sum: see terms.h. It has the types and orders of the launch's own operands.
struct LaunchTerm {
  int64_t k_begin;
  int64_t k;
  Matrix a;
  Matrix b;
  void* second_b;
};

// Only kernels that are compiled for a sum take these. They would lengthen every other launch.
struct SumLaunch : Launch {
  int count;
  LaunchTerm terms[kMostTerms];
};

// The small family has an order of its own.
struct SmallLaunch {
  int matrices = 1, rows = 1, columns = 1;  // How a block's threads spread, in SmallByThreads.
  uint32_t chunks;                          // Work items along the inner batch.
  uint32_t items;
  Launch launch;
};

// The epilogue kernel's tile.
inline constexpr int kEpilogueRows = 32, kEpilogueColumns = 256, kEpilogueThreads = 256;
inline constexpr int kMostStoredSplits = 4;  // It holds them all in registers.

// For a launch whose tiles are counted.
constexpr ItemOrder order_items(const Launch& launch, uint32_t band,
                                bool bands_of_columns = false) {
  const uint32_t tiles = launch.tiles_m * launch.tiles_n, splits = launch.splits / launch.cluster_k;
  const uint32_t lines = bands_of_columns ? launch.tiles_n : launch.tiles_m;
  return {.items = uint32_t(tiles * splits * launch.batch.count()),
          .tiles = tiles,
          .splits = splits,
          .inner = uint32_t(launch.batch.inner),
          .bands_of_columns = bands_of_columns,
          .band = band,
          .last_band = (lines - 1) % band + 1,
          .band_tiles = band * (tiles / lines)};
}

}  // namespace tilegemm::detail
