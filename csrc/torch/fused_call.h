// A call of a program: its arguments, what they may be, and the Problem that it becomes.
#pragma once

#include "torch/batching.h"
#include "torch/checks.h"
#include "torch/programs.h"

namespace tilegemm::detail {

using Tensors = c10::SmallVector<Tensor, kOutputSlots>;

// AOTInductor passes None for an empty list.
inline c10::ArrayRef<c10::IValue> elements_of(const c10::IValue& list) {
  return list.isNone() ? c10::ArrayRef<c10::IValue>() : list.toListRef();
}

struct FusedCall {
  static constexpr int kArguments = 12;

  // `first` points at `a`. The stack must outlive this.
  explicit FusedCall(const c10::IValue* first);

  at::Device device() const;
  bool has_product() const { return product.a.defined(); }

  const Program& program;
  Call product;  // With no product, only its offsets and the plan's arguments.
  Tensor second_b;
  Tensor second_b_scale;
  c10::ArrayRef<c10::IValue> inputs;
  c10::ArrayRef<c10::IValue> numbers;
};

// The outline is the product's. Raises an error that names the first wrong argument.
Outline check(const FusedCall& call);

// For outputs that the caller brings. The second needs addresses.
void check_outputs(const FusedCall& call, const Outline& outline, const Tensors& outputs,
                   const Tensor& scales = {});
void check_output_memory(const FusedCall& call, const Tensors& outputs);

at::SymDimVector result_shape(const FusedCall& call, const Outline& outline, size_t result);

// The type in which a kernel writes a result: its own, or one that holds all of its values.
ScalarType written_type(const FusedCall& call, size_t result);

class LoweredProgram : public BatchedProblem {
 public:
  // The product must not be empty. The outputs have their written types, or the first few are
  // e4m3, and `scales` has a matrix for each of those.
  LoweredProgram(const FusedCall& call, const Outline& outline, const Tensors& outputs,
                 bool fills_rest, const Tensor& scales = {});

 private:
  // The call's own tensors, or copies that the back end can read.
  Call product_;
  Tensor second_b_;
  Tensor second_b_scale_;
  c10::SmallVector<Tensor, kInputSlots> inputs_;
};

}  // namespace tilegemm::detail
