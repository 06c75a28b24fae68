#include "hip/runtime.h"

#include <stdexcept>
#include <string>

#include "plan/device_rates.h"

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
  };
  return {
      .architecture = architecture,
      .multiprocessors = rates.multiprocessors,
      .shared_bytes = static_cast<int>(properties.sharedMemPerBlock),
      .l2_bytes = properties.l2CacheSize,
      .gigahertz = rates.gigahertz(),
      .gigabytes_per_second = rates.gigabytes_per_second(),
  };
}

void launch_entry(const void* entry, int64_t blocks, int threads, int shared_bytes,
                  const Stream& stream, const void* params) {
  if (blocks * threads > UINT32_MAX) {
    throw std::runtime_error("tilegemm: this product needs " + std::to_string(blocks * threads) +
                             " threads, and HIP starts fewer than 2^32; compute it in parts");
  }
  void* arguments[] = {const_cast<void*>(params)};
  check(hipLaunchKernel(entry, dim3(blocks), dim3(threads), arguments, shared_bytes,
                        static_cast<hipStream_t>(stream.handle)),
        "launching a kernel");
}

}  // namespace tilegemm::detail
