// Both vendors' arch/block.h and arch/fast_math.h, on the emulator.
#pragma once

#include <cmath>
#include <cstdint>

#include "emulator/machine.h"

namespace tilegemm::emulator {

// Waits for the whole wave, then calls kInstruction(lanes) once, where lanes(i) is the `operands`
// of lane i.
template <class Operands>
struct Lanes {
  void* const* operands;

  // The table is on the heap, where it may lie in the fence of a small tensor.
  __attribute__((no_sanitize("address", "undefined"))) Operands& operator()(int lane) const {
    return *static_cast<Operands*>(operands[lane]);
  }
};

template <auto kInstruction, class Operands>
void across_wave(Operands& operands) {
  execute_across_wave([](void* const* all) { kInstruction(Lanes<Operands>{all}); }, &operands);
}

inline float flush_subnormal(float x) {
  return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.0f, x) : x;
}

}  // namespace tilegemm::emulator

namespace tilegemm::arch {

#if defined(__GFX9__)
inline constexpr int kWaveSize = 64;
#else
inline constexpr int kWaveSize = 32;
#endif

inline int thread_index() { return emulator::place.thread; }
inline int thread_count() { return emulator::place.threads; }
inline int block_index() { return emulator::place.block; }
inline int block_count() { return emulator::place.blocks; }
inline char* shared_memory() { return emulator::place.shared_memory; }

inline void sync_block() { emulator::sync_block(); }
inline void sync_wave() {
  emulator::execute_across_wave([](void* const*) {}, nullptr);
}

struct Shuffle {
  uint32_t value;
  int source;
  uint32_t result;

  static void execute(emulator::Lanes<Shuffle> lanes) {
    for (int i = 0; i < kWaveSize; ++i) lanes(i).result = lanes(lanes(i).source % kWaveSize).value;
  }
};

inline uint32_t shuffle(uint32_t value, int source) {
  Shuffle operands{value, source, 0};
  emulator::across_wave<Shuffle::execute>(operands);
  return operands.result;
}

inline void wait_for_prior_kernel() {}
inline void allow_next_kernel() {}

inline float fast_exp2(float x) { return emulator::flush_subnormal(std::exp2(x)); }
inline float fast_reciprocal(float x) {
  return emulator::flush_subnormal(1 / emulator::flush_subnormal(x));
}

}  // namespace tilegemm::arch
