// TILEGEMM_ENTRY(name, Kernel, Params) defines the function at which a launch enters a kernel.
//
// A Kernel has kThreads, kMinBlocks (per multiprocessor), kSharedBytes, kOnTarget and a static
// device function run(const Params&).
#pragma once

#include "epilogue/slots.h"
#include "tile/arch.h"

#if defined(__HIP__)
#include "hip/arch/argument.h"
#endif

namespace tilegemm::detail {

template <class Kernel, class Params>
TILEGEMM_DEVICE void enter(const Params& params) {
  if constexpr (Kernel::kOnTarget) {
    if constexpr (!requires { Kernel::kAwaitsPriorKernel; }) {  // Itself, once it has set up.
      arch::wait_for_prior_kernel();
      arch::allow_next_kernel();
    }
    Kernel::run(params);
  }
}

#if defined(TILEGEMM_EMULATOR)
#define TILEGEMM_ENTRY(name, Kernel, Params) \
  void name(const void* params) { enter<Kernel>(*static_cast<const Params*>(params)); }
#elif defined(__HIP__)
// HIP's second launch bound counts waves on each of a compute unit's four SIMDs, not blocks.
template <class Kernel>
inline constexpr int kMinWavesPerSimd =
    ceil_div(Kernel::kMinBlocks * Kernel::kThreads, 4 * arch::kWaveSize);

#define TILEGEMM_ENTRY(name, Kernel, Params)                                    \
  __global__ void __launch_bounds__(Kernel::kThreads, kMinWavesPerSimd<Kernel>) \
      name(const Params params) {                                               \
    enter<Kernel>(arch::reread(params));                                        \
  }
#else
#define TILEGEMM_ENTRY(name, Kernel, Params)                              \
  __global__ void __launch_bounds__(Kernel::kThreads, Kernel::kMinBlocks) \
      name(const __grid_constant__ Params params) {                       \
    enter<Kernel>(params);                                                \
  }
#endif

}  // namespace tilegemm::detail
