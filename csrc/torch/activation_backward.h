// The built-in program that takes an activation's derivative and the bias gradient in one pass.
#pragma once

#include "torch/call.h"

namespace tilegemm::detail {

struct ActivationGradients {
  Tensor pre_activation;
  Tensor column_sums;  // Defined if a type was asked for.
};

// Runs outside the dispatcher, so it declines whenever something would record or trace the
// computation, as well as for types and activations that the kernel lacks.
std::optional<ActivationGradients> try_activation_backward(Transform activation,
                                                           const Tensor& point,
                                                           const Tensor& gradient,
                                                           std::optional<ScalarType> sums_type);

}  // namespace tilegemm::detail
