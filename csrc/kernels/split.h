// Splits float32 values into three bfloat16 parts, which add up to them exactly.
#pragma once

#include "kernels/params.h"
#include "tile/numeric.h"

namespace tilegemm::detail {

// The largest parts come first. All are scaled by kSplitScale.
template <int kCount>
TILEGEMM_DEVICE Array<Array<BFloat16, kCount>, 3> split_into_parts(Array<float, kCount> rest) {
  TILEGEMM_UNROLL
  for (int i = 0; i < kCount; ++i) rest[i] *= float(kSplitScale);
  Array<Array<BFloat16, kCount>, 3> parts;
  TILEGEMM_UNROLL
  for (int part = 0; part < 3; ++part) {
    parts[part] = convert_each<BFloat16>(rest);
    TILEGEMM_UNROLL
    for (int i = 0; i < kCount; ++i) rest[i] -= convert<float>(parts[part][i]);
  }
  return parts;
}

}  // namespace tilegemm::detail
