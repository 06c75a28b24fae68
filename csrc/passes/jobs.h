// The passes that the binding asks for by themselves, outside any product.
#pragma once

#include <cstdint>

#include "kernels/params.h"

namespace tilegemm::detail {

inline constexpr int kScaleBlockBits = 7;
static_assert(1 << kScaleBlockBits == kScaleBlock);

// A block's scale is its largest finite magnitude, or this if that is less, over the type's largest
// value. Its elements are multiplied by the scale's reciprocal, and both are normal numbers.
inline constexpr float kLeastBlockMagnitude = 0x1p-110f;
constexpr float largest_float8(DType type) {
  return type == DType::kFloat8E4M3 ? 448 : type == DType::kFloat8E4M3Fnuz ? 240 : 57344;
}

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

// Adds each token, times its factor, to the row that its key names. A key out of range is skipped.
struct TokenSum {
  Matrix tokens;                   // count x width
  Matrix rows;                     // row_count x width, of the tokens' sum type
  const void* factors = nullptr;   // For each token, of that type too.
  const int64_t* order = nullptr;  // The tokens' numbers, sorted by key.
  const int32_t* sorted_keys = nullptr;
  int64_t count = 0;
  int64_t row_count = 0;
  int64_t width = 0;
};

}  // namespace tilegemm::detail
