#pragma once

#include "emulator/amd_matrix.h"

namespace tilegemm::arch {

template <class T>
void mfma_16x16x16(Array<float, 4>& d, const Array<T, 4>& a, const Array<T, 4>& b) {
  emulator::execute_amd<emulator::AmdUnit::kMfma, 16>(d, a, b);
}

template <class T>
void mfma_16x16x32(Array<float, 4>& d, const Array<T, 8>& a, const Array<T, 8>& b) {
  emulator::execute_amd<emulator::AmdUnit::kMfma, 32>(d, a, b);
}

template <class T>
void mfma_16x16x4(Array<T, 4>& d, const Array<T, 1>& a, const Array<T, 1>& b) {
  emulator::execute_amd<emulator::AmdUnit::kMfma, 4>(d, a, b);
}

}  // namespace tilegemm::arch
