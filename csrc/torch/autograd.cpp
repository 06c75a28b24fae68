// The ops' autograd kernels and their node, written the way ATen generates its own. Unlike an
// autograd::Function, that works under torch.func and costs no more than torch.mm's.
#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/csrc/dynamo/compiled_autograd.h>
#include <torch/library.h>
#include <torch/version.h>

#include "torch/derivatives.h"
#include "torch/python.h"
#include "torch/schema.h"

namespace tilegemm::detail {
namespace {

namespace autograd = torch::autograd;
namespace compiled = torch::dynamo::autograd;

constexpr int kForwardLevel = 0;  // The only one; torch.func nests by wrapping tensors instead.

// The tensors of a call that backward may read. The activation's derivative point follows them.
constexpr size_t kPoint = 6;
std::array<Tensor*, kPoint> saved_members(Call& call) {
  return {&call.a.matrix, &call.b[0].matrix, &call.c,
          &call.a.scales, &call.b[0].scales, &call.offsets};
}

// All that backward reads, unpacked.
struct BackwardState {
  Call call;
  Tensor point;
  PerInput<InputForm> forms;
  PerInput<bool> wanted;

  autograd::variable_list run(const autograd::variable_list& incoming) const {
    const Outputs outputs{incoming[0], incoming.size() > 1 ? incoming[1] : Tensor()};
    PerInput<Tensor> result = gradients(call, forms, point, outputs, wanted);
    return {std::make_move_iterator(result.begin()), std::make_move_iterator(result.end())};
  }

  // Compiled autograd passes the state through Python as plain values.
  template <class Visit>
  void for_each_value(Visit visit) {
    const auto as_integer = [&](auto& field) {
      auto value = static_cast<int64_t>(field);
      visit(value);
      field = static_cast<std::remove_reference_t<decltype(field)>>(value);
    };
    for (Tensor* member : saved_members(call)) visit(*member);
    visit(point);
    visit(call.alpha);
    visit(call.beta);
    for (Transform* transform :
         {&call.activation, &call.a.transform, &call.b[0].transform, &call.c_transform}) {
      as_integer(*transform);
    }
    as_integer(call.precision);
    visit(call.batch_invariant);
    for (InputForm& form : forms) {
      std::vector<c10::SymInt> sizes(form.sizes.begin(), form.sizes.end());
      visit(sizes);
      form.sizes.assign(sizes.begin(), sizes.end());
      as_integer(form.type);
      visit(form.column_major);
    }
    for (bool& each : wanted) visit(each);
  }
};

autograd::variable_list run_packed_backward(const autograd::variable_list& incoming,
                                            const std::vector<c10::IValue>& values) {
  compiled::PackedArgs packed(values);
  BackwardState state{};
  state.call.b.emplace_back();
  state.for_each_value([&]<class T>(T& value) { value = packed.unpack<T>(); });
  return state.run(incoming);
}

class GemmBackward final : public autograd::Node {
 public:
  GemmBackward(const Call& call, autograd::edge_list&& edges)
      : Node(std::move(edges)),
        settings_(call),
        forms_{form_of(call.left()), form_of(call.right()), form_of(call.c), form_of(call.bias)},
        grouped_(call.grouped()) {
    PerInput<bool> wanted;
    for (size_t i = 0; i < kInputCount; ++i) wanted[i] = should_compute_output(i);
    const PerInput<bool> needed = inputs_to_save(call, wanted);
    for (size_t i = 0; i < kPoint; ++i) {
      const Tensor tensor = std::move(*saved_members(settings_)[i]);
      if (tensor.defined() && (i > kC || needed[i])) saved_[i] = {tensor, false};
    }
    settings_.bias = Tensor();
  }

  void save_point(const Tensor& output) { saved_[kPoint] = {output, true}; }

  std::string name() const override {
    return grouped_ ? "TilegemmGroupedGemmBackward" : "TilegemmGemmBackward";
  }

  bool is_traceable() override { return true; }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    for (autograd::SavedVariable& saved : saved_) saved.reset_data();
  }

  void compiled_args(compiled::CompiledNodeArgs& args) const override {
    for (size_t i = 0; i <= kPoint; ++i) args.collect(saved_[i], i == kPoint);
    BackwardState{settings_, Tensor(), forms_, {}}.for_each_value([&]<class T>(const T& value) {
      if constexpr (!std::is_same_v<T, Tensor>) args.collect(value);
    });
  }

