// Compiles a kernel into the library. For the GPU's compiler only.
#pragma once

#include "kernels/entry.h"
#include "launch/runtime.h"

namespace tilegemm::detail {

template <class Kernel, class Params>
TILEGEMM_ENTRY(tilegemm_kernel, Kernel, Params)

template <class Kernel, class Params = typename Kernel::Params>
const KernelHandle& built_kernel() {
  static const KernelHandle handle{reinterpret_cast<const void*>(&tilegemm_kernel<Kernel, Params>),
                                   Kernel::kThreads, Kernel::kSharedBytes};
  return handle;
}

template <class Kernel, class Params>
void launch_kernel(int64_t blocks, const Stream& stream, Params params) {
  start(built_kernel<Kernel, Params>(), {blocks}, stream, &params);
}

}  // namespace tilegemm::detail
