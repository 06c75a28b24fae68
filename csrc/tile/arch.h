// What both vendors provide under the same names, in tilegemm::arch.
#pragma once

#include <cmath>

#include "tile/config.h"
#include "tile/distribution.h"

#if defined(TILEGEMM_HIP)
#include "hip/arch/async_copy.h"
#include "hip/arch/block.h"
#include "hip/arch/fast_math.h"
#else
#include "cuda/arch/async_copy.h"
#include "cuda/arch/block.h"
#include "cuda/arch/fast_math.h"
#endif

namespace tilegemm {

TILEGEMM_DEVICE ThreadIndex this_thread() {
  return thread_at(arch::thread_index(), arch::kWaveSize);
}

}  // namespace tilegemm
