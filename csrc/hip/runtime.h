// Starts kernels on AMD GPUs.
#pragma once

#include <hip/hip_runtime.h>

#include <cstdint>

#include "hip/arch/argument.h"
#include "plan/launch.h"
#include "tile/arch.h"

namespace tilegemm::detail {

void launch_entry(const void* entry, int64_t blocks, int threads, int shared_bytes,
                  const Stream& stream, const void* params);

// HIP's second launch bound counts waves on each of a compute unit's four SIMDs, not blocks.
template <class Kernel>
inline constexpr int kMinWavesPerSimd =
    ceil_div(Kernel::kMinBlocks * Kernel::kThreads, 4 * arch::kWaveSize);

template <class Kernel, class Params>
__global__ void __launch_bounds__(Kernel::kThreads, kMinWavesPerSimd<Kernel>)
    tilegemm_kernel(const Params params) {
  if constexpr (Kernel::kOnTarget) Kernel::run(arch::reread(params));
}

template <class Kernel, class Params>
void launch_kernel(int64_t blocks, const Stream& stream, const Params& params) {
  launch_entry(reinterpret_cast<const void*>(&tilegemm_kernel<Kernel, Params>), blocks,
               Kernel::kThreads, Kernel::kSharedBytes, stream, &params);
}

}  // namespace tilegemm::detail
