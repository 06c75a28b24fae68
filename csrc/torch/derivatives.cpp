#include "torch/derivatives.h"

#include <ATen/ExpandUtils.h>
#include <ATen/TensorOperators.h>
#include <ATen/TensorSubclassLikeUtils.h>

#include <numeric>

#include "torch/backends.h"
#include "torch/run.h"
#include "torch/schema.h"
#include "torch/transforms.h"

namespace tilegemm::detail {
namespace {

// Vector operands are one-row and one-column matrices whose extra axes the result lacks.
Tensor with_vector_axes(Tensor result, const PerInput<InputForm>& forms) {
  if (forms[kB].sizes.size() == 1) result = result.unsqueeze(-1);
  return forms[kA].sizes.size() == 1 ? result.unsqueeze(-2) : result;
}

Tensor transposed(const Tensor& matrix) { return matrix.transpose(-2, -1); }

Tensor conjugated(const Tensor& tensor) { return tensor.is_complex() ? tensor.conj() : tensor; }

at::Scalar conjugated(const at::Scalar& scalar) {
  return scalar.isComplex() ? scalar.conj() : scalar;
}

Tensor times(const Tensor& tensor, const at::Scalar& factor) {
  if (equals(factor, 1)) return tensor;
  return tensor * (has_imaginary_part(factor) ? factor : factor.toComplexDouble().real());
}

Tensor zeros_of(const InputForm& form, const Tensor& like) {
  return like.new_zeros_symint(form.sizes, like.options().dtype(form.type));
}

// The type to ask of a product that becomes a gradient of type `type`.
ScalarType product_type(const Tensor& gradient, ScalarType type, Transform transform) {
  if (gradient.is_complex() && !c10::isComplexType(type)) return gradient.scalar_type();
  return transform == Transform::kNone ? type : wide_type(type);
}

// Moves the `summed` batch axes of a matrix into its depth axis (-1 or -2), as a view if strides
// allow. They stay behind with size 1, unless they precede the last `kept_rank` dimensions.
Tensor fold_into_depth(Tensor matrix, c10::ArrayRef<bool> summed, int64_t kept_rank,
                       int64_t depth_axis) {
  const int64_t rank = std::ssize(summed) + 2;
  while (matrix.dim() < rank) matrix = matrix.unsqueeze(0);
  at::DimVector order;
  at::DimVector folded;
  at::SymDimVector shape;
  c10::SymInt depth = matrix.sym_size(depth_axis);
  for (int64_t axis = 0; axis < rank - 2; ++axis) {
    (summed[axis] ? folded : order).push_back(axis);
    if (summed[axis]) depth *= matrix.sym_size(axis);
    if (axis >= rank - kept_rank) shape.push_back(summed[axis] ? 1 : matrix.sym_size(axis));
  }
  order.append({rank - 2, rank - 1});
  order.insert(order.end() + depth_axis, folded.begin(), folded.end());
  shape.append({matrix.sym_size(-2), matrix.sym_size(-1)});
  *(shape.end() + depth_axis) = depth;
  return (std::ranges::is_sorted(order) ? matrix : matrix.permute(order)).reshape_symint(shape);
}

// Runs the product that gives an operand's gradient. The batch axes along which the operand was
// broadcast join K, so their sum is part of the one product.
Tensor operand_product(Call product, c10::SymIntArrayRef result_sizes, const InputForm& form,
                       bool column_major) {
  const int64_t rank = std::ssize(result_sizes);
  const int64_t own_rank = std::max<int64_t>(std::ssize(form.sizes), 2);
  c10::SmallVector<bool, 6> summed;
  for (int64_t axis = 0; axis < rank - 2; ++axis) {
    const int64_t own_axis = axis - (rank - own_rank);
    summed.push_back(own_axis < 0 || (is_one(form.sizes[own_axis]) && !is_one(result_sizes[axis])));
  }
  if (std::ranges::count(summed, true) > 0) {
    product.a.matrix = fold_into_depth(product.left(), summed, own_rank, -1);
    product.b[0].matrix = fold_into_depth(product.right(), summed, own_rank, -2);
  }
  const Tensor gradient = dispatch(product);
  return column_major ? transposed(gradient) : gradient;
}

// The gradients of a and b. Transforms commute with conjugation, so the products apply them.
class OperandGradients {
 public:
  OperandGradients(const Call& call, const PerInput<InputForm>& forms, const Tensor& gradient)
      : call_(call),
        forms_(forms),
        alpha_(conjugated(call.alpha)),
        g_(with_vector_axes(gradient, forms)) {
    const ScalarType type = c10::promoteTypes(forms[kA].type, forms[kB].type);
    if (g_.is_complex() && !c10::isComplexType(type)) g_ = times(g_, std::exchange(alpha_, 1));
    for (const Tensor* scale : {&call.a.scales, &call.b[0].scales}) {
      if (!scale->defined()) continue;
      const Tensor factor = is_one(scale->sym_numel()) ? scale->squeeze() : *scale;
      g_ = convert(g_, wide_type(type)) * factor;
    }
    g_ = convert(g_, type);
  }

