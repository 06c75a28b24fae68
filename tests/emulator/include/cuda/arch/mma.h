// mma.sync, with the fragment layouts of the PTX manual written out apart from the kernels' atoms.
#pragma once

#include <cmath>
#include <cstdint>

#include "emulator/matrix.h"

namespace tilegemm::emulator {

template <int kRows, int kDepth, class Sum>
struct MmaSync {
  static constexpr int kM = kRows, kN = 8, kK = kDepth;

  static constexpr At a(int lane, int i) {
    const int group = lane >> 2, member = lane & 3;
    switch (kK) {
      case 4: return {group + (i & 1 ? 8 : 0), member};
      case 8: return {group + (i & 1 ? 8 : 0), member + (i >= 2 ? 4 : 0)};
      case 16: return {group + (i & 2 ? 8 : 0), 2 * member + (i & 1) + (i >= 4 ? 8 : 0)};
      default: return {group + (i & 4 ? 8 : 0), 4 * member + (i & 3) + (i >= 8 ? 16 : 0)};
    }
  }

  static constexpr At b(int lane, int i) {
    const int group = lane >> 2, member = lane & 3;
    switch (kK) {
      case 4: return {member, group};
      case 8: return {member + (i >= 1 ? 4 : 0), group};
      case 16: return {2 * member + (i & 1) + (i >= 2 ? 8 : 0), group};
      default: return {4 * member + (i & 3) + (i >= 4 ? 16 : 0), group};
    }
  }

  static constexpr At d(int lane, int i) {
    return {(lane >> 2) + (i >= 2 ? 8 : 0), 2 * (lane & 3) + (i & 1)};
  }

  template <class T>
  static Sum input(T value) {
    if constexpr (std::is_same_v<T, float>) {
      return bit_cast<float>(bit_cast<uint32_t>(value) & ~0x1fffu);
    } else {
      return convert<Sum>(value);
    }
  }

  // Tensor cores round float32 sums toward zero.
  template <class Wide>
  static Sum output(Wide exact) {
    const Sum nearest = static_cast<Sum>(exact);
    if constexpr (std::is_same_v<Sum, float>) {
      const bool overshot = std::isfinite(nearest) && std::abs(nearest) > std::abs(exact);
      return bit_cast<float>(bit_cast<uint32_t>(nearest) - overshot);
    }
    return nearest;
  }
};

}  // namespace tilegemm::emulator

namespace tilegemm::arch {

template <class Sum, class T, int kSums, int kOfA, int kOfB>
void mma(Array<Sum, kSums>& c, const Array<T, kOfA>& a, const Array<T, kOfB>& b) {
  emulator::multiply_matrices<emulator::MmaSync<4 * kSums, 4 * kOfB, Sum>>(c, a, b);
}

inline float round_to_tf32(float value) {
  if (!std::isfinite(value)) return value;
  return bit_cast<float>((bit_cast<uint32_t>(value) + 0x1000) & ~0x1fffu);
}

}  // namespace tilegemm::arch
