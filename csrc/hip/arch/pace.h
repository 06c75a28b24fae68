// What the matrix kernel needs to set the pace of its waves, and to hold the compiler to it.
#pragma once

#include <cstdint>

#include "tile/config.h"

namespace tilegemm::arch {

// A barrier that orders accesses to LDS only, so loads from global memory stay in flight.
TILEGEMM_DEVICE void sync_shared() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup", "local");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup", "local");
}

// The compiler schedules no instruction across it.
TILEGEMM_DEVICE void keep_order() { __builtin_amdgcn_sched_barrier(0); }

// A SIMD issues the instructions of its wave with the highest priority first.
template <int kPriority>
TILEGEMM_DEVICE void set_priority() {
  __builtin_amdgcn_s_setprio(kPriority);
}

// `value` must be ready here, and what follows from the result is worked out no earlier.
template <class T>
TILEGEMM_DEVICE T anew(T value) {
  asm volatile("" : "+v"(value));
  return value;
}

// The first lane's `value`, in scalar registers. The compiler may keep even what it knows to be the
// same for all lanes in vector registers, so it is not told. The whole wave must call it.
TILEGEMM_DEVICE int of_first_lane(int value) { return __builtin_amdgcn_readfirstlane(anew(value)); }

TILEGEMM_DEVICE uint64_t of_first_lane(uint64_t value) {
  return uint32_t(of_first_lane(int(value))) | uint64_t(of_first_lane(int(value >> 32))) << 32;
}

}  // namespace tilegemm::arch
