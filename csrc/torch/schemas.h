// gemm's arguments, which several ops share. read_call() follows their order.
#pragma once

#define TILEGEMM_SHARED_ARGUMENTS                                            \
  "Scalar alpha=1, Scalar beta=1, Tensor? bias=None, Tensor? a_scale=None, " \
  "Tensor? b_scale=None, *, str? activation=None, str? a_transform=None, "   \
  "str? b_transform=None, str? c_transform=None, "

#define TILEGEMM_PLAN_ARGUMENTS "str? precision=None, bool batch_invariant=False, str? tile=None"

#define TILEGEMM_GEMM_ARGUMENTS                                     \
  "(Tensor a, Tensor b, Tensor? c=None, " TILEGEMM_SHARED_ARGUMENTS \
  "ScalarType? out_dtype=None, " TILEGEMM_PLAN_ARGUMENTS ")"

#define TILEGEMM_IN_PLACE_ARGUMENTS \
  "(Tensor(a!) c, Tensor a, Tensor b, " TILEGEMM_SHARED_ARGUMENTS TILEGEMM_PLAN_ARGUMENTS ")"

#define TILEGEMM_GROUPED_ARGUMENTS                                                    \
  "(Tensor a, Tensor b, Tensor offsets, Tensor? bias=None, *, str? activation=None, " \
  "ScalarType? out_dtype=None, " TILEGEMM_PLAN_ARGUMENTS ")"

// FusedCall follows their order. `b` has a tensor for each product, and with none `a` is None.
// The scales are block scales: any other is one of the program's inputs.
#define TILEGEMM_FUSED_ARGUMENTS                                                    \
  "Tensor? a, Tensor[] b, str program, Tensor[] inputs, Scalar[] numbers, Tensor? " \
  "offsets=None, " TILEGEMM_PLAN_ARGUMENTS                                          \
  ", Tensor? a_scale=None, Tensor? b_scale=None, Tensor? second_b_scale=None"
