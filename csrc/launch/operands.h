// The operands of a product, as the host holds them: a call's own, or those that a kernel is fed.
#pragma once

#include <span>

#include "kernels/encoding.h"

namespace tilegemm::detail {

inline constexpr int kMostProducts = 2;

struct Encoded {
  const Encoding* encoding = nullptr;  // Null for an operand of plain values.
  Major major = Major::kK;             // The axis that its lines run along.
  GroupScales scales;

  explicit operator bool() const { return encoding; }
};

struct Operand {
  Matrix matrix;       // If it is encoded, its bytes.
  BlockScales scales;  // Of float8 values. The lines of b are its columns.
  Encoded encoded;     // Only b can be.
};

struct Term {
  int64_t k = 0;  // The binding passes 0 where alpha is 0, so that a and b are not read.
  Operand a;      // m x k
  // k x n. The second, if it has data, has the first's type and strides, unless one is encoded.
  Operand b[kMostProducts];
  int64_t k_begin = 0;  // See kernels/terms.h.

  bool is_pair() const { return b[1].matrix.data; }
};

using Terms = std::span<const Term>;

}  // namespace tilegemm::detail
