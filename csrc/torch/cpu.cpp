#include "torch/cpu.h"

#include <ATen/Context.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/atleast_2d.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "torch/transforms.h"

namespace tilegemm::detail {
namespace {

// float64 holds every int8 sum exactly. For float32 it escapes a lowered oneDNN precision.
ScalarType multiplied_type(const Call& call, ScalarType operand_type) {
  const bool lowered =
      at::globalContext().float32Precision(at::Float32Backend::MKLDNN, at::Float32Op::MATMUL) >
      at::Float32Precision::IEEE;
  const bool may_lower = operand_type == at::kFloat && call.precision == Precision::kTf32;
  const ScalarType type = wide_type(operand_type);
  const bool widen = operand_type == at::kChar || (type == at::kFloat && lowered && !may_lower);
  return widen ? at::kDouble : type;
}

// Evaluates a call whose tensors are all matrices or batches of them, transforms already applied.
void evaluate(const Call& call, const Outline& outline, const Outputs& outputs) {
  const bool integer = outline.result_type == at::kInt;
  const ScalarType type = integer ? at::kLong : wide_type(outline.operand_type);
  const auto scalar = [&](const at::Scalar& value) -> at::Scalar {
    if (integer) return static_cast<int32_t>(value.toLong());
    return c10::isComplexType(type) ? value : value.toComplexDouble().real();
  };
  Tensor sum = equals(call.alpha, 0) ? at::zeros(outputs.d.sizes(), call.a.options())
                                     : call.a.matmul(call.b);
  if (outline.operand_type == at::kChar) sum = sum.to(at::kLong).to(at::kInt);
  sum = sum.to(type);
  if (!equals(call.alpha, 1)) sum.mul_(scalar(call.alpha));
  if (call.a_scale.defined()) sum.mul_(call.a_scale);
  if (call.b_scale.defined()) sum.mul_(call.b_scale);
  if (call.c.defined()) {
    sum.add_(equals(call.beta, 1) ? call.c.to(type) : call.c.to(type).mul(scalar(call.beta)));
  }
  if (call.bias.defined()) sum.add_(call.bias.to(type));
  if (outputs.pre_activation.defined()) outputs.pre_activation.copy_(sum);
  // A copy that also converts would ignore the neg bit of gemm_'s c.
  outputs.d.copy_(apply_transform(call.activation, sum).to(outline.result_type));
}

template <class Function>
Outputs map_outputs(const Outputs& outputs, Function function) {
  return {function(outputs.d),
          outputs.pre_activation.defined() ? function(outputs.pre_activation) : Tensor()};
}

// ATen's summation order depends on shapes and alignment, so each row gets a call of its own, on
// fresh copies.
void evaluate_by_rows(const Call& call, const Outline& outline, const Outputs& outputs) {
  const int64_t rank = outputs.d.dim();
  Call part = call;
  if (rank == 2) part.b = call.b.clone(at::MemoryFormat::Contiguous);
  for (int64_t index = 0; index < outputs.d.size(0); ++index) {
    const auto take = [&](const Tensor& tensor) {
      if (!tensor.defined() || tensor.dim() < rank) return tensor;
      const int64_t position = tensor.size(0) == 1 ? 0 : index;
      return rank == 2 ? tensor.narrow(0, position, 1) : tensor.select(0, position);
    };
    for (Tensor Call::* member : {&Call::a, &Call::c, &Call::a_scale, &Call::b_scale}) {
      part.*member = take(call.*member);
    }
    if (rank == 2) {
      part.a = part.a.clone(at::MemoryFormat::Contiguous);
      evaluate(part, outline, map_outputs(outputs, take));
    } else {
      part.b = take(call.b);
      evaluate_by_rows(part, outline, map_outputs(outputs, take));
    }
  }
}

void evaluate_groups(const Call& call, const Outline& outline, const Outputs& outputs) {
  const bool cuts_rows = call.b.dim() == 3;
  const int64_t total = call.a.size(cuts_rows ? 0 : 1);
  const Tensor ends = materialized(call.offsets).to(at::kLong).contiguous();
  int64_t begin = 0;
  for (int64_t group = 0; group < ends.size(0); ++group) {
    const int64_t end = std::clamp(ends.const_data_ptr<int64_t>()[group], begin, total);
    const auto own_part = [&](const Tensor& d) {
      return cuts_rows ? d.slice(0, begin, end) : d[group];
    };
    const Call part{.a = call.a.slice(cuts_rows ? 0 : 1, begin, end),
                    .b = cuts_rows ? call.b[group] : call.b.slice(0, begin, end),
                    .bias = call.bias.defined() ? call.bias[group] : Tensor(),
                    .activation = call.activation};
    evaluate(part, outline, map_outputs(outputs, own_part));
    begin = end;
  }
  if (cuts_rows) map_outputs(outputs, [&](const Tensor& d) { return d.slice(0, begin).zero_(); });
}

}  // namespace

void run_with_aten(const Call& original, const Outline& outline, const Outputs& outputs) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const VectorAxes vectors{original.a.dim() == 1, original.b.dim() == 1};
  const ScalarType type = multiplied_type(original, outline.operand_type);

  // Under a dispatch mode, arithmetic inside a kernel would ignore the lazy bits.
  Call call = original;
  call.a = transformed_operand(call.a_transform, materialized(call.a)).to(type);
  call.b = transformed_operand(call.b_transform, materialized(call.b)).to(type);
  if (vectors.a) call.a = call.a.unsqueeze(0);
  if (vectors.b) call.b = call.b.unsqueeze(1);
  if (has_a_block_scales(original)) {
    const Tensor scales = materialized(std::exchange(call.a_scale, {}));
    call.a = call.a * spread_scales(at::atleast_2d(scales), call.a.size(-2), call.a.size(-1));
  }
  if (has_b_block_scales(original)) {
    const Tensor scales = materialized(std::exchange(call.b_scale, {}));
    call.b = call.b * spread_scales(scales, call.b.size(-2), call.b.size(-1));
  }
  if (call.c.defined() && !equals(call.beta, 0)) {
    const Tensor c = transformed_operand(call.c_transform, materialized(call.c));
    call.c = vectors.restore(c.expand(outputs.d.sizes()));
  } else {
    call.c = Tensor();
  }
  call.bias = materialized(call.bias);
  for (Tensor* scale : {&call.a_scale, &call.b_scale}) {
    *scale = materialized(*scale);
    if (scale->defined() && scale->numel() == 1) *scale = scale->squeeze();
  }

  const Outputs matrices =
      map_outputs(outputs, [&](const Tensor& d) { return vectors.restore(d); });
  if (call.grouped()) {
    evaluate_groups(call, outline, matrices);
  } else if (call.batch_invariant) {
    evaluate_by_rows(call, outline, matrices);
  } else {
    evaluate(call, outline, matrices);
  }
}

}  // namespace tilegemm::detail
