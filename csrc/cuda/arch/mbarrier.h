// Hopper's barriers: mbarriers in shared memory, and named ones for some of a block's warps.
// Shared memory is named by its 32-bit address.
#pragma once

#include <cstdint>

#include "tile/config.h"

namespace tilegemm::detail::sm90 {

// A phase ends once the arrivals are all in, and so are the bytes that they announced.
struct Mbarrier {
  uint32_t address;

  TILEGEMM_DEVICE void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" : : "r"(address), "r"(arrivals));
  }

  TILEGEMM_DEVICE void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" : : "r"(address) : "memory");
  }

  TILEGEMM_DEVICE void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :
                 : "r"(address), "r"(bytes)
                 : "memory");
  }

  // This thread arrives once its cp.async copies so far have landed.
  TILEGEMM_DEVICE void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];"
                 :
                 : "r"(address)
                 : "memory");
  }

  // Returns once the phase of this parity has ended. On a new barrier, parity 1 has.
  TILEGEMM_DEVICE void wait(uint32_t parity) const {
    asm volatile(
        "{.reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again;}"
        :
        : "r"(address), "r"(parity)
        : "memory");
  }
};

// Makes initialised mbarriers visible to the copy engine and to the cluster.
TILEGEMM_DEVICE void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Unlike with bar.sync, the warps may be at different places in the code.
TILEGEMM_DEVICE void sync_threads(int barrier, int threads) {
  asm volatile("barrier.sync %0, %1;" : : "r"(barrier), "r"(threads) : "memory");
}

// Counts for sync_threads, but does not wait.
TILEGEMM_DEVICE void arrive_among_threads(int barrier, int threads) {
  asm volatile("barrier.arrive %0, %1;" : : "r"(barrier), "r"(threads) : "memory");
}

// True in one lane of the warp, always the same. Unlike a test of the lane index, this tells the
// compiler that only one thread follows.
TILEGEMM_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

}  // namespace tilegemm::detail::sm90
