// The vendor's way to start a kernel: launch_kernel<Kernel>(blocks, stream, params).
//
// A Kernel has kThreads, kMinBlocks (per multiprocessor), kSharedBytes, kOnTarget and a static
// device function run(const Params&).
#pragma once

#if defined(TILEGEMM_EMULATOR)
#include "emulator/runtime.h"
#elif defined(__HIP__)
#include "hip/runtime.h"
#else
#include "cuda/runtime.cuh"
#endif
