#include "torch/lowering.h"

#include <ATen/Context.h>

#include <algorithm>

#include "torch/backends.h"
#include "torch/transforms.h"

namespace tilegemm::detail {
namespace {

// Which matrix axes a tensor's last dimensions are. The dimensions before them are its batch.
struct Axes {
  bool rows = true;
  bool columns = true;

  int count() const { return rows + columns; }
};

// Axes count from the end, as in broadcasting.
int64_t stride_from_end(const Tensor& tensor, int64_t position) {
  if (!tensor.defined()) return 0;
  const int64_t axis = tensor.dim() - 1 - position;
  return axis < 0 || tensor.sizes()[axis] == 1 ? 0 : tensor.strides()[axis];
}

Matrix describe(const Tensor& tensor, Axes axes, Transform transform = Transform::kNone) {
  if (!tensor.defined()) return {};
  alignas(256) static char planned_output;
  return {.data = tensor.is_meta() ? &planned_output : const_cast<void*>(tensor.const_data_ptr()),
          .row_stride = axes.rows ? stride_from_end(tensor, axes.columns) : 0,
          .column_stride = axes.columns ? stride_from_end(tensor, 0) : 0,
          .type = *to_dtype(tensor.scalar_type()),
          .negated = tensor.is_neg(),
          .conjugated = tensor.is_conj(),
          .transform = transform};
}

Scalar describe(const at::Scalar& scalar, bool integer_result) {
  const c10::complex<double> value = scalar.toComplexDouble();
  return {value.real(), value.imag(), integer_result ? static_cast<int32_t>(scalar.toLong()) : 0};
}

// c or bias as the back end reads it. That knows no bool or int64 and transforms no integer, and
// its grouped kernels read only types that are close to the epilogue's own.
Tensor readable(const Tensor& term, Transform& transform, const Call& call,
                const Signature& signature) {
  if (!term.defined()) return term;
  const ScalarType type = term.scalar_type();
  const bool as_it_is =
      call.grouped()
          ? is_groupable(type, signature) && !term.is_conj() && !term.is_neg()
          : to_dtype(type) && (transform == Transform::kNone || !c10::isIntegralType(type, true));
  if (as_it_is) return term;
  const Tensor value =
      transformed_operand(std::exchange(transform, Transform::kNone), materialized(term));
  return value.to(epilogue_type(signature));
}

Precision resolved_precision(const Call& call, const Signature& signature) {
  if (call.precision != Precision::kFull || signature.operand_type != at::kFloat) {
    return call.precision;
  }
  const at::Float32Precision setting =
      at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL);
  return setting == at::Float32Precision::TF32 ? Precision::kTf32 : Precision::kFull;
}

}  // namespace

ScalarType epilogue_type(const Signature& signature) {
  return signature.result_type == at::kInt ? at::kInt : wide_type(signature.operand_type);
}

bool is_groupable(ScalarType type, const Signature& signature) {
  const ScalarType own = epilogue_type(signature);
  return type == own || (own == at::kFloat && (type == at::kBFloat16 || type == at::kHalf));
}

LoweredCall::LoweredCall(const Call& call, const Signature& signature, const Outputs& outputs)
    : a_scale_(materialized(call.a_scale)),
      b_scale_(materialized(call.b_scale)),
      offsets_(materialized(call.offsets)) {
  const Axes result{call.a.dim() > 1, call.b.dim() > 1};
  problem_.m = result.rows ? call.a.size(-2) : 1;
  problem_.n = result.columns ? call.b.size(-1) : 1;
  problem_.k = equals(call.alpha, 0) ? 0 : call.a.size(-1);
  problem_.a = describe(call.a, {.rows = result.rows}, call.a_transform);
  problem_.b = describe(call.b, {.columns = result.columns}, call.b_transform);
  problem_.type = *to_dtype(signature.operand_type);
  problem_.precision = resolved_precision(call, signature);
  problem_.batch_invariant = call.batch_invariant;
  problem_.forced = call.tile;

  Transform c_transform = call.c_transform;
  Transform bias_transform = Transform::kNone;
  if (!equals(call.beta, 0)) c_ = readable(call.c, c_transform, call, signature);
  bias_ = readable(call.bias, bias_transform, call, signature);
  const bool integer_result = signature.result_type == at::kInt;
  problem_.epilogue = {.d = describe(outputs.d, result),
                       .pre_activation = describe(outputs.pre_activation, result),
                       .c = describe(c_, result, c_transform),
                       .bias = describe(bias_, {.rows = false}),
                       .a_scale = describe(a_scale_, {}),
                       .b_scale = describe(b_scale_, {}),
                       .alpha = describe(call.alpha, integer_result),
                       .beta = describe(call.beta, integer_result),
                       .activation = call.activation};

  if (call.grouped()) {
    describe_groups(call, outputs);
  } else if (outputs.d.dim() > result.count()) {
    describe_dense(call, outputs);
    merge_axes();
    fold_axes_into_rows();
    choose_batch_levels();
  }
}

