#pragma once

#include "emulator/amd_matrix.h"

namespace tilegemm::arch {

template <class Sum, class A, class B, int kValues>
void mfma(Array<Sum, 4>& d, const Array<A, kValues>& a, const Array<B, kValues>& b) {
  emulator::execute_amd<emulator::AmdUnit::kMfma, 4 * kValues>(d, a, b);
}

}  // namespace tilegemm::arch
