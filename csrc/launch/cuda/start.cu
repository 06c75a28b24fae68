// Loads and starts kernels on NVIDIA GPUs.
#include <algorithm>

#include "launch/cuda/driver.h"
#include "launch/runtime.h"

namespace tilegemm::detail {
namespace {

struct Start {
  unsigned blocks, threads, shared_bytes, cluster;
  bool is_early;
};

int most_shared_bytes(int device) {
  return attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
}

CUfunction function_of(const KernelHandle& loaded) {
  return static_cast<CUfunction>(const_cast<void*>(loaded.entry));
}

void prepare(const KernelHandle& kernel, int device) {
  const uint64_t device_bit = device < 64 ? uint64_t{1} << device : 0;
  if (kernel.prepared.load(std::memory_order_acquire) & device_bit) return;
  int resident = 0;
  if (kernel.is_loaded) {
    call_driver(device, "counting resident blocks", [&] {
      return TILEGEMM_DRIVER(cuOccupancyMaxActiveBlocksPerMultiprocessor)(
          &resident, function_of(kernel), kernel.threads, kernel.shared_bytes);
    });
  } else {
    check(cudaFuncSetAttribute(kernel.entry, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               most_shared_bytes(device)),
          "reserving shared memory");
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel.entry, kernel.threads,
                                                        kernel.shared_bytes),
          "counting resident blocks");
  }
  kernel.largest_crowding_grid = (resident - 1) * attribute(cudaDevAttrMultiProcessorCount, device);
  kernel.prepared.fetch_or(device_bit, std::memory_order_release);
}

void start_built(const KernelHandle& kernel, const Start& it, const Stream& stream,
                 void** arguments) {
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (it.is_early) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (it.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {it.cluster, 1, 1};
  }
  const cudaLaunchConfig_t config = {
      .gridDim = dim3(it.blocks),
      .blockDim = dim3(it.threads),
      .dynamicSmemBytes = it.shared_bytes,
      .stream = static_cast<cudaStream_t>(stream.handle),
      .attrs = attributes,
      .numAttrs = count,
  };
  check(cudaLaunchKernelExC(&config, kernel.entry, arguments), "launching a kernel");
}

// Through the driver: CUDA's runtime takes a kernel that it did not register only from 12.8 on.
void start_loaded(const KernelHandle& kernel, const Start& it, const Stream& stream,
                  void** arguments) {
  static const auto launch = TILEGEMM_DRIVER(cuLaunchKernelEx);
  CUlaunchAttribute attributes[2] = {};
  CUlaunchConfig config = {it.blocks, 1, 1, it.threads, 1, 1, it.shared_bytes};
  config.hStream = static_cast<CUstream>(stream.handle);
  config.attrs = attributes;
  if (it.is_early) {
    attributes[config.numAttrs].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[config.numAttrs++].value.programmaticStreamSerializationAllowed = 1;
  }
  if (it.cluster > 1) {
    attributes[config.numAttrs].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attributes[config.numAttrs++].value.clusterDim = {it.cluster, 1, 1};
  }
  call_driver(stream.device, "launching a program",
              [&] { return launch(&config, function_of(kernel), arguments, nullptr); });
}

// Loading is no work for a stream, so it may go on while one is being captured.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

}  // namespace

void start(const KernelHandle& kernel, const Grid& grid, const Stream& stream, const void* params) {
  prepare(kernel, stream.device);
  void* arguments[] = {const_cast<void*>(params)};
  const bool is_early =
      !grid.placed && attribute(cudaDevAttrComputeCapabilityMajor, stream.device) >= 9;
  // Shared memory comes out of the L1 cache, which tiles that load single elements rely on.
  const bool spreads = is_early && grid.blocks <= kernel.largest_crowding_grid;
  const int shared_bytes = std::max(kernel.shared_bytes, spreads ? grid.spreading_bytes : 0);
  const Start it{unsigned(grid.blocks), unsigned(kernel.threads), unsigned(shared_bytes),
                 unsigned(grid.cluster), is_early};
  (kernel.is_loaded ? start_loaded : start_built)(kernel, it, stream, arguments);
}

const void* load_entry(const std::string& image, int device) {
  const RelaxedCapture relaxed;
  CUmodule module;
  call_driver(device, "loading a program",
              [&] { return TILEGEMM_DRIVER(cuModuleLoadData)(&module, image.data()); });
  CUfunction function;
  check(TILEGEMM_DRIVER(cuModuleGetFunction)(&function, module, "tilegemm_program"),
        "finding a program's kernel");
  check(TILEGEMM_DRIVER(cuFuncSetAttribute)(
            function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most_shared_bytes(device)),
        "reserving shared memory");
  return function;
}

}  // namespace tilegemm::detail
