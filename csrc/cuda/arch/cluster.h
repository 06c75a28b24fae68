// Clusters: blocks that run at the same time, and can reach each other's shared memory.
#pragma once

#include <cstdint>

#include "tile/numeric.h"

namespace tilegemm::detail::sm90 {

// In a launch without clusters, each block is one.
TILEGEMM_DEVICE uint32_t rank_in_cluster() {
  uint32_t value;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(value));
  return value;
}

TILEGEMM_DEVICE uint32_t cluster_index() {
  uint32_t value;
  asm("mov.u32 %0, %%clusterid.x;" : "=r"(value));
  return value;
}

TILEGEMM_DEVICE uint32_t cluster_count() {
  uint32_t value;
  asm("mov.u32 %0, %%nclusterid.x;" : "=r"(value));
  return value;
}

// The cluster-wide address of the same place in the shared memory of block `rank`.
TILEGEMM_DEVICE uint32_t address_in_block(uint32_t address, uint32_t rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

TILEGEMM_DEVICE Array<uint32_t, 4> load_from_cluster(uint32_t address) {
  Array<uint32_t, 4> words;
  asm volatile("ld.shared::cluster.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address)
               : "memory");
  return words;
}

TILEGEMM_DEVICE void arrive_in_cluster_if(bool condition, uint32_t mbarrier) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0];}"
      :
      : "r"(mbarrier), "r"(int(condition))
      : "memory");
}

// The two halves of a barrier for every thread of the cluster that has not exited. An arrival makes
// no earlier writes visible by itself.
TILEGEMM_DEVICE void arrive_at_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}
TILEGEMM_DEVICE void wait_for_cluster() {
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

// Goes between this thread's writes to its block's shared memory and its arrival.
TILEGEMM_DEVICE void publish_shared_to_cluster() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
#else  // This one also waits for global memory.
  asm volatile("fence.acq_rel.cluster;" ::: "memory");
#endif
}

}  // namespace tilegemm::detail::sm90
