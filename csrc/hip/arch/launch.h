// Declares and starts a user's kernel in words that are the same for both vendors.
#pragma once

#include <hip/hip_runtime.h>

#include <type_traits>

#define TILEGEMM_KERNEL(threads) __global__ __launch_bounds__(threads)

namespace tilegemm {

// Returns null, or why the kernel could not start. A grid of no blocks does nothing.
template <class... Parameters>
[[nodiscard]] const char* launch(void (*kernel)(Parameters...), int blocks, int threads,
                                 int shared_bytes, void* stream,
                                 std::common_type_t<Parameters>... arguments) {
  if (blocks == 0) return nullptr;
  const void* entry = reinterpret_cast<const void*>(kernel);
  void* pointers[] = {&arguments..., nullptr};
  const hipError_t status = hipLaunchKernel(entry, dim3(blocks), dim3(threads), pointers,
                                            shared_bytes, static_cast<hipStream_t>(stream));
  if (status == hipSuccess) return nullptr;
  static_cast<void>(hipGetLastError());  // Or the next call would report it again.
  return hipGetErrorString(status);
}

}  // namespace tilegemm
