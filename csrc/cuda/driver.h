// The CUDA driver's functions. They are looked up at run time, so that the library loads on a
// machine with no driver.
#pragma once

namespace tilegemm::detail {

// The function that CUDA 12 declares under `name`, which has no suffix such as "_v2".
// Throws std::runtime_error if the driver lacks it.
void* driver_entry_point(const char* name);

}  // namespace tilegemm::detail
