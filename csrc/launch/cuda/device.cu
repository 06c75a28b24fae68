// What CUDA says about a GPU, and about its own errors.
#include <algorithm>
#include <stdexcept>
#include <string>

#include "launch/cuda/driver.h"
#include "launch/tile.h"

namespace tilegemm::detail {
namespace {

// Makes a device the current one for a while. It goes back only if it moved, because selecting a
// device creates a context there.
class CurrentDevice {
 public:
  explicit CurrentDevice(int device) : device_(device) {
    check(cudaGetDevice(&before_), "finding the current GPU");
    if (device_ != before_) check(cudaSetDevice(device_), "selecting the GPU");
  }
  ~CurrentDevice() {
    if (device_ != before_) cudaSetDevice(before_);
  }

 private:
  int device_, before_;
};

__global__ void tilegemm_placeholder() {}

// Asks about a kernel whose blocks each fill a multiprocessor of the current device.
int count_resident_clusters(unsigned size, int shared_bytes) {
  check(cudaFuncSetAttribute(tilegemm_placeholder, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             shared_bytes),
        "reserving shared memory");
  cudaLaunchAttribute cluster = {.id = cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {size, 1, 1};
  const cudaLaunchConfig_t config = {.gridDim = dim3(size),
                                     .blockDim = dim3(32),
                                     .dynamicSmemBytes = size_t(shared_bytes),
                                     .attrs = &cluster,
                                     .numAttrs = 1};
  int count = 0;
  check(cudaOccupancyMaxActiveClusters(&count, tilegemm_placeholder, &config), "counting clusters");
  return count;
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next call, ours or PyTorch's, would report it again.
  throw std::runtime_error(std::string("tilegemm: ") + action +
                           " failed: " + cudaGetErrorString(status));
}

void check(CUresult status, const char* action) {
  if (status == CUDA_SUCCESS) return;
  const char* reason = nullptr;
  TILEGEMM_DRIVER(cuGetErrorString)(status, &reason);
  throw std::runtime_error(std::string("tilegemm: ") + action +
                           " failed: " + (reason ? reason : "an unknown error"));
}

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device), "reading the GPU's properties");
  return value;
}

void* driver_entry_point(const char* name) {
  void* function = nullptr;
  cudaDriverEntryPointQueryResult found;
#if CUDART_VERSION >= 12050
  const cudaError_t status =
      cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, &found);
#else  // This asks for the runtime's own version.
  const cudaError_t status = cudaGetDriverEntryPoint(name, &function, cudaEnableDefault, &found);
#endif
  check(status, (std::string("looking up ") + name).c_str());
  if (found != cudaDriverEntryPointSuccess || !function) {
    throw std::runtime_error(std::string("tilegemm: the NVIDIA driver lacks ") + name +
                             "; install a driver for CUDA 12 or later");
  }
  return function;
}

Device query_device(int device) {
  cudaDeviceProp properties;
  check(cudaGetDeviceProperties(&properties, device), "reading the GPU's properties");
  const int capability = 10 * properties.major + properties.minor;
  const std::string architecture = "sm_" + std::to_string(capability);
  const ReportedRates rates{
      .architecture = architecture,
      .multiprocessors = attribute(cudaDevAttrMultiProcessorCount, device),
      .kilohertz = attribute(cudaDevAttrClockRate, device),
      .memory_kilohertz = attribute(cudaDevAttrMemoryClockRate, device),
      .memory_bus_bits = attribute(cudaDevAttrGlobalMemoryBusWidth, device),
      .name = properties.name,
  };
  Device facts{
      .architecture = architecture,
      .multiprocessors = rates.multiprocessors,
      .shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
      .reserved_shared_bytes = int(properties.reservedSharedMemPerBlock),
      .resident_threads = properties.maxThreadsPerMultiProcessor,
      .l2_bytes = attribute(cudaDevAttrL2CacheSize, device),
      .gigahertz = rates.gigahertz(),
      .gigabytes_per_second = rates.gigabytes_per_second(),
      .arithmetic = rates.arithmetic(),
  };
  const bool has_hopper_kernels =
      std::ranges::any_of(built_tiles(), [](const Tile& tile) { return tile.persistent; });
  if (capability == 90 && has_hopper_kernels) {
    const CurrentDevice scope(device);
    for (int size = 2; size <= kLargestCluster; ++size) {
      facts.resident_clusters[size] = count_resident_clusters(size, facts.shared_bytes);
    }
  }
  return facts;
}

}  // namespace tilegemm::detail