  autograd::variable_list apply_with_saved(const autograd::variable_list& incoming,
                                           compiled::SwapSavedVariables& swap) override {
    for (autograd::SavedVariable& saved : saved_) swap.before(saved);
    for (InputForm& form : forms_) swap.before(form.sizes);

    compiled::PackedArgs packed;
    std::vector<at::TypePtr> schema;
    unpack().for_each_value([&]<class T>(const T& value) {
      packed.pack(value);
      schema.push_back(compiled::IValuePacker<T>::packed_type());
    });
    const auto& compiler = compiled::getPyCompilerInterface();
    const std::string function = compiler->bind_function(
        swap.get_py_compiler(), name(), run_packed_backward, schema, /*is_custom_function=*/true);
    const auto metadata = compiled::get_input_metadata(next_edges());
    autograd::variable_list result = compiler->call_function(
        swap.get_py_compiler(), "apply_functional", function, incoming, packed.vec(),
        compiled::IValuePacker<std::remove_const_t<decltype(metadata)>>::pack(metadata));

    for (autograd::SavedVariable& saved : saved_) swap.after(saved);
    for (InputForm& form : forms_) swap.after(form.sizes);
    return result;
  }

 private:
  autograd::variable_list apply(autograd::variable_list&& incoming) override {
    const std::lock_guard lock(mutex_);
    return unpack().run(incoming);
  }

  BackwardState unpack() {
    BackwardState state{settings_, saved_[kPoint].unpack(getptr()), forms_, {}};
    for (size_t i = 0; i < kPoint; ++i) *saved_members(state.call)[i] = saved_[i].unpack();
    for (size_t i = 0; i < kInputCount; ++i) state.wanted[i] = task_should_compute_output(i);
    return state;
  }

  Call settings_;  // Without its tensors.
  PerInput<InputForm> forms_;
  bool grouped_;
  std::array<autograd::SavedVariable, kPoint + 1> saved_;
};

#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14
#define TILEGEMM_HAS_NODE_CREATION_HOOKS
#endif

// Nodes are held by shared_ptr in the older releases and by intrusive_ptr in the newer.
using NodePointer = decltype(autograd::Edge::function);

template <class Pointer = NodePointer>
Pointer make_node(const Call& call) {
  autograd::edge_list edges =
      autograd::collect_next_edges(call.left(), call.right(), call.c, call.bias);
  if constexpr (std::is_same_v<Pointer, std::shared_ptr<autograd::Node>>) {
    return Pointer(new GemmBackward(call, std::move(edges)), [](auto* node) { deleteNode(node); });
  } else {
    return Pointer(c10::make_intrusive<std::conditional_t<true, GemmBackward, Pointer>>(
        call, std::move(edges)));
  }
}

Tensor tangent_of(const Tensor& input) {
  return input.defined() ? input._fw_grad(kForwardLevel) : Tensor();
}

bool is_differentiated(const Tensor& input) {
  return input.defined() && ((at::GradMode::is_enabled() && input.requires_grad()) ||
                             input._fw_grad(kForwardLevel).defined());
}

void refuse_silent_gradients(const Call& call) {
  for (const auto& [name, scale] :
       {std::pair{"a_scale", &call.a.scales}, {"b_scale", &call.b[0].scales}}) {
    TORCH_CHECK(!is_differentiated(*scale), "tilegemm.gemm: ", name,
                " requires a gradient, but scales get none; detach it, or multiply outside gemm");
  }
  for (const auto& [name, input] :
       {std::pair{"a", &call.left()}, {"b", &call.right()}, {"c", &call.c}, {"bias", &call.bias}}) {
    TORCH_CHECK(
        !input->defined() || !c10::isFloat8Type(input->scalar_type()) || !is_differentiated(*input),
        "tilegemm.", call.name(), ": ", name, " is ", python_name(input->scalar_type()),
        " and requires a gradient, but float8 tensors get none; detach it");
  }
}

void set_tangents(Call call, const Outputs& outputs, const PerInput<Tensor>& incoming) {
  for (Tensor* input : {&call.a.matrix, &call.b[0].matrix, &call.c}) {
    if (input->defined()) *input = input->_fw_primal(kForwardLevel);
  }
  const Outputs result = tangents(call, outputs, incoming);
  outputs.d._set_fw_grad(result.d, kForwardLevel, /*is_inplace_op=*/false);
  if (!outputs.pre_activation.defined()) return;
  outputs.pre_activation._set_fw_grad(result.pre_activation, kForwardLevel, false);
}

template <const Schema& kSchema, int kOutputs>
void autograd_kernel(const c10::OperatorHandle&, c10::DispatchKeySet keys, Stack* stack) {
  const Call call = kSchema.read(*stack);
  refuse_silent_gradients(call);
  const PerInput<Tensor> incoming = {tangent_of(call.left()), tangent_of(call.right()),
                                     tangent_of(call.c), tangent_of(call.bias)};
  const bool has_tangent = std::ranges::any_of(incoming, &Tensor::defined);
  // Inputs are saved first, so that a checkpoint's recomputation can stop before the product.
  const NodePointer node =
      autograd::compute_requires_grad(call.left(), call.right(), call.c, call.bias)
          ? make_node(call)
          : NodePointer();

  const bool with_pre_activation =
      kOutputs == 2 || ((node || has_tangent) && needs_pre_activation(call.activation));
  {
    const at::AutoDispatchBelowADInplaceOrView below;
    operator_of(call, with_pre_activation)
        .redispatchBoxed(keys & c10::after_autograd_keyset, stack);
  }
  Outputs outputs;
  if (with_pre_activation) outputs.pre_activation = stack->back().toTensor();
  outputs.d = (stack->end() - 1 - with_pre_activation)->toTensor();
  if (with_pre_activation && kOutputs == 1) stack->pop_back();

  if (node) {
    autograd::set_history(outputs.d, node);
    if (with_pre_activation) autograd::set_history(outputs.pre_activation, node);
  }
  if (has_tangent) set_tangents(call, outputs, incoming);
  if (!node) return;
  if (call.activation != Transform::kNone) {
    static_cast<GemmBackward&>(*node).save_point(derivative_point(outputs));
  }
#ifdef TILEGEMM_HAS_NODE_CREATION_HOOKS
  fire_node_creation_hooks(node);
#endif
}

bool holds_tangent(const c10::IValue& argument) {
  if (argument.isTensorList()) return std::ranges::any_of(argument.toListRef(), holds_tangent);
  return argument.isTensor() && tangent_of(argument.toTensor()).defined();
}

// It would otherwise pass for zero.
void refuse_tangents(const c10::OperatorHandle& op, const Stack& stack) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      std::ranges::none_of(torch::jit::last(stack, op.schema().arguments().size()), holds_tangent),
      "tilegemm: forward-mode derivatives are not supported with a function or a QuantizedWeight");
}

