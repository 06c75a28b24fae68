// What the host needs to know about an Epilogue that holds gemm's formula.
#pragma once

#include <initializer_list>

#include "epilogue/slots.h"

namespace tilegemm::detail {

// d = sum
inline Epilogue storing_in(const Matrix& d) {
  return {.outputs = {d}, .numbers = {{1, 0, 1}, {1, 0, 1}}};
}

constexpr bool has_factors(const Epilogue& epilogue) {
  return !is_one(epilogue.numbers[slot::kAlpha]) || epilogue.inputs[slot::kAScale].data ||
         epilogue.inputs[slot::kBScale].data;
}

constexpr bool ends_with_bias(const Epilogue& epilogue) {
  return !epilogue.inputs[slot::kC].data && !epilogue.outputs[slot::kPreActivation].data &&
         epilogue.activation == Transform::kNone;
}

// Whether d = sum + bias is all that there is to do, with or without the bias.
constexpr bool only_rounds(const Epilogue& epilogue) {
  return !has_factors(epilogue) && ends_with_bias(epilogue);
}

// Whether a GEMM kernel can run this formula itself, on sums of type `sum`. If not, it stores the
// sums, and the reduce kernel finishes them.
constexpr bool is_usual(const Epilogue& epilogue, DType sum) {
  const bool in_float32 =
      sum == DType::kFloat32 || (sum == DType::kInt32 && epilogue.outputs[slot::kD].type != sum);
  for (const Matrix* matrix : {&epilogue.outputs[slot::kD], &epilogue.outputs[slot::kPreActivation],
                               &epilogue.inputs[slot::kC], &epilogue.inputs[slot::kBias]}) {
    const DType type = matrix->type;
    const bool known = in_float32 ? type == DType::kFloat32 || size_of(type) == 2 : type == sum;
    if (matrix->data && !(known && is_resolved(*matrix))) return false;
  }
  return true;
}

// See Launch::rounding_run.
inline int rounding_run(const Epilogue& epilogue, DType sum, int64_t n) {
  const Matrix& d = epilogue.outputs[slot::kD];
  const bool converts_integers = sum == DType::kInt32 && d.type != sum;
  const bool rounds = only_rounds(epilogue) && epilogue.inputs[slot::kBias].row_stride == 0;
  return rounds && !converts_integers ? whole_run(d, n) : 0;
}

// Calls visit(matrix) for each slot that is in use.
template <class SomeEpilogue, class Visit>
void for_each_matrix(SomeEpilogue& epilogue, Visit visit) {
  for (auto& matrix : epilogue.outputs) {
    if (matrix.data) visit(matrix);
  }
  for (auto& matrix : epilogue.inputs) {
    if (matrix.data) visit(matrix);
  }
}

}  // namespace tilegemm::detail