std::array<Matrix*, LoweredCall::kMatrices> LoweredCall::batched_matrices(Problem& problem) {
  Epilogue& epilogue = problem.epilogue;
  return {&problem.b,  &epilogue.b_scale,        &problem.a, &epilogue.a_scale,
          &epilogue.d, &epilogue.pre_activation, &epilogue.c};
}

void LoweredCall::describe_dense(const Call& call, const Outputs& outputs) {
  const int result_axes = (call.a.dim() > 1) + (call.b.dim() > 1);
  for (int64_t level = outputs.d.dim() - result_axes - 1; level >= 0; --level) {
    const int64_t size = outputs.d.size(-1 - result_axes - level);
    if (size == 1) continue;
    const auto input = [&](const Tensor& tensor) { return stride_from_end(tensor, level + 2); };
    const auto result = [&](const Tensor& d) { return stride_from_end(d, level + result_axes); };
    // In the order of batched_matrices().
    axes_.push_back({size,
                     {input(call.b), input(b_scale_), input(call.a), input(a_scale_),
                      result(outputs.d), result(outputs.pre_activation), result(c_)}});
  }
}

void LoweredCall::describe_groups(const Call& call, const Outputs& outputs) {
  const bool cuts_rows = call.b.dim() == 3;
  problem_.groups = {.axis = cuts_rows ? Groups::Axis::kRows : Groups::Axis::kDepth,
                     .type = offsets_.scalar_type() == at::kInt ? DType::kInt32 : DType::kInt64,
                     .ends = offsets_.const_data_ptr(),
                     .stride = offsets_.stride(0),
                     .count = offsets_.size(0)};
  problem_.b.inner_stride = stride_from_end(call.b, 2);
  problem_.epilogue.bias.inner_stride = stride_from_end(bias_, 1);
  problem_.epilogue.d.inner_stride = stride_from_end(outputs.d, 2);
  problem_.epilogue.pre_activation.inner_stride = stride_from_end(outputs.pre_activation, 2);
}

void LoweredCall::merge_axes() {
  for (size_t i = axes_.size(); i-- > 1;) {
    BatchAxis& outer = axes_[i - 1];
    const BatchAxis& inner = axes_[i];
    if (std::ranges::equal(outer.strides, inner.strides,
                           [&](int64_t x, int64_t y) { return x == y * inner.size; })) {
      outer = {outer.size * inner.size, inner.strides};
      axes_.erase(axes_.begin() + i);
    }
  }
}

// Matrices that share b, and whose rows follow on from one another, are one taller matrix.
void LoweredCall::fold_axes_into_rows() {
  constexpr size_t kShared = 2;  // b and its scale.
  const auto matrices = batched_matrices(problem_);
  for (size_t i = axes_.size(); i-- > 0;) {
    const BatchAxis& axis = axes_[i];
    bool folds = true;
    for (size_t j = 0; j < kMatrices; ++j) {
      folds &= j < kShared
                   ? axis.strides[j] == 0
                   : problem_.m == 1 || axis.strides[j] == problem_.m * matrices[j]->row_stride;
    }
    if (!folds) continue;
    if (problem_.m == 1) {
      for (size_t j = kShared; j < kMatrices; ++j) matrices[j]->row_stride = axis.strides[j];
    }
    problem_.m *= axis.size;
    axes_.erase(axes_.begin() + i);
  }
}

// The two longest axes go to the back end, in their order.
void LoweredCall::choose_batch_levels() {
  decltype(axes_) looped;
  while (axes_.size() > 2) {
    const auto shortest = std::ranges::min_element(axes_, {}, &BatchAxis::size);
    looped.push_back(*shortest);
    axes_.erase(shortest);
  }
  const BatchAxis inner = axes_.empty() ? BatchAxis{} : axes_.back();
  const BatchAxis outer = axes_.size() < 2 ? BatchAxis{} : axes_.front();
  problem_.batch = {outer.size, inner.size};
  const auto matrices = batched_matrices(problem_);
  for (size_t j = 0; j < kMatrices; ++j) {
    matrices[j]->outer_stride = outer.strides[j];
    matrices[j]->inner_stride = inner.strides[j];
  }
  axes_ = looped;
}

void LoweredCall::run(const Backend& backend, at::Device device, int index) const {
  int64_t count = 1;
  for (const BatchAxis& axis : axes_) count *= axis.size;
  for (int64_t flat = 0; flat < count; ++flat) {
    Problem problem = problem_;
    const auto matrices = batched_matrices(problem);
    int64_t rest = flat;
    for (const BatchAxis& axis : axes_) {
      for (size_t j = 0; j < kMatrices; ++j) {
        if (matrices[j]->data == nullptr) continue;
        const int64_t bytes = rest % axis.size * axis.strides[j] * size_of(matrices[j]->type);
        matrices[j]->data = static_cast<char*>(matrices[j]->data) + bytes;
      }
      rest /= axis.size;
    }
    LaunchScope scope(device, index);
    backend.run(problem, scope.stream(), scope);
  }
}

}  // namespace tilegemm::detail
