// The named transforms and their derivatives, as ATen expressions.
#pragma once

#include "torch/call.h"

namespace tilegemm::detail {

// float32 for narrower types, else the type itself.
ScalarType wide_type(ScalarType type);

// A copy without conj and neg bits, if the tensor has any.
inline Tensor materialized(const Tensor& tensor) {
  return tensor.is_conj() || tensor.is_neg() ? tensor.resolve_conj().resolve_neg() : tensor;
}

// Like Tensor::to, but takes the real part where `type` is real.
Tensor convert(const Tensor& tensor, ScalarType type);

// In x's type, which the caller has widened.
Tensor apply_transform(Transform transform, const Tensor& x);

// The transform of a stored tensor: computed wide, and rounded to the tensor's own type.
// Types with no infinity saturate.
Tensor transformed_operand(Transform transform, const Tensor& x);

// The transform's derivative at x times a tangent, or its adjoint times a gradient; computed wide.
Tensor push_forward(Transform transform, const Tensor& x, const Tensor& tangent);
Tensor pull_back(Transform transform, const Tensor& x, const Tensor& gradient);

// Block scales as factors that broadcast to a matrix of these sizes.
Tensor spread_scales(Tensor scales, int64_t rows, int64_t columns);

}  // namespace tilegemm::detail
