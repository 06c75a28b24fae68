// ldmatrix: a wave reads matrices of 8 rows of 16 bytes from shared memory.
#pragma once

#include <cstdint>

#include "cuda/arch/async_copy.h"
#include "tile/numeric.h"

namespace tilegemm::arch {

// Lane 8i + r points at row r of matrix i. Lane l receives word l % 4 of row l / 4 of each matrix,
// or, with kTranspose, of its transpose as 8 x 8 16-bit values.
template <int kMatrices, bool kTranspose>
TILEGEMM_DEVICE Array<uint32_t, kMatrices> ldmatrix(const void* row) {
  static_assert(kMatrices == 2 || kMatrices == 4, "ldmatrix is wrapped for 2 or 4 matrices");
  Array<uint32_t, kMatrices> r;
  const uint32_t address = shared_address(row);
  if constexpr (kMatrices == 4 && kTranspose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(address)
                 : "memory");
  } else if constexpr (kMatrices == 4) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(address)
                 : "memory");
  } else if constexpr (kTranspose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                 : "=r"(r[0]), "=r"(r[1])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(r[0]), "=r"(r[1])
                 : "r"(address)
                 : "memory");
  }
  return r;
}

}  // namespace tilegemm::arch
