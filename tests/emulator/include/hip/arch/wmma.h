#pragma once

#include "emulator/amd_matrix.h"

namespace tilegemm::arch {

template <class T>
void wmma_gfx11(Array<float, 8>& d, const Array<T, 16>& a, const Array<T, 16>& b) {
  emulator::execute_amd<emulator::AmdUnit::kWmmaGfx11, 16>(d, a, b);
}

template <class T>
void wmma_gfx12(Array<float, 8>& d, const Array<T, 8>& a, const Array<T, 8>& b) {
  emulator::execute_amd<emulator::AmdUnit::kWmmaGfx12, 16>(d, a, b);
}

}  // namespace tilegemm::arch
