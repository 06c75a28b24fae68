// The formula for the portable kernels: on one Run, or on a tile staged in shared memory.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/formula.h"
#include "kernels/run.h"
#include "kernels/schedule.h"

namespace tilegemm::detail {

// The formula's Patch for a Run.
template <Types kTypes, int kLength>
struct RunPatch {
  const Run<kLength>& run;

  static TILEGEMM_DEVICE int needed_values() { return kLength; }

  template <class Value>
  TILEGEMM_DEVICE void scale(Array<Value, kLength>& values, const Matrix& scale) const {
    const auto factors = run.template read<float, Value>(scale);
    TILEGEMM_UNROLL
    for (int i = 0; i < kLength; ++i) values[i] = multiply_add(factors[i], values[i], Value{});
  }

  template <class Value>
  TILEGEMM_DEVICE void add_c(Array<Value, kLength>& values, Value beta, const Matrix& c) const {
    Array<Value, kLength> terms;
    if constexpr (kTypes == Types::kAll) {
      terms = read_any<Value>(c, run);
    } else {
      with_type<Value, kTypes>(c.type, [&](auto stored) TILEGEMM_INLINE_LAMBDA {
        terms = run.template read<decltype(stored), Value>(c);
      });
    }
    TILEGEMM_UNROLL
    for (int i = 0; i < kLength; ++i) {
      // A complex product with 1 + 0i would turn an infinite part into NaN.
      if constexpr (kIsComplex<Value>) {
        if (beta == Value{1, 0}) {
          values[i] = values[i] + terms[i];
          continue;
        }
      }
      values[i] = multiply_add(beta, terms[i], values[i]);
    }
  }

  template <class Value>
  TILEGEMM_DEVICE void add_bias(Array<Value, kLength>& values, const Matrix& bias) const {
    add_c(values, convert<Value>(1), bias);
  }

  template <class Value>
  TILEGEMM_DEVICE void store(const Array<Value, kLength>& values, const Matrix& matrix) const {
    if constexpr (kTypes == Types::kAll) {
      write_any(matrix, run, values);
    } else {
      with_type<Value, kTypes>(matrix.type, [&](auto stored) TILEGEMM_INLINE_LAMBDA {
        run.template write<decltype(stored)>(matrix, values);
      });
    }
  }
};

template <Types kTypes = Types::kUsual, class Sum, int kLength>
TILEGEMM_DEVICE void finish(const Epilogue& epilogue, const Run<kLength>& run,
                            Array<Sum, kLength> sums, bool blank = false) {
  const RunPatch<kTypes, kLength> patch{run};
  if constexpr (std::is_integral_v<Sum>) {
    if (epilogue.d.type != DType::kInt32) {
      Array<float, kLength> values = convert_each<float>(sums);
      return apply_formula(epilogue, patch, blank, values);
    }
  }
  apply_formula(epilogue, patch, blank, sums);
}

// Finishes kRows rows of a work item, from its row `first_row` on, whose sums the kernel has staged
// row-major in shared memory.
template <int kRows, int kColumns, int kThreads, class Sum>
TILEGEMM_DEVICE void finish_staged(const Launch& launch, const WorkItem& item, int first_row,
                                   const Sum* staged, int staged_stride, int thread) {
  constexpr int kWidest = sizeof(Sum) <= 4 ? 8 : 2;
  constexpr int kLength = smaller(kWidest, smaller(kRows & -kRows, kColumns & -kColumns));
  const Matrix& d = launch.epilogue.d;

  // Runs lie along d's lines where they can be stored whole. Elsewhere they lie across them, and
  // neighbouring lanes then store neighbouring elements.
  const bool column_major = is_column_major(d);
  const bool down = column_major == has_aligned_lines(d);
  const int runs_per_row = down ? kColumns : kColumns / kLength;

  TILEGEMM_NO_UNROLL
  for (int index = thread; index < kRows * kColumns / kLength; index += kThreads) {
    int row, column;
    if (column_major && !down) {
      row = index % kRows, column = index / kRows * kLength;
    } else {
      row = down ? index / kColumns * kLength : index / (kColumns / kLength);
      column = index % runs_per_row * (down ? 1 : kLength);
    }
    const int rows_left = item.rows - first_row - row, columns_left = item.columns - column;
    if (rows_left <= 0 || columns_left <= 0) continue;

    const Run<kLength> run{.row = item.row + first_row + row,
                           .column = item.column + column,
                           .count = smaller(kLength, down ? rows_left : columns_left),
                           .down = down,
                           .outer = item.outer,
                           .inner = item.inner,
                           .split_offset = item.split * launch.split_stride};
    const Sum* source = staged + row * staged_stride + column;
    Array<Sum, kLength> sums;
    if (down) {
      TILEGEMM_UNROLL
      for (int i = 0; i < kLength; ++i) sums[i] = source[i * staged_stride];
    } else {
      sums = reinterpret_cast<const Vector<Sum, kLength>*>(source)->elements;
    }
    finish(launch.epilogue, run, sums, item.blank);
  }
}

}  // namespace tilegemm::detail
