// The arguments of any of our ops, and their way on and off the dispatcher's stack.
//
// Every kernel of the binding is boxed. Calls from Python arrive boxed anyway, and so one function
// per dispatch key serves all the schemas.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/stack.h>

#include <optional>
#include <string>

#include "plan/problem.h"

namespace tilegemm::detail {

using at::ScalarType;
using at::Tensor;
using torch::jit::Stack;

enum class Schema { kGemm, kInPlace, kGrouped };

// An absent tensor is undefined.
struct Call {
  Tensor a{};
  Tensor b{};
  Tensor c{};
  Tensor bias{};
  Tensor a_scale{};
  Tensor b_scale{};
  Tensor offsets{};
  at::Scalar alpha = 1;
  at::Scalar beta = 1;
  Transform activation = Transform::kNone;
  Transform a_transform = Transform::kNone;
  Transform b_transform = Transform::kNone;
  Transform c_transform = Transform::kNone;
  std::optional<ScalarType> out_dtype{};
  Precision precision = Precision::kFull;  // kFull stands for None.
  bool batch_invariant = false;
  std::string tile{};
  bool is_fused = false;  // It is the product of a fused_gemm.

  bool grouped() const { return offsets.defined(); }
  const char* name() const { return is_fused ? "fused_gemm" : grouped() ? "grouped_gemm" : "gemm"; }
};

struct Outputs {
  Tensor d{};
  Tensor pre_activation{};
};

// Reads the arguments on top of the stack, and leaves them there.
Call read_call(Schema schema, const Stack& stack);
int argument_count(Schema schema);
// The three that most schemas end in: precision, batch_invariant and tile.
void read_plan_arguments(Call& call, const c10::IValue* first);

// gemm or grouped_gemm, or its private twin that also returns the pre-activation.
const c10::OperatorHandle& operator_of(const Call& call, bool with_pre_activation);

// Makes the call from the top of the dispatcher, so that autograd and tracing see it.
Tensor dispatch(const Call& call);

const char* name_of(Transform transform);
bool takes_complex(Transform transform);

inline bool equals(const at::Scalar& scalar, double value) {
  return scalar.toComplexDouble() == c10::complex<double>(value);
}

inline bool has_imaginary_part(const at::Scalar& scalar) {
  return scalar.isComplex() && scalar.toComplexDouble().imag() != 0;
}

// Vector operands are one-row and one-column matrices whose extra axes the result lacks.
struct VectorAxes {
  bool a = false;
  bool b = false;

  Tensor restore(Tensor result) const {
    if (b) result = result.unsqueeze(-1);
    return a ? result.unsqueeze(-2) : result;
  }

  Tensor remove(Tensor matrix) const {
    if (a) matrix = matrix.squeeze(-2);
    return b ? matrix.squeeze(-1) : matrix;
  }
};

}  // namespace tilegemm::detail