// Python sees to it that none of these ops' arguments needs a gradient.
void no_derivative_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  refuse_tangents(op, *stack);
  op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
}

// Python derives a program's gradients, but a call that needs none does not pay for it.
void program_autograd_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                             Stack* stack) {
  refuse_tangents(op, *stack);
  bool needs_gradient = false;
  const auto look_at = [&](const c10::IValue& argument) {
    needs_gradient |=
        argument.isTensor() && argument.toTensor().defined() && argument.toTensor().requires_grad();
  };
  const auto arguments = torch::jit::last(*stack, kFused.argument_count);
  look_at(arguments[0]);
  const size_t terms = kFused.argument_count - 3;
  for (const size_t list : {size_t{1}, size_t{3}, terms})
    std::ranges::for_each(elements_of(arguments[list]), look_at);

  if (needs_gradient && at::GradMode::is_enabled()) return python::differentiate(*stack);
  const at::AutoDispatchBelowADInplaceOrView below;
  op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
}

void in_place_autograd_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                              Stack* stack) {
  const auto arguments = torch::jit::last(*stack, kGemmInPlace.argument_count);
  for (size_t i = 0; i < arguments.size(); ++i) {
    TORCH_CHECK(!arguments[i].isTensor() || !is_differentiated(arguments[i].toTensor()),
                "tilegemm.gemm_: ", op.schema().arguments()[i].name(),
                " requires a gradient, but gemm_ is not differentiable; call gemm, or call gemm_ "
                "under torch.no_grad()");
  }
  const at::AutoDispatchBelowAutograd below;
  op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
}

void version_bump_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const Tensor c = (stack->end() - kGemmInPlace.argument_count)->toTensor();
  TORCH_CHECK(!c.defined() || !c.is_inference() || c10::InferenceMode::is_enabled(),
              "tilegemm.gemm_: c is an inference tensor, which can be written only in inference "
              "mode; clone it");
  {
    const at::AutoDispatchBelowADInplaceOrView below;
    op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
  }
  autograd::impl::bump_version(c);
}

}  // namespace

TORCH_LIBRARY_IMPL(tilegemm, Autograd, library) {
  using Kernel = torch::CppFunction;
  library.impl("gemm", Kernel::makeFromBoxedFunction<autograd_kernel<kGemm, 1>>());
  library.impl("_gemm_with_pre_activation",
               Kernel::makeFromBoxedFunction<autograd_kernel<kGemm, 2>>());
  library.impl("grouped_gemm", Kernel::makeFromBoxedFunction<autograd_kernel<kGrouped, 1>>());
  library.impl("_grouped_gemm_with_pre_activation",
               Kernel::makeFromBoxedFunction<autograd_kernel<kGrouped, 2>>());
  library.impl("gemm_", Kernel::makeFromBoxedFunction<in_place_autograd_kernel>());
  library.impl("_fused_gemm", Kernel::makeFromBoxedFunction<program_autograd_kernel>());
  for (const char* name : {"_fused_gemm_into", "_encoded_gemm", "_decode"})
    library.impl(name, Kernel::makeFromBoxedFunction<no_derivative_kernel>());
}

TORCH_LIBRARY_IMPL(tilegemm, ADInplaceOrView, library) {
  library.impl("gemm_", torch::CppFunction::makeFromBoxedFunction<version_bump_kernel>());
}

}  // namespace tilegemm::detail
