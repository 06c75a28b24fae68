// What every matrix instruction does, given where its lanes keep their elements.
#pragma once

#include <cstdint>
#include <type_traits>

#include "emulator/block.h"
#include "tile/numeric.h"

namespace tilegemm::emulator {

struct At {
  int row;
  int column;
};

// `Instruction` has kM, kN, kK; a(lane, element), b(...) and d(...), which give an element's place
// in A (M x K), B (K x N) and D (M x N); input(value), the value that is multiplied; and
// output(exact sum), the value that is kept. Lanes that repeat an element must agree on it.
template <class Instruction, class D, class A, class B>
struct MatrixOperands {
  using Wide = std::conditional_t<std::is_integral_v<typename D::Element>, int64_t, double>;
  static constexpr int kM = Instruction::kM, kN = Instruction::kN, kK = Instruction::kK;

  D& d;
  const A& a;
  const B& b;

  // The kernel's own accesses to these registers are checked, so this hot loop need not be.
  __attribute__((no_sanitize("address", "undefined"), flatten)) static void execute(
      Lanes<MatrixOperands> lanes) {
    Wide whole_a[kM][kK], whole_b[kK][kN], sums[kM][kN];
    for (int lane = 0; lane < arch::kWaveSize; ++lane) {
      const MatrixOperands& mine = lanes(lane);
      const auto put = [&](Wide& slot, Wide value, int copies) {
        const bool repeat = lane >= arch::kWaveSize / copies;
        if (repeat && slot != value && value == value)
          fault("lanes disagree on a repeated operand");
        slot = value;
      };
      for (int e = 0; e < A::kSize; ++e) {
        const At at = Instruction::a(lane, e);
        put(whole_a[at.row][at.column], Instruction::input(mine.a.values[e]),
            arch::kWaveSize * A::kSize / (kM * kK));
      }
      for (int e = 0; e < B::kSize; ++e) {
        const At at = Instruction::b(lane, e);
        put(whole_b[at.row][at.column], Instruction::input(mine.b.values[e]),
            arch::kWaveSize * B::kSize / (kK * kN));
      }
      for (int e = 0; e < D::kSize; ++e) {
        const At at = Instruction::d(lane, e);
        sums[at.row][at.column] = mine.d.values[e];
      }
    }
    for (int m = 0; m < kM; ++m) {
      for (int k = 0; k < kK; ++k) {
        for (int n = 0; n < kN; ++n) sums[m][n] += whole_a[m][k] * whole_b[k][n];
      }
    }
    for (int lane = 0; lane < arch::kWaveSize; ++lane) {
      for (int e = 0; e < D::kSize; ++e) {
        const At at = Instruction::d(lane, e);
        lanes(lane).d.values[e] = Instruction::output(sums[at.row][at.column]);
      }
    }
  }
};

// d += a * b, on each lane's Arrays.
template <class Instruction, class D, class A, class B>
void multiply_matrices(D& d, const A& a, const B& b) {
  using Operands = MatrixOperands<Instruction, D, A, B>;
  Operands operands{d, a, b};
  across_wave<Operands::execute>(operands);
}

}  // namespace tilegemm::emulator
