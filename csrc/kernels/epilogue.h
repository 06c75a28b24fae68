// From sums to results, for every kernel family:
//   d = activation(alpha * a_scale * b_scale * sum + beta * c + bias)
//
// The formula is written once, over a Patch: the elements that one thread holds, which knows how to
// read and write them. Run is the portable Patch; the wgmma kernel brings its own.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/run.h"
#include "kernels/schedule.h"

namespace tilegemm::detail {

template <class Value>
TILEGEMM_DEVICE Value value_of(const Scalar& scalar) {
  using Real = typename RealPart<Value>::Type;
  if constexpr (kIsComplex<Value>) {
    return {Real(scalar.real), Real(scalar.imaginary)};
  } else if constexpr (std::is_integral_v<Value>) {
    return scalar.integer;
  } else {
    return Value(scalar.real);
  }
}

template <class Value, int kCount>
TILEGEMM_DEVICE void add_scaled(Array<Value, kCount>& values, Value factor,
                                const Array<Value, kCount>& terms) {
  TILEGEMM_UNROLL
  for (int i = 0; i < kCount; ++i) {
    // A complex product with 1 + 0i would turn an infinite part into NaN.
    if constexpr (kIsComplex<Value>) {
      if (factor == Value{1, 0}) {
        values[i] = values[i] + terms[i];
        continue;
      }
    }
    values[i] = multiply_add(factor, terms[i], values[i]);
  }
}

template <Types kTypes, class Value, class Patch>
TILEGEMM_DEVICE void finish_values(const Epilogue& epilogue, Patch& patch,
                                   Array<Value, Patch::kCount> values) {
  constexpr int kCount = Patch::kCount;
  const auto add = [&](Value factor, const Matrix& matrix) TILEGEMM_INLINE_LAMBDA {
    if constexpr (kTypes == Types::kAll) {
      add_scaled(values, factor, read_any<Value>(matrix, patch));
    } else {
      with_type<Value, kTypes>(matrix.type, [&](auto stored) {
        add_scaled(values, factor, patch.template read<decltype(stored), Value>(matrix));
      });
    }
  };

  if (!is_one(epilogue.alpha)) {
    const Value alpha = value_of<Value>(epilogue.alpha);
    TILEGEMM_UNROLL
    for (int i = 0; i < kCount; ++i) values[i] = multiply_add(alpha, values[i], Value{});
  }
  if constexpr (std::is_floating_point_v<Value>) {
    TILEGEMM_NO_UNROLL
    for (int side = 0; side < 2; ++side) {
      const Matrix& scale = side == 0 ? epilogue.a_scale : epilogue.b_scale;
      if (!scale.data) continue;
      const Array<float, kCount> factors = patch.read_scale(scale);
      TILEGEMM_UNROLL
      for (int i = 0; i < kCount; ++i) values[i] *= factors[i];
    }
  }
  if (epilogue.c.data) add(value_of<Value>(epilogue.beta), epilogue.c);
  if (epilogue.bias.data) {
    if constexpr (Patch::kHoldsBias) {
      patch.add_bias(epilogue.bias, values);
    } else {
      add(value_of<Value>({1, 0, 1}), epilogue.bias);
    }
  }

  // A loop, so that the two outputs share one copy of the store code.
  TILEGEMM_NO_UNROLL
  for (int output = epilogue.pre_activation.data ? 0 : 1; output < 2; ++output) {
    const Matrix& matrix = output == 0 ? epilogue.pre_activation : epilogue.d;
    if constexpr (!std::is_integral_v<Value>) {
      if (output == 1) apply(epilogue.activation, values);
    }
    if constexpr (kTypes == Types::kAll) {
      write_any(matrix, patch, values);
    } else {
      with_type<Value, kTypes>(matrix.type, [&](auto stored) {
        patch.template write<decltype(stored)>(matrix, values);
      });
    }
  }
}

template <Types kTypes = Types::kUsual, class Patch, class Sum>
TILEGEMM_DEVICE void finish(const Epilogue& epilogue, Patch patch,
                            const Array<Sum, Patch::kCount>& sums) {
  if constexpr (std::is_integral_v<Sum>) {
    if (epilogue.d.type != DType::kInt32) {
      return finish_values<kTypes>(epilogue, patch, convert_each<float>(sums));
    }
  }
  finish_values<kTypes>(epilogue, patch, sums);
}

// Writes the zeros of a blank work item.
template <class Sum, class Patch>
TILEGEMM_DEVICE void clear(const Epilogue& epilogue, Patch patch) {
  using Value = std::conditional_t<std::is_integral_v<Sum>, float, Sum>;
  TILEGEMM_NO_UNROLL
  for (int output = epilogue.pre_activation.data ? 0 : 1; output < 2; ++output) {
    const Matrix& matrix = output == 0 ? epilogue.pre_activation : epilogue.d;
    with_type<Value, Types::kUsual>(matrix.type, [&](auto stored) {
      patch.template write<decltype(stored)>(matrix, Array<Value, Patch::kCount>{});
    });
  }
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
    if (item.blank) {
      clear<Sum>(launch.epilogue, run);
      continue;
    }
    const Sum* source = staged + row * staged_stride + column;
    Array<Sum, kLength> sums;
    if (down) {
      TILEGEMM_UNROLL
      for (int i = 0; i < kLength; ++i) sums[i] = source[i * staged_stride];
    } else {
      sums = reinterpret_cast<const Vector<Sum, kLength>*>(source)->elements;
    }
    finish(launch.epilogue, run, sums);
  }
}

}  // namespace tilegemm::detail