  Tensor of(Input input) const {
    const InputForm& form = forms_[input];
    if (equals(alpha_, 0)) return zeros_of(form, g_);
    const Transform transform = input == kA ? call_.a.transform : call_.b[0].transform;
    const ScalarType type = product_type(g_, form.type, transform);
    Tensor gradient = call_.grouped() ? grouped(input, type) : dense(input, type);
    if (form.sizes.size() == 1) gradient = gradient.squeeze(input == kA ? 0 : 1);
    return convert(pull_back(transform, input == kA ? call_.left() : call_.right(), gradient),
                   form.type);
  }

 private:
  // g @ b^H for a and a^H @ g for b, or their transposes to match a column-major input.
  Tensor dense(Input input, ScalarType type) const {
    // Transposed, a's rows would become the product's N, which batch invariance lets matter.
    const bool column_major = forms_[input].column_major && !(input == kA && call_.batch_invariant);
    Tensor other = conjugated(input == kA ? call_.right() : call_.left());
    if (other.dim() == 1) other = other.unsqueeze(input == kA ? 1 : 0);
    const Transform transform = input == kA ? call_.b[0].transform : call_.a.transform;
    Call product{
        .a = {column_major ? transposed(g_) : g_},
        .b = {{.matrix = column_major ? other : transposed(other), .transform = transform}},
        .alpha = alpha_,
        .out_dtype = type,
        .precision = call_.precision,
        .batch_invariant = call_.batch_invariant};
    if ((input == kB) != column_major) std::swap(product.a, product.b[0]);
    return operand_product(std::move(product), g_.sym_sizes(), forms_[input], column_major);
  }

  // Each form of grouped_gemm has its gradients in the two forms.
  Tensor grouped(Input input, ScalarType type) const {
    const auto product = [&](const Tensor& left, const Tensor& right) {
      return dispatch({.a = {left},
                       .b = {{right}},
                       .offsets = call_.offsets,
                       .out_dtype = type,
                       .precision = call_.precision,
                       .batch_invariant = call_.batch_invariant});
    };
    const Tensor other = conjugated(input == kA ? call_.right() : call_.left());
    if (forms_[kB].sizes.size() == 2) {
      return input == kA ? transposed(product(other, transposed(g_)))
                         : product(transposed(other), g_);
    }
    if (input == kA) return product(g_, transposed(other));
    return forms_[kB].column_major ? transposed(product(transposed(g_), other))
                                   : product(transposed(other), g_);
  }

