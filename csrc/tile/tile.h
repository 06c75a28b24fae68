// The whole device library, for your own CUDA and HIP kernels. See docs/device-headers.md.
#pragma once

#include "tile/batched.h"
#include "tile/cooperative.h"
#include "tile/print.h"

#if defined(TILEGEMM_HIP)
#include "hip/arch/launch.h"
#else
#include "cuda/arch/launch.h"
#endif
