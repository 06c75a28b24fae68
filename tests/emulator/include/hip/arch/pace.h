#pragma once

#include <cstdint>

#include "emulator/block.h"

namespace tilegemm::arch {

inline void sync_shared() { sync_block(); }
inline void keep_order() {}

template <int kPriority>
void set_priority() {}

template <class T>
T anew(T value) {
  return value;
}

inline int of_first_lane(int value) { return shuffle(value, 0); }

inline uint64_t of_first_lane(uint64_t value) {
  return shuffle(value, 0) | uint64_t{shuffle(value >> 32, 0)} << 32;
}

}  // namespace tilegemm::arch
