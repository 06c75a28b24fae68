// Starts kernels on the emulator.
#pragma once

#include <cstdint>

#include "emulator/machine.h"
#include "plan/launch.h"
#include "tile/arch.h"

namespace tilegemm::detail {

void launch_entry(void (*entry)(const void*), int64_t blocks, int threads, int shared_bytes,
                  const void* params);

// `params` is a copy, so that it lies on the stack, and never in the fence around a matrix.
template <class Kernel, class Params>
void launch_kernel(int64_t blocks, const Stream&, Params params) {
  const auto entry = [](const void* params) { Kernel::run(*static_cast<const Params*>(params)); };
  launch_entry(entry, blocks, Kernel::kThreads, Kernel::kSharedBytes, &params);
}

}  // namespace tilegemm::detail
