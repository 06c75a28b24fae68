// cp.async: copies from global to shared memory that bypass the registers.
#pragma once

#include <cstdint>

#include "tile/config.h"

namespace tilegemm::arch {

TILEGEMM_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Reads the first `valid_bytes` at `global`, and fills the rest of the kBytes with zeros. Both
// pointers are aligned to kBytes. With no valid bytes, `global` is not touched.
template <int kBytes>
TILEGEMM_DEVICE void copy_async(void* shared, const void* global, int valid_bytes = kBytes) {
  static_assert(kBytes == 4 || kBytes == 8 || kBytes == 16, "cp.async moves 4, 8 or 16 bytes");
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                 :
                 : "r"(shared_address(shared)), "l"(global), "r"(valid_bytes));
  } else {
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2, %3;"
                 :
                 : "r"(shared_address(shared)), "l"(global), "n"(kBytes), "r"(valid_bytes));
  }
}

// Closes this thread's current group of copies, which may be empty.
TILEGEMM_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;"); }

// Waits for all but this thread's newest kPending groups. Other threads need a barrier after it.
template <int kPending>
TILEGEMM_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(kPending) : "memory");
}

// The L2 cache never goes stale, so this is safe while an earlier kernel still writes there.
TILEGEMM_DEVICE void prefetch_to_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(global));
}

}  // namespace tilegemm::arch
