// Views of one slice of a problem, and of the scratch.
#pragma once

#include "plan/plan.h"

namespace tilegemm::detail {

// Where a slice starts has the same five coordinates as its size.
using Corner = Slice;

inline Matrix moved(Matrix matrix, int64_t elements) {
  if (matrix.data) matrix.data = static_cast<char*>(matrix.data) + elements * size_of(matrix.type);
  return matrix;
}

inline Matrix moved(const Matrix& matrix, const Corner& at, int64_t row, int64_t column) {
  return moved(matrix, at.outer * matrix.outer_stride + at.inner * matrix.inner_stride +
                           row * matrix.row_stride + column * matrix.column_stride);
}

inline BlockScales moved(const BlockScales& scales, const Corner& at, int64_t line) {
  return {moved(scales.matrix, at, line >> scales.line_bits, at.k / kScaleBlock), scales.line_bits};
}

// A term's a, from its row `at.m` on, and one of its b, from its column `at.n` on.
// After a swap a may be the weight, whose codes then run along K.
inline Operand slice_of_a(const Operand& a, const Corner& at) {
  Operand slice{moved(a.matrix, at, at.m, a.encoded ? at.k / 2 : at.k), moved(a.scales, at, at.m),
                a.encoded};
  GroupScales& scales = slice.encoded.scales;
  scales.matrix = moved(scales.matrix, at, at.m, at.k >> scales.group_bits);
  return slice;
}

inline Operand slice_of_b(const Operand& b, const Corner& at) {
  if (!b.encoded) return {moved(b.matrix, at, at.k, at.n), moved(b.scales, at, at.n)};
  const bool along_k = b.encoded.major == Major::kK;
  Operand slice{moved(b.matrix, at, at.k >> along_k, at.n >> !along_k), {}, b.encoded};
  GroupScales& scales = slice.encoded.scales;
  scales.matrix =
      moved(scales.matrix, at, along_k ? at.n : at.k, (along_k ? at.k : at.n) >> scales.group_bits);
  return slice;
}

// A complex matrix with contiguous rows, as the real one that has twice the columns.
inline Matrix side_by_side(const Matrix& matrix) {
  return {.data = matrix.data,
          .row_stride = 2 * matrix.row_stride,
          .column_stride = 1,
          .outer_stride = 2 * matrix.outer_stride,
          .inner_stride = 2 * matrix.inner_stride,
          .type = real_type(matrix.type)};
}

// A row-major view of a buffer, which broadcasts over the batch wherever `like` does.
inline Matrix view(char* scratch, const Buffer& buffer, DType type, const Matrix& like) {
  return {.data = scratch + buffer.offset,
          .row_stride = buffer.line_stride,
          .column_stride = 1,
          .outer_stride = like.outer_stride ? buffer.outer_stride : 0,
          .inner_stride = like.inner_stride ? buffer.inner_stride : 0,
          .type = type};
}

// The same, with a matrix for each of a batch.
inline Matrix view(char* scratch, const Buffer& buffer, DType type, const Batch& batch) {
  return view(scratch, buffer, type,
              Matrix{.outer_stride = batch.outer > 1, .inner_stride = batch.inner > 1});
}

}  // namespace tilegemm::detail
