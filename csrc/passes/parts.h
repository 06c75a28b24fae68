// Reads a complex operand as the real matrix that stands for it.
#pragma once

#include "epilogue/run.h"
#include "passes/passes.h"

namespace tilegemm::detail {

// The run lies across a row of the real matrix, from an even column on.
template <class Real, int kLength>
TILEGEMM_DEVICE Array<Real, kLength> read_parts(const Matrix& matrix, Parts parts,
                                                const Run<kLength>& run) {
  const bool is_in_blocks = parts == Parts::kBlocks;
  const Run<kLength / 2> pairs{.row = is_in_blocks ? run.row / 2 : run.row,
                               .column = run.column / 2,
                               .count = (run.count + 1) / 2,
                               .outer = run.outer,
                               .inner = run.inner};
  auto numbers = pairs.template read<Complex<Real>, Complex<Real>>(matrix);
  resolve_bits(matrix, numbers);
  apply(matrix.transform, numbers);
  const bool is_turned = is_in_blocks && run.row % 2;
  Array<Real, kLength> values;
  TILEGEMM_UNROLL
  for (int i = 0; i < kLength / 2; ++i) {
    values[2 * i] = is_turned ? -numbers[i].imaginary : numbers[i].real;
    values[2 * i + 1] = is_turned ? numbers[i].real : numbers[i].imaginary;
  }
  return values;
}

}  // namespace tilegemm::detail
