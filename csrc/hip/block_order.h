// Which work item a block starts on, so that neighbouring tiles share an L2 cache.
#pragma once

#include <cstdint>

#include "epilogue/slots.h"
#include "tile/config.h"

namespace tilegemm::detail {

// MI300X and MI355X have eight compute dies (XCDs), each with its own L2, and deal blocks out to
// them in turn. A part with fewer dies loses only speed.
#if defined(__gfx942__) || defined(__gfx950__)
inline constexpr uint32_t kDies = 8;
#else
inline constexpr uint32_t kDies = 1;
#endif

// Renumbers blocks so that each die's are consecutive. The first `blocks % dies` have one more.
TILEGEMM_HOST_DEVICE constexpr uint32_t order_by_die(uint32_t block, uint32_t blocks,
                                                     uint32_t dies = kDies) {
  const uint32_t die = block % dies;
  return die * (blocks / dies) + smaller(die, blocks % dies) + block / dies;
}

}  // namespace tilegemm::detail
