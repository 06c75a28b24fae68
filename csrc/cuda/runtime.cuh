// Starts kernels on NVIDIA GPUs.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <cstdint>

#include "plan/launch.h"
#include "tile/arch.h"

namespace tilegemm::detail {

// Throws std::runtime_error, naming `action`, unless `status` is success.
void check(cudaError_t status, const char* action);

struct LaunchShape {
  int64_t blocks;
  int threads;
  int shared_bytes;
  int cluster = 1;
  bool placed = false;
};

// A bit for each device on which a kernel's shared-memory limit has been raised.
using PreparedDevices = std::atomic<uint64_t>;

// From sm_90 on, a kernel that is not placed may start while the stream's previous one still runs,
// so it must call arch::wait_for_prior_kernel() before it touches global memory.
void launch_entry(const void* entry, PreparedDevices& prepared, const LaunchShape& shape,
                  const Stream& stream, const void* params);

template <class Kernel, class Params>
__global__ void __launch_bounds__(Kernel::kThreads, Kernel::kMinBlocks)
    tilegemm_kernel(const __grid_constant__ Params params) {
  if constexpr (Kernel::kOnTarget) {
    if constexpr (!requires { Kernel::kAwaitsPriorKernel; }) {  // Itself, once it has set up.
      arch::wait_for_prior_kernel();
      arch::allow_next_kernel();
    }
    Kernel::run(params);
  }
}

template <class Kernel, class Params>
void launch_kernel(int64_t blocks, const Stream& stream, const Params& params) {
  static PreparedDevices prepared;
  launch_entry(reinterpret_cast<const void*>(&tilegemm_kernel<Kernel, Params>), prepared,
               {blocks, Kernel::kThreads, Kernel::kSharedBytes}, stream, &params);
}

}  // namespace tilegemm::detail
