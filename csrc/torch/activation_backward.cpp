#include "torch/activation_backward.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/empty.h>

#include "torch/backends.h"
#include "torch/checks.h"

namespace tilegemm::detail {
namespace {

const ProgramHandle kActivationGradient{.products = 0, .reductions = {{}, {Reducer::kSum, true}}};

// The others are too cheap to gain from it.
bool has_kernel(Transform activation) {
  using enum Transform;
  return activation == kRelu || activation == kGelu || activation == kGeluTanh ||
         activation == kSilu || activation == kTanh || activation == kSigmoid;
}

bool is_float32_or_narrower(ScalarType type) {
  return type == at::kBFloat16 || type == at::kHalf || type == at::kFloat;
}

bool is_plain(const Tensor& tensor) {
  return !at::isTensorSubclassLike(tensor) && !tensor._is_zerotensor() && !tensor.is_neg() &&
         !tensor._fw_grad(/*level=*/0).defined();
}

}  // namespace

std::optional<ActivationGradients> try_activation_backward(Transform activation,
                                                           const Tensor& point,
                                                           const Tensor& gradient,
                                                           std::optional<ScalarType> sums_type) {
  if (!has_kernel(activation) || at::GradMode::is_enabled() || !is_plain(point) ||
      !is_plain(gradient) || !is_float32_or_narrower(point.scalar_type()) ||
      !is_float32_or_narrower(sums_type.value_or(at::kFloat)) ||
      gradient.scalar_type() != point.scalar_type() || point.numel() == 0) {
    return std::nullopt;
  }
  const Provider provider = provider_of(point.device());
  if (!provider.backend) return std::nullopt;

  // A saved-tensor hook may have changed the point's strides.
  const Tensor dense_point = point.contiguous();
  const Tensor dense_gradient = gradient.contiguous();
  const int64_t columns = point.size(-1);
  ActivationGradients result{at::empty(point.sizes(), point.options()), {}};
  const auto rows_of = [&](const Tensor& tensor, int64_t row_stride) {
    return Matrix{.data = const_cast<void*>(tensor.const_data_ptr()),
                  .row_stride = row_stride,
                  .column_stride = 1,
                  .type = *to_dtype(tensor.scalar_type())};
  };
  Problem problem{
      .m = point.numel() / columns,
      .n = columns,
      .program = &kActivationGradient,
      .epilogue = {.activation = activation,
                   .outputs = {rows_of(result.pre_activation, columns)},
                   .inputs = {rows_of(dense_gradient, columns), rows_of(dense_point, columns)}}};
  if (sums_type) {
    result.column_sums = at::empty({columns}, point.options().dtype(*sums_type));
    problem.epilogue.outputs[1] = rows_of(result.column_sums, 0);
  }
  LaunchScope scope(point.device(), provider.index);
  provider.backend->run(problem, scope.stream(), scope);
  return result;
}

}  // namespace tilegemm::detail
