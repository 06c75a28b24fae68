// The memory-bound kernels that run before and after a GEMM kernel.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/params.h"
#include "launch/formula.h"
#include "launch/runtime.h"
#include "passes/jobs.h"

namespace tilegemm::detail {

// How a complex matrix stands for a real one. With a's parts side by side and b in blocks, the real
// product has the complex one's parts side by side.
enum class Parts : uint8_t {
  kNone,
  kSideBySide,  // x + iy is the row (x, y).
  kBlocks,      // It is the rows (x, y) and (-y, x). Their transpose is the conjugate's block.
};

// Copies `source` into `target`, resolving its type, bits and transform on the way. The target is
// row-major, and each row is filled up to whole sectors with zeros.
struct PackJob {
  Matrix source;
  Matrix target;
  int64_t rows = 0;
  int64_t columns = 0;
  Batch batch;
  Parts parts = Parts::kNone;  // The rows and columns are the real matrix's.

  // To widen float8 to float32: a factor for each 2^bits rows and columns, if it has data.
  Matrix scales;
  int scale_row_bits = 0;
  int scale_column_bits = 0;

  // To split float32: the target is three bfloat16 planes.
  int64_t plane_stride = 0;
  SplitFlags flags;
};

// Two packs of a kind share a launch.
void launch_packs(std::span<const PackJob>, const Stream&);

void launch_quantize(Quantize, const Stream&);
void launch_decode(const Decode&, const Stream&);

// Fills in the tables of a grouped launch, for tiles of `tile_m` rows.
void launch_group_index(const Launch&, int tile_m, const Device&, const Stream&);

// Adds up partial sums in a fixed order, then runs the formula, with any types, on them.
struct Reduce {
  Matrix partials;  // Row-major, of a sum type, in rows that start on 16 bytes.
  int64_t count = 1;
  int64_t stride = 0;
  bool left_to_right = false;  // Slower for many partials, but the same however they are batched.
  int64_t m = 0;
  int64_t n = 0;
  Batch batch;
  Epilogue epilogue;
};

void launch_reduce(const Reduce&, const Stream&);

// Writes the transpose of `source` to `target`. If they are one matrix, its upper triangle becomes
// the transpose of the lower.
struct Mirror {
  Matrix source;
  Matrix target;
  int64_t rows = 0;  // Of the source.
  int64_t columns = 0;
  Batch batch;
  bool conjugates = false;  // In place, that also makes the diagonal real.
};

void launch_mirror(const Mirror&, const Stream&);

// Redoes with plain float32 FMA the outputs of a split float32 launch whose scaled sums may have
// overflowed. `launch` has the unsplit operands, and no other tiling than its splits.
struct Repair {
  Launch launch;
  bool is_in_parts = false;
};

void launch_repair(Repair, const Device&, const Stream&);

// Folds the partial results that a program's reduction has left for one slice. Each matrix is seen
// with a row for each line of the reduction.
struct Combine {
  Reduction reduction;
  Matrix partials;  // A column for each piece.
  Matrix so_far;    // The earlier slices' result, or null.
  Matrix result;
  int64_t lines = 0;
  int64_t length = 0;  // Of a line in this slice, and in all.
  int64_t whole_length = 0;
  int piece_length = 0;
  Batch batch;  // For the columns of groups, a matrix for each group.
  Groups groups;
  bool is_last = true;
  bool left_to_right = false;
};

void launch_combine(const Combine&, const Stream&);

void launch_token_move(const TokenMove&, const Stream&);
void launch_token_sum(const TokenSum&, const Stream&);

}  // namespace tilegemm::detail
