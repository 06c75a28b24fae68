// Facts about an AMD GPU, and how kernels are loaded and started there.
#include "launch/runtime.h"

#include <hip/hip_runtime.h>

#include <stdexcept>
#include <string>

namespace tilegemm::detail {
namespace {

void check(hipError_t status, const char* action) {
  if (status == hipSuccess) return;
  (void)hipGetLastError();  // Or the next call, ours or PyTorch's, would report it again.
  throw std::runtime_error(std::string("tilegemm: ") + action +
                           " failed: " + hipGetErrorString(status));
}

}  // namespace

Device query_device(int device) {
  hipDeviceProp_t properties;
  check(hipGetDeviceProperties(&properties, device), "reading the GPU's properties");
  const std::string target = properties.gcnArchName;  // Such as "gfx942:sramecc+:xnack-".
  const std::string architecture = target.substr(0, target.find(':'));
  const ReportedRates rates{
      .architecture = architecture,
      .multiprocessors = properties.multiProcessorCount,
      .kilohertz = properties.clockRate,
      .memory_kilohertz = properties.memoryClockRate,
      .memory_bus_bits = properties.memoryBusWidth,
      .name = properties.name,
  };
  return {
      .architecture = architecture,
      .multiprocessors = properties.multiProcessorCount,
      .shared_bytes = static_cast<int>(properties.sharedMemPerBlock),
      .resident_threads = properties.maxThreadsPerMultiProcessor,
      .l2_bytes = properties.l2CacheSize,
      .gigahertz = rates.gigahertz(),
      .gigabytes_per_second = rates.gigabytes_per_second(),
      .arithmetic = rates.arithmetic(),
  };
}

void start(const KernelHandle& kernel, const Grid& grid, const Stream& stream, const void* params) {
  if (grid.blocks * kernel.threads > UINT32_MAX) {
    throw std::runtime_error("tilegemm: this product needs " +
                             std::to_string(grid.blocks * kernel.threads) +
                             " threads, and HIP starts fewer than 2^32; compute it in parts");
  }
  void* arguments[] = {const_cast<void*>(params)};
  const auto queue = static_cast<hipStream_t>(stream.handle);
  check(kernel.is_loaded
            ? hipModuleLaunchKernel(static_cast<hipFunction_t>(const_cast<void*>(kernel.entry)),
                                    grid.blocks, 1, 1, kernel.threads, 1, 1, kernel.shared_bytes,
                                    queue, arguments, nullptr)
            : hipLaunchKernel(kernel.entry, dim3(grid.blocks), dim3(kernel.threads), arguments,
                              kernel.shared_bytes, queue),
        "launching a kernel");
}

const void* load_entry(const std::string& image, int) {
  // HIP may read the image again after the call, so the copy stays.
  const auto* kept = new std::string(image);
  hipModule_t module;
  check(hipModuleLoadData(&module, kept->data()), "loading a program");
  hipFunction_t function;
  check(hipModuleGetFunction(&function, module, "tilegemm_program"), "finding a program's kernel");
  return function;
}

}  // namespace tilegemm::detail
