// A thread's place in its grid, barriers, and shared memory.
#pragma once

#include <cstdint>

#include "tile/config.h"

namespace tilegemm::arch {

inline constexpr int kWaveSize = 32;

// Blocks and grids are one-dimensional.
TILEGEMM_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
TILEGEMM_DEVICE int thread_count() { return static_cast<int>(blockDim.x); }
TILEGEMM_DEVICE int block_index() { return static_cast<int>(blockIdx.x); }
TILEGEMM_DEVICE int block_count() { return static_cast<int>(gridDim.x); }

TILEGEMM_DEVICE void sync_block() { __syncthreads(); }
TILEGEMM_DEVICE void sync_wave() { __syncwarp(); }

// The `value` of lane `source`. The whole wave must call it.
TILEGEMM_DEVICE uint32_t shuffle(uint32_t value, int source) {
  return __shfl_sync(0xffffffff, value, source);
}

// The block's dynamic shared memory.
TILEGEMM_DEVICE char* shared_memory() {
  extern __shared__ __align__(1024) char tilegemm_shared_memory[];
  return tilegemm_shared_memory;
}

// A kernel may be launched while the one before it still runs, so it calls this before it touches
// global memory.
TILEGEMM_DEVICE void wait_for_prior_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start early, up to its own wait. Affects speed only.
TILEGEMM_DEVICE void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace tilegemm::arch
