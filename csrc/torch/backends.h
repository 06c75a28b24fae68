// Which kernel library serves a device, and what a launch borrows from PyTorch.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>

#include <stdexcept>

#include "plan/backend.h"

namespace tilegemm::detail {

struct Provider {
  const Backend* backend = nullptr;  // Null for the CPU, unless an emulator is attached.
  int index = 0;                     // The back end's number for the device.
};

// On a GPU's first use this asks Python for a library, which may build one.
Provider provider_of(at::Device device);

// Makes the device current, and lends scratch from PyTorch's allocator. That orders reuse by
// stream, so the scratch can go back as soon as the kernels are enqueued.
class LaunchScope final : public ScratchSource {
 public:
  LaunchScope(at::Device device, int index);

  const Stream& stream() const { return stream_; }
  void* allocate(int64_t bytes) override;
  void* allocate_if_room(int64_t bytes) override;

 private:
  at::Device device_;
  c10::OptionalDeviceGuard guard_;
  Stream stream_;
  c10::SmallVector<at::Tensor, 4> scratch_;
};

// A back end's refusal would reach Python as a ValueError. Ours are RuntimeErrors, like ATen's.
template <class Function>
auto reporting_refusals(Function function) {
  try {
    return function();
  } catch (const std::invalid_argument& refusal) {
    TORCH_CHECK(false, "tilegemm: ", refusal.what());
  }
}

}  // namespace tilegemm::detail
