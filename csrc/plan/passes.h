// The memory-bound kernels that run before and after a GEMM kernel.
#pragma once

#include <cstdint>
#include <span>

#include "plan/launch.h"

namespace tilegemm::detail {

// Copies `source` into `target`, resolving its type, bits and transform on the way. The target is
// row-major, and each row is filled up to whole sectors with zeros.
struct PackJob {
  Matrix source;
  Matrix target;
  int64_t rows = 0;
  int64_t columns = 0;
  Batch batch;

  // To split float32: the target is three bfloat16 planes.
  int64_t plane_stride = 0;
  SplitFlags flags;
};

// Runs one or two packs, in one launch where they are of a kind.
void launch_packs(std::span<const PackJob>, const Stream&);

// `data` and `bytes` are multiples of 16.
void launch_clear(void* data, int64_t bytes, const Stream&);

// Adds up partial sums in a fixed order, then runs an epilogue of any types on them.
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

// Redoes with plain float32 FMA the outputs of a split float32 launch whose row of a or column of b
// was flagged. `launch` has the unsplit operands, and no other tiling than its splits.
struct Repair {
  Launch launch;
  SplitFlags b_flags;
};

void launch_repair(Repair, const Device&, const Stream&);

void launch_activation_backward(const ActivationBackward&, const Stream&, ScratchSource&);

}  // namespace tilegemm::detail
