// Splits float32 values into three bfloat16 parts, which add up to them exactly.
#pragma once

#include "kernels/params.h"
#include "tile/numeric.h"

namespace tilegemm::detail {

template <int kCount>
using SplitParts = Array<Array<BFloat16, kCount>, 3>;

// The largest parts come first. All are scaled by kSplitScale.
template <int kCount>
TILEGEMM_DEVICE SplitParts<kCount> split_finite(Array<float, kCount> rest) {
  TILEGEMM_UNROLL
  for (int i = 0; i < kCount; ++i) rest[i] *= float(kSplitScale);
  SplitParts<kCount> parts;
  TILEGEMM_UNROLL
  for (int part = 0; part < 3; ++part) {
    parts[part] = convert_each<BFloat16>(rest);
    TILEGEMM_UNROLL
    for (int i = 0; i < kCount; ++i) rest[i] -= convert<float>(parts[part][i]);
  }
  return parts;
}

TILEGEMM_DEVICE bool is_too_large(float value, float limit) {
  return ::fabsf(value) >= limit && !is_infinite(value);
}

// Sets `too_large` if any value is. A NaN needs no care.
//
// An infinity becomes (1, 0, infinity), with its sign. The last part meets only the other operand's
// first, which has that value's sign and is zero only if it is, so the product is IEEE's.
template <int kCount>
TILEGEMM_DEVICE SplitParts<kCount> split_into_parts(const Array<float, kCount>& values, float limit,
                                                    bool& too_large) {
  SplitParts<kCount> parts = split_finite(values);
  float most = 0;
  TILEGEMM_UNROLL
  for (int i = 0; i < kCount; ++i) most = ::fmaxf(most, ::fabsf(values[i]));
  if (most < limit) [[likely]]
    return parts;

  using Words = Array<Array<uint32_t, kCount / 2>, 3>;
  Words words = bit_cast<Words>(parts);
  TILEGEMM_UNROLL
  for (int i = 0; i < kCount; ++i) {
    too_large |= is_too_large(values[i], limit);
    if (!is_infinite(values[i])) continue;
    const uint32_t infinity = bit_cast<uint32_t>(values[i]) >> 16, shift = i % 2 * 16;
    const uint32_t mended[] = {infinity & ~0x4000u, 0, infinity};
    TILEGEMM_UNROLL
    for (int part = 0; part < 3; ++part)
      words[part][i / 2] = (words[part][i / 2] & ~(0xffffu << shift)) | mended[part] << shift;
  }
  return bit_cast<SplitParts<kCount>>(words);
}

}  // namespace tilegemm::detail
