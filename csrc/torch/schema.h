// The ops that take a Call. A schema is only a reader: each argument's name says what it fills in.
//
// Every kernel of the binding is boxed. Calls from Python arrive boxed anyway, and so one function
// for each dispatch key serves all the schemas.
#pragma once

#include <array>

#include "torch/call.h"

namespace tilegemm::detail {

class Schema {
 public:
  explicit Schema(const char* text);

  // Takes the arguments on top of the stack, and leaves them there.
  Call read(const Stack& stack) const;

  const char* const text;
  size_t argument_count = 0;

 private:
  std::array<void (*)(Call&, const c10::IValue&), 28> readers_;
};

#define TILEGEMM_FORMULA_ARGUMENTS                                           \
  "Scalar alpha=1, Scalar beta=1, Tensor? bias=None, Tensor? a_scale=None, " \
  "Tensor? b_scale=None, *, str? activation=None, str? a_transform=None, "   \
  "str? b_transform=None, str? c_transform=None, "

#define TILEGEMM_PLAN_ARGUMENTS "str? precision=None, bool batch_invariant=False, str? tile=None"

#define TILEGEMM_GEMM_ARGUMENTS                 \
  "Tensor? c=None, " TILEGEMM_FORMULA_ARGUMENTS \
  "ScalarType? out_dtype=None, " TILEGEMM_PLAN_ARGUMENTS

#define TILEGEMM_GROUPED_ARGUMENTS                                                   \
  "Tensor a, Tensor b, Tensor offsets, Tensor? bias=None, *, str? activation=None, " \
  "ScalarType? out_dtype=None, " TILEGEMM_PLAN_ARGUMENTS

// A program travels as its text, so an exported graph needs no registry. The scales are block
// scales: any other is one of the program's inputs.
#define TILEGEMM_FUSED_ARGUMENTS                                                    \
  "Tensor? a, Tensor[] b, str program, Tensor[] inputs, Scalar[] numbers, Tensor? " \
  "offsets=None, " TILEGEMM_PLAN_ARGUMENTS                                          \
  ", Tensor? a_scale=None, Tensor? b_scale=None, Tensor? second_b_scale=None"

// `terms` has a and each b, for each term of a sum after the first. `encodings` has an entry for
// each b, and `decoding` the further tensors of those that are 4-bit weights.
#define TILEGEMM_TERM_ARGUMENTS "Tensor[]? terms=None, str? encodings=None, Tensor[]? decoding=None"

// Exported programs name these, so an op may only gain arguments, with defaults, at its end.
inline const Schema kGemm("gemm(Tensor a, Tensor b, " TILEGEMM_GEMM_ARGUMENTS ") -> Tensor");
inline const Schema kGemmInPlace(
    "gemm_(Tensor(a!) c, Tensor a, Tensor b, " TILEGEMM_FORMULA_ARGUMENTS TILEGEMM_PLAN_ARGUMENTS
    ") -> ()");
inline const Schema kGrouped("grouped_gemm(" TILEGEMM_GROUPED_ARGUMENTS ") -> Tensor");
inline const Schema kGemmWithPreActivation(
    "_gemm_with_pre_activation(Tensor a, Tensor b, " TILEGEMM_GEMM_ARGUMENTS
    ") -> (Tensor, Tensor)");
inline const Schema kGroupedWithPreActivation(
    "_grouped_gemm_with_pre_activation(" TILEGEMM_GROUPED_ARGUMENTS ") -> (Tensor, Tensor)");
inline const Schema kFused("_fused_gemm(" TILEGEMM_FUSED_ARGUMENTS ", " TILEGEMM_TERM_ARGUMENTS
                           ") -> Tensor[]");
// A full output may be the very same view as a full input.
inline const Schema kFusedInto("_fused_gemm_into(Tensor(a!)[] outputs, " TILEGEMM_FUSED_ARGUMENTS
                               ", bool fills_rest=True, " TILEGEMM_TERM_ARGUMENTS ") -> ()");
// The formula for a 4-bit b, dense or grouped. It has no gradient.
inline const Schema kEncodedGemm(
    "_encoded_gemm(Tensor a, Tensor b, str encodings, Tensor[] decoding, Tensor? "
    "offsets=None, " TILEGEMM_GEMM_ARGUMENTS ") -> Tensor");

// With blocks of 1 x 128. It does nothing, and returns false, unless the product's kernel can.
inline const Schema kFusedQuantized(
    "_fused_gemm_quantized(Tensor(a!)[] outputs, Tensor(b!) scales, " TILEGEMM_FUSED_ARGUMENTS
    ") -> bool");
// The plan of any of those calls, or all that are worth timing. Meta tensors stand for `device`'s.
inline const Schema kPlans(
    "_plans(Device device, bool candidates, Tensor? a, Tensor[] b, " TILEGEMM_GEMM_ARGUMENTS
    ", Tensor? offsets=None, str? program=None, Tensor[]? inputs=None, Scalar[]? numbers=None, "
    "Tensor? second_b_scale=None, " TILEGEMM_TERM_ARGUMENTS ") -> Any[]");

c10::OperatorHandle find_operator(const char* name);

// gemm or grouped_gemm, or its private twin that also returns the pre-activation.
const c10::OperatorHandle& operator_of(const Call& call, bool with_pre_activation);

// Calls the formula from the top of the dispatcher, so that autograd and tracing see it.
Tensor dispatch(const Call& call);

Precision read_precision(const c10::IValue& name);
c10::IValue boxed(Precision precision);
c10::IValue boxed(Transform transform);
inline c10::IValue boxed(const Tensor& tensor) { return tensor.defined() ? tensor : c10::IValue(); }

// AOTInductor passes None for an empty list.
inline c10::ArrayRef<c10::IValue> elements_of(const c10::IValue& list) {
  return list.isNone() ? c10::ArrayRef<c10::IValue>() : list.toListRef();
}

}  // namespace tilegemm::detail
