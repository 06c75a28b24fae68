// NVIDIA's asynchronous copy, for portable kernels. Here it goes through registers, and the
// compiler places the waits.
#pragma once

#include <cstdint>

#include "tile/config.h"

namespace tilegemm::arch {

// Reads the first `valid_bytes` at `global`, and fills the rest of the kBytes with zeros. Both
// pointers are aligned to kBytes. With no valid bytes, `global` is not touched.
template <int kBytes>
TILEGEMM_DEVICE void copy_async(void* shared, const void* global, int valid_bytes = kBytes) {
  static_assert(kBytes == 4 || kBytes == 8 || kBytes == 16, "a copy moves 4, 8 or 16 bytes");
  struct alignas(kBytes) Words {
    uint32_t words[kBytes / 4];
  };
  Words words = {};
  if (valid_bytes == kBytes) words = *static_cast<const Words*>(global);
  *static_cast<Words*>(shared) = words;
  if (valid_bytes == kBytes) return;
  TILEGEMM_NO_UNROLL
  for (int i = 0; i < valid_bytes; ++i) {
    static_cast<char*>(shared)[i] = static_cast<const char*>(global)[i];
  }
}

TILEGEMM_DEVICE void commit_copies() {}

// Other threads need a barrier after it.
template <int kPending>
TILEGEMM_DEVICE void wait_for_copies() {}

}  // namespace tilegemm::arch
