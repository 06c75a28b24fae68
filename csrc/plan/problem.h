// What the binding hands to a back end, free of torch.
#pragma once

#include <cstdint>
#include <string_view>

#include "kernels/params.h"
#include "launch/program.h"

namespace tilegemm::detail {

enum class Precision : uint8_t {
  kFull,  // The faster of kIeee and kSplit.
  kIeee,
  kSplit,
  kTf32,
  kFloat8,  // For 16-bit operands too. Where that would not pay, it is kFull.
};

inline constexpr int kScaleBlockBits = 7;
static_assert(1 << kScaleBlockBits == kScaleBlock);

// A block's scale is its largest finite magnitude, or this if that is less, over the type's largest
// value. Its elements are multiplied by the scale's reciprocal, and both are normal numbers.
inline constexpr float kLeastBlockMagnitude = 0x1p-110f;
constexpr float largest_float8(DType type) { return type == DType::kFloat8E4M3 ? 448 : 57344; }

// Float8 values, lines by K and contiguous along K, and their scales.
struct QuantizedForm {
  Matrix values;  // Without data, the form is not wanted.
  BlockScales scales;
};

// The lines of one form are the source's rows, and those of the other its columns.
struct Quantize {
  Matrix source;
  int64_t rows = 0;
  int64_t columns = 0;
  Batch batch;
  QuantizedForm rows_form, columns_form;
};

// One product.
struct Problem {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;  // The binding passes 0 where alpha is 0, so that a and b are not read.
  Batch batch;
  Matrix a;                  // m x k
  Matrix b;                  // k x n
  void* second_b = nullptr;  // For a program of two products. It has b's type and strides.
  BlockScales a_scales;      // Of float8 operands. The lines of b are its columns.
  BlockScales b_scales;
  void* second_b_scales = nullptr;
  // The type that a and b are promoted to. Mixed float8 operands keep their own, and this is a's.
  DType type = DType::kFloat32;
  // Null for gemm's formula. A reduction's output broadcasts along the reduced axis.
  const ProgramHandle* program = nullptr;
  Epilogue epilogue;
  Groups groups;
  Precision precision = Precision::kFull;
  bool batch_invariant = false;
  std::string_view forced;  // Empty, a tile's name, or an Explanation's `plan`.
};

// Copies each token to the rows of the experts that it chose, or `collects` the sum of those rows.
struct TokenMove {
  Matrix tokens;                           // count x width
  Matrix rows;                             // (count * choices) x width, of the same type
  const int64_t* row_of_choice = nullptr;  // count x choices. A row out of range is skipped.
  int64_t count = 0;
  int64_t choices = 0;
  int64_t width = 0;
  bool collects = false;
};

}  // namespace tilegemm::detail
