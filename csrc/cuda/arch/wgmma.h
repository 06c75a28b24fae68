// What goes with wgmma, a warpgroup's asynchronous matrix instruction. The instruction itself lists
// every accumulator, so it is generated for each tile: see _spec/families/wgmma.py.
#pragma once

#include <cstdint>
#include <type_traits>

#include "tile/numeric.h"

namespace tilegemm::detail::sm90 {

// Says where an operand is in shared memory. Its fields count 16 bytes.
struct Descriptor {
  uint32_t low;  // Bits 0-13: the address. 16-29: the step to the next span of M or N, if MN-major.
  uint32_t high;  // Bits 0-13: the step to the next 8 lines. 30-31: the swizzle.

  static TILEGEMM_DEVICE Descriptor at(uint32_t address, int line_bytes, int span_step_bytes) {
    const uint32_t swizzle = line_bytes == 128 ? 1 : line_bytes == 64 ? 2 : 3;
    return {(address & 0x3ffff) / 16 | span_step_bytes / 16 << 16,
            8 * line_bytes / 16 | swizzle << 30};
  }

  TILEGEMM_DEVICE Descriptor operator+(uint32_t bytes) const { return {low + bytes / 16, high}; }
  TILEGEMM_DEVICE Descriptor plus(uint32_t count, uint32_t bytes) const {
    return {low + count * (bytes / 16), high};
  }
  TILEGEMM_DEVICE uint64_t bits() const { return bit_cast<uint64_t>(*this); }
};

// Goes before the first wgmma, and again after ordinary code has touched the accumulators.
TILEGEMM_DEVICE void fence_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

TILEGEMM_DEVICE void commit_wgmma() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
TILEGEMM_DEVICE void wait_for_wgmma() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(kPending) : "memory");
}

// Keeps the compiler from moving any use of these registers across this point.
template <class T, int kCount>
TILEGEMM_DEVICE void pin(Array<T, kCount>& registers) {
  TILEGEMM_UNROLL
  for (int i = 0; i < kCount; ++i) {
    if constexpr (std::is_same_v<T, float>) {
      asm volatile("" : "+f"(registers[i]) : : "memory");
    } else {
      asm volatile("" : "+r"(registers[i]) : : "memory");
    }
  }
}

// Tells the compiler that a value is the same in every lane, so it can live in a uniform register.
template <class T>
TILEGEMM_DEVICE T uniform(T value) {
  return __shfl_sync(0xffffffff, value, 0);
}

// The lane index, read anew. The compiler would otherwise compute all that depends on it once,
// ahead of the main loop, in registers that the accumulators need.
TILEGEMM_DEVICE int fresh_lane_index() {
  int lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  __builtin_assume(lane >= 0 && lane < 32);
  return lane;
}

// A whole warpgroup hands registers back to its block, or waits until it can take them.
template <int kCount>
TILEGEMM_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(kCount));
}

template <int kCount>
TILEGEMM_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(kCount));
}

// Stores four 8 x 8 matrices of 16-bit values. Lane 8i + r gives the address of row r of matrix i,
// or with kTranspose that of its column r.
template <bool kTranspose>
TILEGEMM_DEVICE void stmatrix(uint32_t address, const Array<uint32_t, 4>& words) {
  if constexpr (kTranspose) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(address), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(address), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
  }
}

}  // namespace tilegemm::detail::sm90
