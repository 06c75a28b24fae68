#include "torch/lowering.h"

#include <ATen/Context.h>
#include <c10/util/env.h>

#include "torch/transforms.h"

namespace tilegemm::detail {
namespace {

Matrix describe(const Tensor& tensor, Axes axes, Transform transform = Transform::kNone) {
  if (!tensor.defined()) return {};
  Matrix matrix = matrix_of(tensor, *to_dtype(tensor.scalar_type()), axes);
  matrix.transform = transform;
  return matrix;
}

Scalar describe(const at::Scalar& scalar, bool integer_result) {
  const c10::complex<double> value = scalar.toComplexDouble();
  return {value.real(), value.imag(), integer_result ? static_cast<int32_t>(scalar.toLong()) : 0};
}

// c or bias as the back end reads it. That knows no bool or int64 and transforms no integer, and
// its grouped kernels read only types that are close to the epilogue's own.
Tensor readable(const Tensor& term, Transform& transform, const Call& call,
                const Outline& outline) {
  if (!term.defined()) return term;
  const ScalarType type = term.scalar_type();
  const bool as_it_is =
      call.grouped() ? is_groupable(type, outline) && !term.is_conj() && !term.is_neg()
                     : to_epilogue_dtype(type) &&
                           (transform == Transform::kNone || !c10::isIntegralType(type, true));
  if (as_it_is) return term;
  const Tensor value =
      transformed_operand(std::exchange(transform, Transform::kNone), materialized(term));
  return value.to(epilogue_type(outline));
}

Precision resolved_precision(const Call& call, const Outline& outline) {
  if (call.precision != Precision::kFull || outline.operand_type != at::kFloat) {
    return call.precision;
  }
  return pytorch_uses_tf32() ? Precision::kTf32 : Precision::kFull;
}

}  // namespace

bool tf32_is_ruled_out() {
  // NVIDIA's libraries read this themselves, whatever PyTorch asks of them.
  static const bool is_overridden =
      !at::Context::hasROCM() && c10::utils::get_env("NVIDIA_TF32_OVERRIDE") == "0";
  return is_overridden || at::NoTF32Guard::should_disable_tf32();
}

bool pytorch_uses_tf32() {
  return !tf32_is_ruled_out() &&
         at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
             at::Float32Precision::TF32;
}

ScalarType epilogue_type(const Outline& outline) {
  return outline.result_type == at::kInt ? at::kInt : wide_type(outline.operand_type);
}

bool is_groupable(ScalarType type, const Outline& outline) {
  const ScalarType own = epilogue_type(outline);
  return type == own || (own == at::kFloat && (type == at::kBFloat16 || type == at::kHalf));
}

void describe_product(Problem& problem, const Call& call, const Outline& outline) {
  const Axes result{call.a.dim() > 1, call.b.dim() > 1};
  problem.m = result.rows ? call.a.size(-2) : 1;
  problem.n = result.columns ? call.b.size(-1) : 1;
  problem.k = equals(call.alpha, 0) ? 0 : call.a.size(-1);
  problem.a = describe(call.a, {.rows = result.rows}, call.a_transform);
  problem.b = describe(call.b, {.columns = result.columns}, call.b_transform);
  if (has_a_block_scales(call)) problem.a_scales = {describe(call.a_scale, {})};
  if (has_b_block_scales(call)) {
    problem.b_scales = {transposed(describe(call.b_scale, {})),
                        call.b_scale.size(-1) < problem.n ? kScaleBlockBits : 0};
  }
  problem.type = *to_dtype(outline.operand_type);
  problem.precision = resolved_precision(call, outline);
  problem.batch_invariant = call.batch_invariant;
  problem.forced = call.tile;
}

LoweredCall::LoweredCall(const Call& call, const Outline& outline, const Outputs& outputs)
    : a_scale_(materialized(call.a_scale)),
      b_scale_(materialized(call.b_scale)),
      offsets_(materialized(call.offsets)) {
  describe_product(problem_, call, outline);
  const bool a_has_blocks = has_a_block_scales(call), b_has_blocks = has_b_block_scales(call);

  Transform c_transform = call.c_transform;
  Transform bias_transform = Transform::kNone;
  if (!equals(call.beta, 0)) c_ = readable(call.c, c_transform, call, outline);
  bias_ = readable(call.bias, bias_transform, call, outline);

  const Axes result{call.a.dim() > 1, call.b.dim() > 1};
  const bool integer_result = outline.result_type == at::kInt;
  auto& [activation, results, inputs, numbers] = problem_.epilogue;
  activation = call.activation;
  results[slot::kD] = describe(outputs.d, result);
  results[slot::kPreActivation] = describe(outputs.pre_activation, result);
  numbers[slot::kAlpha] = describe(call.alpha, integer_result);
  numbers[slot::kBeta] = describe(call.beta, integer_result);
  inputs[slot::kC] = describe(c_, result, c_transform);
  inputs[slot::kBias] = describe(bias_, {.rows = false});
  Matrix& a_scale = a_has_blocks ? problem_.a_scales.matrix : inputs[slot::kAScale];
  Matrix& b_scale = b_has_blocks ? problem_.b_scales.matrix : inputs[slot::kBScale];
  a_scale = describe(a_scale_, {});
  b_scale = b_has_blocks ? transposed(describe(b_scale_, {})) : describe(b_scale_, {});

  if (call.grouped()) {
    describe_groups(call, outputs);
  } else if (outputs.d.dim() > result.count()) {
    const Member members[] = {{&problem_.b, &call.b, {}, true},
                              {&b_scale, &b_scale_, {}, true},
                              {&problem_.a, &call.a},
                              {&a_scale, &a_scale_},
                              {&inputs[slot::kC], &c_, result},
                              {&results[slot::kD], &outputs.d, result},
                              {&results[slot::kPreActivation], &outputs.pre_activation, result}};
    describe_batch(outputs.d.sizes().slice(0, outputs.d.dim() - result.count()), members);
  }
}

void LoweredCall::describe_groups(const Call& call, const Outputs& outputs) {
  const Groups::Axis axis = call.b.dim() == 3 ? Groups::Axis::kRows : Groups::Axis::kDepth;
  problem_.groups = groups_of(offsets_, axis);
  problem_.b.inner_stride = stride_from_end(call.b, 2);
  Epilogue& epilogue = problem_.epilogue;
  epilogue.inputs[slot::kBias].inner_stride = stride_from_end(bias_, 1);
  epilogue.outputs[slot::kD].inner_stride = stride_from_end(outputs.d, 2);
  epilogue.outputs[slot::kPreActivation].inner_stride = stride_from_end(outputs.pre_activation, 2);
}

}  // namespace tilegemm::detail
