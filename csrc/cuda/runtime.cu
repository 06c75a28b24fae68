#include "cuda/runtime.cuh"

#include <stdexcept>
#include <string>

namespace tilegemm::detail {
namespace {

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device), "reading the GPU's properties");
  return value;
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next call, ours or PyTorch's, would report it again.
  throw std::runtime_error(std::string("tilegemm: ") + action +
                           " failed: " + cudaGetErrorString(status));
}

Device query_device(int device) {
  const int capability = 10 * attribute(cudaDevAttrComputeCapabilityMajor, device) +
                         attribute(cudaDevAttrComputeCapabilityMinor, device);
  const double memory_gigahertz = attribute(cudaDevAttrMemoryClockRate, device) * 1e-6;
  const int bus_bytes = attribute(cudaDevAttrGlobalMemoryBusWidth, device) / 8;
  return {
      .architecture = "sm_" + std::to_string(capability),
      .multiprocessors = attribute(cudaDevAttrMultiProcessorCount, device),
      .shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
      .l2_bytes = attribute(cudaDevAttrL2CacheSize, device),
      .gigahertz = attribute(cudaDevAttrClockRate, device) * 1e-6,
      .gigabytes_per_second = 2 * memory_gigahertz * bus_bytes,
  };
}

void zero_memory(void* data, int64_t bytes, const Stream& stream) {
  check(cudaMemsetAsync(data, 0, bytes, static_cast<cudaStream_t>(stream.handle)),
        "clearing scratch");
}

void launch_entry(const void* entry, PreparedDevices& prepared, const LaunchShape& shape,
                  const Stream& stream, const void* params) {
  const uint64_t device_bit = stream.device < 64 ? uint64_t{1} << stream.device : 0;
  if (!(prepared.load(std::memory_order_acquire) & device_bit)) {
    check(cudaFuncSetAttribute(entry, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               shape.shared_bytes),
          "reserving shared memory");
    prepared.fetch_or(device_bit, std::memory_order_release);
  }

  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (attribute(cudaDevAttrComputeCapabilityMajor, stream.device) >= 9) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {unsigned(shape.cluster), 1, 1};
  }
  const cudaLaunchConfig_t config = {
      .gridDim = dim3(shape.blocks),
      .blockDim = dim3(shape.threads),
      .dynamicSmemBytes = size_t(shape.shared_bytes),
      .stream = static_cast<cudaStream_t>(stream.handle),
      .attrs = attributes,
      .numAttrs = count,
  };
  void* arguments[] = {const_cast<void*>(params)};
  check(cudaLaunchKernelExC(&config, entry, arguments), "launching a kernel");
}

}  // namespace tilegemm::detail
