// Calls into CUDA. The driver's functions are looked up at run time, so that the library loads on a
// machine with no driver.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

namespace tilegemm::detail {

// These throw std::runtime_error, naming `action`, unless `status` is success.
void check(cudaError_t status, const char* action);
void check(CUresult status, const char* action);

// The function that CUDA 12 declares under `name`, which has no suffix such as "_v2".
void* driver_entry_point(const char* name);

#define TILEGEMM_DRIVER(name) reinterpret_cast<decltype(&name)>(driver_entry_point(#name))

int attribute(cudaDeviceAttr which, int device);

// Makes a call into the driver, from a thread that may be new to CUDA, such as autograd's.
template <class Call>
void call_driver(int device, const char* action, Call call) {
  CUresult status = call();
  if (status == CUDA_ERROR_INVALID_CONTEXT) {
    check(cudaSetDevice(device), "selecting the GPU");
    status = call();
  }
  check(status, action);
}

}  // namespace tilegemm::detail
