// Turns a checked call into the back end's Problem, without touching a or b.
#pragma once

#include "torch/batching.h"
#include "torch/check.h"

namespace tilegemm::detail {

// For this thread, just now: by a guard of PyTorch's, as in matrix_exp, or by the environment.
bool tf32_is_ruled_out();
bool pytorch_uses_tf32();

// Makes inputs and numbers of the formula's arguments. Only block scales stay with the operands.
void fill_formula_slots(Call& call);

// The type in which a kernel writes a result: its own, or one that holds all of its values.
ScalarType written_type(const Call& call, const Outline& outline, size_t index);

class LoweredCall : public BatchedProblem {
 public:
  // The call has its slots, and is not empty. What the back end can't read is replaced in it by a
  // copy. The outputs have their written types. Both must outlive this.
  LoweredCall(Call& call, const Outline& outline, c10::ArrayRef<Tensor> outputs, at::Device device);

 private:
  void describe_product(const Call& call);
  void describe_term(Term& term, const Call::Operand& a, c10::ArrayRef<Call::Operand> b,
                     Axes result);
  void describe_epilogue(const Call& call, const Outline& outline, c10::ArrayRef<Tensor> outputs);

  std::vector<Term> tail_;
};

}  // namespace tilegemm::detail
