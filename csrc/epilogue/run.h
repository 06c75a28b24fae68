// A thread's access to a few neighbouring elements of any strided Matrix.
#pragma once

#include <cstdint>
#include <type_traits>

#include "epilogue/element_types.h"
#include "tile/transforms.h"

namespace tilegemm::detail {

template <class T, int kLength>
struct alignas(smaller<int>(16, sizeof(T) * (kLength & -kLength))) Vector {
  Array<T, kLength> elements;
};

// Up to kLength elements from (row, column) on, across a row or down a column. Each access is as
// wide as that matrix's strides and alignment allow. kWhole promises that one access takes it all.
template <int kLength>
struct Run {
  int64_t row = 0;
  int64_t column = 0;
  int count = kLength;  // At least 1.
  bool down = false;
  uint32_t outer = 0;
  uint32_t inner = 0;
  int64_t split_offset = 0;  // Added to the address of what is written.
  // Apart from `row` and `inner`, so that a few runs share most of their address.
  int rows_on = 0;
  uint32_t matrices_on = 0;

  template <class Stored, class Value, bool kWhole = false>
  TILEGEMM_DEVICE Array<Value, kLength> read(const Matrix& matrix) const {
    const Stored* source = first<Stored>(matrix);
    const int64_t step = down ? matrix.row_stride : matrix.column_stride;
    Array<Value, kLength> values;
    if (kWhole || is_whole(source, step)) {
      const Vector<Stored, kLength> vector =
          *reinterpret_cast<const Vector<Stored, kLength>*>(source);
      values = convert_each<Value>(vector.elements);
    } else {
      TILEGEMM_UNROLL
      for (int i = 0; i < kLength; ++i, source += i < count ? step : 0) {
        values[i] = convert<Value>(*source);
      }
    }
    return values;
  }

  template <class Stored, bool kWhole = false, class Value>
  TILEGEMM_DEVICE void write(const Matrix& matrix, const Array<Value, kLength>& values) const {
    Stored* target = first<Stored>(matrix) + split_offset;
    const int64_t step = down ? matrix.row_stride : matrix.column_stride;
    const Vector<Stored, kLength> vector{convert_each<Stored>(values)};
    if (kWhole || is_whole(target, step)) {
      *reinterpret_cast<Vector<Stored, kLength>*>(target) = vector;
    } else {
      TILEGEMM_UNROLL
      for (int i = 0; i < kLength; ++i) {
        if (i < count) target[i * step] = vector.elements[i];
      }
    }
  }

  template <class Stored>
  TILEGEMM_DEVICE Stored* first(const Matrix& matrix) const {
    return static_cast<Stored*>(matrix.data) + outer * matrix.outer_stride +
           inner * matrix.inner_stride + row * matrix.row_stride + column * matrix.column_stride +
           (rows_on * matrix.row_stride + matrices_on * matrix.inner_stride);
  }

  template <class Stored>
  TILEGEMM_DEVICE bool is_whole(const Matrix& matrix) const {
    return is_whole(first<Stored>(matrix), down ? matrix.row_stride : matrix.column_stride);
  }

 private:
  template <class Stored>
  TILEGEMM_DEVICE bool is_whole(const Stored* address, int64_t step) const {
    return kLength > 1 && step == 1 && count == kLength &&
           reinterpret_cast<uintptr_t>(address) % alignof(Vector<Stored, kLength>) == 0;
  }
};

template <class Value>
struct RealPart {
  using Type = Value;
};
template <class T>
struct RealPart<Complex<T>> {
  using Type = T;
};

// PyTorch's lazy negation and conjugation. Each is its own inverse, so stores use this too.
template <class Value, int kCount>
TILEGEMM_DEVICE void resolve_bits(const Matrix& matrix, Array<Value, kCount>& values) {
  TILEGEMM_UNROLL
  for (int i = 0; i < kCount; ++i) {
    if constexpr (std::is_integral_v<Value>) {
      if (matrix.negated) values[i] = Value(0u - uint32_t(values[i]));
    } else {
      if (matrix.negated) values[i] = -values[i];
      if (matrix.conjugated) values[i] = transforms::conj(values[i]);
    }
  }
}

// Rounds to the nearest Stored. The 8-bit types that have no infinity saturate.
template <class Stored, class Value>
TILEGEMM_DEVICE Value round_to(Value value) {
  if constexpr (std::is_same_v<Stored, int8_t>) {
    value = value > 127 ? 127 : value < -128 ? -128 : value;
  } else if constexpr (std::is_same_v<Stored, Float8E4M3>) {
    value = value > 448 ? 448 : value;
  }
  if constexpr (std::is_integral_v<Stored>) {
    return std::is_same_v<Value, float> ? Value(::rintf(value)) : Value(::rint(value));
  } else {
    return convert<Value>(convert<Stored>(value));
  }
}

// Reads a matrix of any type as the values that it stands for: bits and transform applied.
template <class Value, class Types = AllTypes, int kLength>
TILEGEMM_DEVICE Array<Value, kLength> read_any(const Matrix& matrix, const Run<kLength>& run) {
  if constexpr (kIsComplex<Value>) {
    if (!is_complex(matrix.type)) {
      return convert_each<Value>(read_any<typename RealPart<Value>::Type>(matrix, run));
    }
  }
  Array<Value, kLength> values = {};
  with_type<Value, Types>(matrix.type, [&](auto stored) {
    values = run.template read<decltype(stored), Value>(matrix);
  });
  resolve_bits(matrix, values);
  if constexpr (!std::is_integral_v<Value>) {
    if (matrix.transform != Transform::kNone) {
      apply(matrix.transform, values);
      with_type<Value, Types>(matrix.type, [&](auto stored) {
        TILEGEMM_UNROLL
        for (int i = 0; i < kLength; ++i) values[i] = round_to<decltype(stored)>(values[i]);
      });
    }
  }
  return values;
}

template <class Value, int kLength>
TILEGEMM_DEVICE void write_any(const Matrix& matrix, const Run<kLength>& run,
                               Array<Value, kLength> values) {
  if constexpr (std::is_floating_point_v<Value>) {
    if (is_complex(matrix.type))
      return write_any(matrix, run, convert_each<Complex<Value>>(values));
  }
  resolve_bits(matrix, values);
  with_type<Value, AllTypes>(
      matrix.type, [&](auto stored) { run.template write<decltype(stored)>(matrix, values); });
}

}  // namespace tilegemm::detail
