// The tensor memory accelerator: asynchronous copies of boxes between global and shared memory.
// Coordinates go innermost first.
#pragma once

#include <cstdint>

#include "cuda/arch/mbarrier.h"
#include "tile/numeric.h"

namespace tilegemm::detail::sm90 {

TILEGEMM_DEVICE void prefetch_map(const void* map) {
  asm volatile("prefetch.tensormap [%0];" : : "l"(map) : "memory");
}

// Lines that are only passing through should be the first to leave the L2 cache. For the others,
// evict_normal is not the default, and is slower on an H100.
TILEGEMM_DEVICE uint64_t cache_policy(bool is_streamed) {
  uint64_t first, unchanged;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_unchanged.b64 %0;" : "=l"(unchanged));
  return is_streamed ? first : unchanged;
}

// What lies outside the tensor arrives as zeros, and counts as bytes all the same.
TILEGEMM_DEVICE void load_box(uint32_t shared, const void* map, Array<int, 5> at, Mbarrier landed,
                              uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".L2::cache_hint [%0], [%1, {%3, %4, %5, %6, %7}], [%2], %8;"
      :
      : "r"(shared), "l"(map), "r"(landed.address), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]),
        "r"(at[4]), "l"(policy)
      : "memory");
}

// The same, to this address and barrier in each block of the cluster that `ranks` has a bit for.
TILEGEMM_DEVICE void load_box_to_all(uint32_t shared, const void* map, Array<int, 5> at,
                                     Mbarrier landed, uint64_t policy, uint16_t ranks) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%3, %4, %5, %6, %7}], [%2], %8, %9;"
      :
      : "r"(shared), "l"(map), "r"(landed.address), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]),
        "r"(at[4]), "h"(ranks), "l"(policy)
      : "memory");
}

// A whole warp calls this, and one lane stores the box as a group of its own, or adds it to what is
// there. It is clipped to the tensor, but only in whole 16-byte chunks.
TILEGEMM_DEVICE void store_box_once(const void* map, Array<int, 5> at, uint32_t shared, bool adds,
                                    uint64_t policy) {
  if (!elect_one()) return;
#define TILEGEMM_STORE_BOX(instruction)                                                 \
  asm volatile(instruction                                                              \
               ".bulk_group.L2::cache_hint [%1, {%2, %3, %4, %5, %6}], [%0], %7;"       \
               "cp.async.bulk.commit_group;"                                            \
               :                                                                        \
               : "r"(shared), "l"(map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), \
                 "r"(at[4]), "l"(policy)                                                \
               : "memory")
  if (adds) {
    TILEGEMM_STORE_BOX("cp.reduce.async.bulk.tensor.5d.global.shared::cta.add");
  } else {
    TILEGEMM_STORE_BOX("cp.async.bulk.tensor.5d.global.shared::cta");
  }
#undef TILEGEMM_STORE_BOX
}

// Waits until all but this thread's newest kPending groups have read their shared memory.
template <int kPending>
TILEGEMM_DEVICE void wait_for_store_reads() {
  asm volatile("cp.async.bulk.wait_group.read %0;" : : "n"(kPending) : "memory");
}

// Goes between a thread's own writes to shared memory and a read of them by TMA or wgmma.
TILEGEMM_DEVICE void fence_shared_writes() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

}  // namespace tilegemm::detail::sm90
