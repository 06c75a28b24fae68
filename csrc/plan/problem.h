// What the binding hands to a back end, free of torch.
#pragma once

#include <cstdint>
#include <string_view>

#include "launch/operands.h"
#include "launch/program.h"
#include "passes/jobs.h"

namespace tilegemm::detail {

enum class Precision : uint8_t {
  kFull,  // The faster of kIeee and kSplit.
  kIeee,
  kSplit,
  kTf32,
  kFloat8,  // For 16-bit operands too. Where that would not pay, it is kFull.
};

// One call: a times each b, plus the products of any further terms, and a program on the results.
struct Problem : Term {
  int64_t m = 0;
  int64_t n = 0;
  Batch batch;
  // The terms after the first, in a call with a program. They have its types, and no block scales.
  // But beside float8 with block scales they may be of 16 bits. None has a depth of 0.
  Terms tail;
  // The type that a and b are promoted to. Mixed float8 operands keep their own, and this is a's.
  DType type = DType::kFloat32;
  // Null for gemm's formula. A reduction's output broadcasts along the reduced axis.
  const ProgramHandle* program = nullptr;
  Epilogue epilogue;
  Matrix result_scales;  // See Launch. The call is then one matrix, of whole blocks.
  Groups groups;
  Precision precision = Precision::kFull;
  bool batch_invariant = false;
  std::string_view forced;  // Empty, a tile's name, or an Explanation's `plan`.
};

}  // namespace tilegemm::detail
