#pragma once

#include "emulator/machine.h"

namespace tilegemm::arch {

template <int kBytes>
void copy_async(void* shared, const void* global, int valid_bytes = kBytes) {
  static_assert(kBytes == 4 || kBytes == 8 || kBytes == 16, "cp.async moves 4, 8 or 16 bytes");
  emulator::start_copy(shared, global, kBytes, valid_bytes);
}

inline void commit_copies() { emulator::commit_copies(); }

template <int kPending>
void wait_for_copies() {
  emulator::land_copies(kPending);
}

inline void prefetch_to_l2(const void*) {}

}  // namespace tilegemm::arch
