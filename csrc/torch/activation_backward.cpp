#include "torch/activation_backward.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/empty.h>

#include "torch/backends.h"
#include "torch/checks.h"

namespace tilegemm::detail {
namespace {

constexpr int64_t kMostColumns = 1 << 24;  // Keeps the grid within every vendor's limit.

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
  if (!ActivationBackward::takes(activation) || at::GradMode::is_enabled() || !is_plain(point) ||
      !is_plain(gradient) || !is_float32_or_narrower(point.scalar_type()) ||
      !is_float32_or_narrower(sums_type.value_or(at::kFloat)) ||
      gradient.scalar_type() != point.scalar_type() || point.numel() == 0 ||
      point.size(-1) > kMostColumns) {
    return std::nullopt;
  }
  const Target target = target_of(point.device());
  if (!target.backend) return std::nullopt;

  // A saved-tensor hook may have changed the point's strides.
  const Tensor dense_point = point.contiguous();
  const Tensor dense_gradient = gradient.contiguous();
  const int64_t columns = point.size(-1);
  ActivationGradients result{at::empty(point.sizes(), point.options()), {}};
  ActivationBackward job{.rows = point.numel() / columns,
                         .columns = columns,
                         .type = *to_dtype(point.scalar_type()),
                         .activation = activation,
                         .gradient = dense_gradient.const_data_ptr(),
                         .point = dense_point.const_data_ptr(),
                         .result = result.pre_activation.mutable_data_ptr()};
  if (sums_type) {
    result.column_sums = at::empty({columns}, point.options().dtype(*sums_type));
    job.sums = {.data = result.column_sums.mutable_data_ptr(),
                .column_stride = 1,
                .type = *to_dtype(*sums_type)};
  }
  LaunchScope scope(point.device(), target.index);
  target.backend->activation_backward(job, scope.stream(), scope);
  return result;
}

}  // namespace tilegemm::detail
