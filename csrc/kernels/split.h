// Splits float32 values into three bfloat16 parts, which add up to them exactly.
#pragma once

#include "kernels/params.h"
#include "tile/numeric.h"

namespace tilegemm::detail {

// The largest parts come first. All are scaled by kSplitScale.
//
// An infinity becomes (1, 0, infinity), with its sign. The last part meets only the other operand's
// first, which has that value's sign and is zero only if it is, so the product is IEEE's.
template <int kCount>
TILEGEMM_DEVICE Array<Array<BFloat16, kCount>, 3> split_into_parts(Array<float, kCount> values) {
  Array<float, kCount> rest;
  TILEGEMM_UNROLL
  for (int i = 0; i < kCount; ++i) {
    rest[i] = is_infinite(values[i]) ? ::copysignf(1, values[i]) : values[i] * float(kSplitScale);
  }
  Array<Array<BFloat16, kCount>, 3> parts;
  TILEGEMM_UNROLL
  for (int part = 0; part < 2; ++part) {
    parts[part] = convert_each<BFloat16>(rest);
    TILEGEMM_UNROLL
    for (int i = 0; i < kCount; ++i) rest[i] -= convert<float>(parts[part][i]);
  }
  TILEGEMM_UNROLL
  for (int i = 0; i < kCount; ++i) rest[i] = is_infinite(values[i]) ? values[i] : rest[i];
  parts[2] = convert_each<BFloat16>(rest);
  return parts;
}

}  // namespace tilegemm::detail
