// A thread's place in its grid, barriers, and shared memory (LDS).
#pragma once

#include <hip/hip_runtime.h>

#include <cstdint>

#include "tile/config.h"

namespace tilegemm::arch {

// For device code only: one host pass serves targets of both sizes.
#if defined(__HIP_DEVICE_COMPILE__) && !defined(__GFX9__)
inline constexpr int kWaveSize = 32;
#else
inline constexpr int kWaveSize = 64;
#endif

// Blocks and grids are one-dimensional.
TILEGEMM_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
TILEGEMM_DEVICE int thread_count() { return static_cast<int>(blockDim.x); }
TILEGEMM_DEVICE int block_index() { return static_cast<int>(blockIdx.x); }
TILEGEMM_DEVICE int block_count() { return static_cast<int>(gridDim.x); }

TILEGEMM_DEVICE void sync_block() { __syncthreads(); }

// A wave runs in lockstep, so this only keeps its memory accesses in order.
TILEGEMM_DEVICE void sync_wave() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

// The `value` of lane `source`. The whole wave must call it.
TILEGEMM_DEVICE uint32_t shuffle(uint32_t value, int source) {
  return __builtin_amdgcn_ds_bpermute(4 * source, value);
}

// The block's dynamic shared memory.
TILEGEMM_DEVICE char* shared_memory() {
  extern __shared__ __attribute__((aligned(16))) char tilegemm_shared_memory[];
  return tilegemm_shared_memory;
}

// The kernels of a stream never overlap here.
TILEGEMM_DEVICE void wait_for_prior_kernel() {}
TILEGEMM_DEVICE void allow_next_kernel() {}

}  // namespace tilegemm::arch
