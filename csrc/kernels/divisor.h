// Division as a multiplication. A GPU has no divider, and a block's first tile waits for several.
#pragma once

#include <cstdint>

#include "tile/config.h"

namespace tilegemm::detail {

// For divisors from 1 to 2^31, and dividends below 2^31.
class Divisor {
 public:
  constexpr Divisor(uint32_t value = 1)
      : value_(value),
        shift_(bits_of(value - 1)),
        multiplier_((((uint64_t{1} << shift_) - value) << 32) / value + 1) {}

  TILEGEMM_HOST_DEVICE constexpr operator uint32_t() const { return value_; }

  friend TILEGEMM_HOST_DEVICE constexpr uint32_t operator/(uint32_t dividend, const Divisor& by) {
    return (uint32_t(uint64_t{dividend} * by.multiplier_ >> 32) + dividend) >> by.shift_;
  }

 private:
  static constexpr uint32_t bits_of(uint32_t value) {
    uint32_t bits = 0;
    for (; value != 0; value /= 2) ++bits;
    return bits;
  }

  uint32_t value_, shift_, multiplier_;
};

static_assert(0x7fffffffu / Divisor(1) == 0x7fffffff && 0x7fffffffu / Divisor(7) == 0x7fffffff / 7);
static_assert(0x7ffffffeu / Divisor(0x7fffffff) == 0 && 0x40000000u / Divisor(0x40000000) == 1);

}  // namespace tilegemm::detail
