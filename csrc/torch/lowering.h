// Turns a checked call into the back end's Problem, without touching a or b.
#pragma once

#include "torch/batching.h"
#include "torch/checks.h"

namespace tilegemm::detail {

// For this thread, just now: by a guard of PyTorch's, as in matrix_exp, or by the environment.
bool tf32_is_ruled_out();
bool pytorch_uses_tf32();

ScalarType epilogue_type(const Outline& outline);

// Whether the grouped kernels can write a result, or read a bias, of this type.
bool is_groupable(ScalarType type, const Outline& outline);

// The product alone: its extents, operands, block scales and plan's arguments.
void describe_product(Problem& problem, const Call& call, const Outline& outline);

class LoweredCall : public BatchedProblem {
 public:
  // The result must not be empty. Meta outputs stand for new, aligned ones. `call` must outlive
  // this.
  LoweredCall(const Call& call, const Outline& outline, const Outputs& outputs);

 private:
  void describe_groups(const Call& call, const Outputs& outputs);

  // The call's own tensors, or copies that the back end can read.
  Tensor c_;
  Tensor bias_;
  Tensor a_scale_;
  Tensor b_scale_;
  Tensor offsets_;
};

}  // namespace tilegemm::detail
