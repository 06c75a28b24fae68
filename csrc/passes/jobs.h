// The passes that the binding asks for by themselves, outside any product.
#pragma once

#include <cstdint>

#include "kernels/encoding.h"

namespace tilegemm::detail {

inline constexpr int kScaleBlockBits = 7;
static_assert(1 << kScaleBlockBits == kScaleBlock);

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
  // For an e4m3 source: a power of two for each 1 x 128. Then only a columns_form with blocks of
  // 128 x 128 is made. Its scales are powers of two as well, so no value is rounded again, unless
  // it becomes subnormal.
  Matrix source_scales;
};

// Both matrices have a row for each line of the weight, and any strides.
struct Decode {
  Matrix codes;
  GroupScales scales;
  Encoding encoding;
  Matrix target;  // Of float32 or 16 bits.
  int64_t lines = 0;
  int64_t length = 0;  // In codes.
  Batch batch;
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