  const Call& call_;
  const PerInput<InputForm>& forms_;
  at::Scalar alpha_;
  Tensor g_;  // A matrix of the operands' type, scales included.
};

Tensor c_gradient(const Call& call, const InputForm& form, const Tensor& gradient) {
  if (equals(call.beta, 0)) return zeros_of(form, gradient);
  const Tensor wide = convert(gradient, c10::promoteTypes(gradient.scalar_type(), form.type));
  const Tensor sum = times(at::sum_to(wide, form.sizes), conjugated(call.beta));
  return convert(pull_back(call.c_transform, call.c, sum), form.type);
}

Tensor bias_gradient(const Call& call, const PerInput<InputForm>& forms, const Tensor& gradient) {
  const ScalarType type = forms[kBias].type;
  const ScalarType summed_type = c10::promoteTypes(gradient.scalar_type(), type);
  if (call.grouped()) {
    const Tensor ones = gradient.new_ones_symint({1, gradient.sym_size(0)});
    const Call sums{.a = {ones},
                    .b = {{gradient}},
                    .offsets = call.offsets,
                    .out_dtype = summed_type,
                    .precision = Precision::kIeee};
    return convert(dispatch(sums).squeeze(1), type);
  }
  const Tensor matrix = with_vector_axes(gradient, forms);
  at::DimVector rows(matrix.dim() - 1);
  std::iota(rows.begin(), rows.end(), 0);
  return convert(matrix.sum(rows, false, summed_type), type);
}

bool is_plain(const Tensor& tensor) {
  return !at::isTensorSubclassLike(tensor) && !tensor._is_zerotensor() && !tensor.is_neg() &&
         !tensor._fw_grad(/*level=*/0).defined();
}

// The gradient before the activation, and then the bias's if that is wanted, from one pass of a
// program. That runs outside the dispatcher, so not where something would record or trace it.
Tensors fused_gradients(const Call& call, const PerInput<InputForm>& forms, const Tensor& point,
                        const Outputs& incoming, PerInput<bool> wanted) {
  using enum Transform;
  // These are too cheap to gain from it.
  for (const Transform cheap : {kNone, kNeg, kConj, kAbs, kSquare}) {
    if (call.activation == cheap) return {};
  }
  // The program rounds its result, so it serves where only the two products read that.
  const ScalarType type = point.scalar_type();
  if (!incoming.d.defined() || incoming.pre_activation.defined() || wanted[kC] ||
      call.a.scales.defined() || call.b[0].scales.defined() || forms[kA].type != type ||
      forms[kB].type != type || incoming.d.scalar_type() != type || forms[kB].sizes.size() == 1) {
    return {};
  }
  const auto sums_type =
      wanted[kBias] && !call.grouped() ? std::optional(forms[kBias].type) : std::nullopt;
  if (at::GradMode::is_enabled() || !is_plain(point) || !is_plain(incoming.d) ||
      !is_float32_or_16_bit(type) || !is_float32_or_16_bit(sums_type.value_or(type)) ||
      point.numel() == 0 || !provider_of(point.device()).backend) {
    return {};
  }
  const auto rows_of = [](const Tensor& it) { return it.contiguous().view({-1, it.size(-1)}); };
  Call pass{.program = &activation_backward(call.activation, type, sums_type),
            .inputs = {rows_of(incoming.d), rows_of(point)}};
  const Outline outline = check(pass);
  allocate_outputs(pass, outline, pass.program->results.size(), point.device());
  if (!try_kernels(pass, outline)) return {};
  pass.outputs[0] = pass.outputs[0].view(point.sizes());
  return pass.outputs;
}

}  // namespace

InputForm form_of(const Tensor& input) {
  if (!input.defined()) return {};
  const bool column_major = input.dim() > 1 && input.layout() == at::kStrided &&
                            is_one(input.sym_stride(-2)) && !is_one(input.sym_stride(-1));
  return {at::SymDimVector(input.sym_sizes()), input.scalar_type(), column_major};
}

PerInput<bool> inputs_to_save(const Call& call, PerInput<bool> wanted) {
  return {wanted[kB] || (wanted[kA] && call.a.transform != Transform::kNone),
          wanted[kA] || (wanted[kB] && call.b[0].transform != Transform::kNone),
          wanted[kC] && call.c_transform != Transform::kNone, false};
}

PerInput<Tensor> gradients(const Call& call, const PerInput<InputForm>& forms, const Tensor& point,
                           const Outputs& incoming, PerInput<bool> wanted) {
  // Backward keeps forward's types, wherever it is called from.
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  PerInput<Tensor> result;
  Tensor gradient = incoming.pre_activation;
  if (Tensors fused = fused_gradients(call, forms, point, incoming, wanted); !fused.empty()) {
    gradient = fused[0];
    if (fused.size() > 1) result[kBias] = fused[1];
  } else if (incoming.d.defined()) {
    const Tensor through = pull_back(call.activation, point, incoming.d);
    gradient = gradient.defined() ? gradient + through : through;
  }
  if (!gradient.defined()) return result;

  if (wanted[kA] || wanted[kB]) {
    const OperandGradients operands(call, forms, gradient);
    if (wanted[kA]) result[kA] = operands.of(kA);
    if (wanted[kB]) result[kB] = operands.of(kB);
  }
  if (wanted[kC]) result[kC] = c_gradient(call, forms[kC], gradient);
  if (wanted[kBias] && !result[kBias].defined()) {
    result[kBias] = bias_gradient(call, forms, gradient);
  }
  return result;
}

Outputs tangents(const Call& call, const Outputs& outputs, const PerInput<Tensor>& incoming) {
  const ScalarType type = outputs.d.scalar_type();
  const ScalarType wide = wide_type(type);
  Tensor sum = outputs.d.new_zeros_symint(outputs.d.sym_sizes(), outputs.d.options().dtype(wide));

  Call linear = call;
  linear.c = linear.bias = Tensor();
  linear.activation = linear.c_transform = Transform::kNone;
  linear.out_dtype = wide;
  linear.tile.clear();
  for (const Input input : {kA, kB}) {
    if (!incoming[input].defined()) continue;
    Call product = linear;
    auto& [operand, scales, own_transform, _] = input == kA ? product.a : product.b[0];
    const Transform transform = std::exchange(own_transform, Transform::kNone);
    operand = convert(push_forward(transform, operand, incoming[input]), operand.scalar_type());
    sum = sum + dispatch(product);
  }
  if (incoming[kC].defined() && !equals(call.beta, 0)) {
    sum =
        sum + times(convert(push_forward(call.c_transform, call.c, incoming[kC]), wide), call.beta);
  }
  if (const Tensor& bias = incoming[kBias]; bias.defined() && call.grouped()) {
    const Tensor ones = sum.new_ones_symint({sum.sym_size(0), 1});
    sum = sum + dispatch({.a = {ones},
                          .b = {{convert(bias, wide).unsqueeze(1)}},
                          .offsets = call.offsets,
                          .precision = Precision::kIeee});
  } else if (bias.defined()) {
    sum = sum + convert(call.right().dim() == 1 ? bias.squeeze(0) : bias, wide);
  }

  return {convert(push_forward(call.activation, derivative_point(outputs), sum), type),
          outputs.pre_activation.defined() ? convert(sum, type) : Tensor()};
}

}  // namespace tilegemm::detail
