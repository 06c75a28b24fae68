#pragma once

#include <cstdint>

#include "emulator/block.h"
#include "tile/numeric.h"

namespace tilegemm::arch {

template <int kMatrices, bool kTranspose>
struct Ldmatrix {
  const uint16_t* row;
  Array<uint32_t, kMatrices> result;

  __attribute__((no_sanitize("address", "undefined"), flatten)) static void execute(
      emulator::Lanes<Ldmatrix> lanes) {
    for (int matrix = 0; matrix < kMatrices; ++matrix) {
      const uint16_t* rows[8];
      for (int i = 0; i < 8; ++i) rows[i] = lanes(8 * matrix + i).row;
      for (int lane = 0; lane < 32; ++lane) {
        const int i = lane / 4, j = lane % 4 * 2;
        const uint32_t low = kTranspose ? rows[j][i] : rows[i][j];
        const uint32_t high = kTranspose ? rows[j + 1][i] : rows[i][j + 1];
        lanes(lane).result.values[matrix] = low | high << 16;
      }
    }
  }
};

template <int kMatrices, bool kTranspose>
Array<uint32_t, kMatrices> ldmatrix(const void* row) {
  emulator::require_access(row, 16, 16, true);
  Ldmatrix<kMatrices, kTranspose> operands{static_cast<const uint16_t*>(row), {}};
  emulator::across_wave<Ldmatrix<kMatrices, kTranspose>::execute>(operands);
  return operands.result;
}

}  // namespace tilegemm::arch
