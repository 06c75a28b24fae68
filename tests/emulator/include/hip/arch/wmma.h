#pragma once

#include "emulator/amd_matrix.h"

namespace tilegemm::arch {

template <class Sum, class A, class B, int kValues>
void wmma(Array<Sum, 8>& d, const Array<A, kValues>& a, const Array<B, kValues>& b) {
  using emulator::AmdUnit;
  emulator::execute_amd<kValues == 16 ? AmdUnit::kWmmaGfx11 : AmdUnit::kWmmaGfx12, 16>(d, a, b);
}

}  // namespace tilegemm::arch
