// The ops behind fused_gemm. A program travels as its text, so an exported graph needs no registry.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/where.h>
#include <torch/library.h>

#include "torch/backends.h"
#include "torch/fused_call.h"
#include "torch/records.h"
#include "torch/schemas.h"

namespace tilegemm::detail {
namespace {

const c10::IValue* arguments_on(const Stack& stack, int trailing = 0) {
  return stack.data() + stack.size() - FusedCall::kArguments - trailing;
}

Tensors tensors_of(const c10::IValue& list) {
  Tensors tensors;
  for (const c10::IValue& element : list.toListRef()) tensors.push_back(element.toTensor());
  return tensors;
}

Tensors new_results(const FusedCall& call, const Outline& outline, at::Device device) {
  Tensors results;
  for (size_t i = 0; i < call.program.results.size(); ++i) {
    const auto options = at::TensorOptions(device).dtype(call.program.results[i].type);
    results.push_back(at::empty_symint(result_shape(call, outline, i), options));
  }
  return results;
}

Tensors in_written_types(const FusedCall& call, Tensors results) {
  for (size_t i = 0; i < results.size(); ++i) {
    const ScalarType type = written_type(call, i);
    if (type != results[i].scalar_type()) results[i] = results[i].to(type);
  }
  return results;
}

// Has no back end where no kernel of ours would run.
Provider provider_for(const FusedCall& call, const Outline& outline) {
  const Provider provider = provider_of(call.device());
  check_tile_has_backend(call.product, provider.backend);
  const bool is_empty = std::ranges::count(c10::asIntArrayRefUnchecked(outline.shape), 0) > 0 ||
                        (call.product.grouped() && call.product.offsets.numel() == 0);
  return is_empty ? Provider{} : provider;
}

bool try_run(const Provider& provider, const FusedCall& call, LoweredProgram&& lowered) {
  try {
    reporting_refusals([&] { lowered.run(*provider.backend, call.device(), provider.index); });
  } catch (const NoKernel&) {
    return false;
  }
  return true;
}

bool try_fused(const FusedCall& call, const Outline& outline, const Tensors& results,
               bool fills_rest) {
  const Provider provider = provider_for(call, outline);
  if (!provider.backend) return false;
  const Tensors written = in_written_types(call, results);
  if (!try_run(provider, call, LoweredProgram(call, outline, written, fills_rest))) return false;
  for (size_t i = 0; i < results.size(); ++i) {
    if (!written[i].is_same(results[i])) results[i].copy_(written[i]);
  }
  return true;
}

void run_unfused(const FusedCall& call, const c10::IValue* arguments, const Tensors& results,
                 bool fills_rest) {
  static const auto unfused =
      c10::Dispatcher::singleton().findSchemaOrThrow("tilegemm::_fused_gemm_unfused", "");
  Stack stack(arguments, arguments + FusedCall::kArguments);
  if (call.numbers.empty()) stack[4] = c10::impl::GenericList(c10::NumberType::get());
  if (call.inputs.empty()) stack[3] = c10::List<Tensor>();
  if (!call.has_product()) stack[1] = c10::List<Tensor>();
  unfused.callBoxed(stack);
  const Tensor& offsets = call.product.offsets;
  for (size_t i = 0; i < results.size(); ++i) {
    Tensor values = stack.back().toListRef()[i].toTensor();
    if (!fills_rest && offsets.defined() && !call.program.results[i].reduction.of_columns) {
      if (offsets.numel() == 0) continue;
      const Tensor is_grouped = at::arange(values.size(0), offsets.options()) < offsets.max();
      values =
          at::where(values.dim() == 2 ? is_grouped.unsqueeze(1) : is_grouped, values, results[i]);
    }
    results[i].copy_(values);
  }
}

template <bool kMeta>
void fused_kernel(const c10::OperatorHandle&, Stack* stack) {
  const FusedCall call(arguments_on(*stack));
  const Outline outline = check(call);
  const Tensors results = new_results(call, outline, call.device());
  if (!kMeta && !try_fused(call, outline, results, true)) {
    run_unfused(call, arguments_on(*stack), results, true);
  }
  torch::jit::drop(stack, FusedCall::kArguments);
  stack->emplace_back(c10::List<Tensor>(results));
}

template <bool kMeta>
void fused_into_kernel(const c10::OperatorHandle&, Stack* stack) {
  const c10::IValue* arguments = arguments_on(*stack, 1);
  const FusedCall call(arguments);
  const Outline outline = check(call);
  const Tensors results = tensors_of(arguments[-1]);
  check_outputs(call, outline, results);
  if constexpr (!kMeta) {
    check_output_memory(call, results);
    for (const Tensor& result : results) {
      result.unsafeGetTensorImpl()->bump_version();
      result.mutable_data_ptr();  // A lazily cloned one gets memory of its own.
    }
    const bool fills_rest = stack->back().toBool();
    if (!try_fused(call, outline, results, fills_rest))
      run_unfused(call, arguments, results, fills_rest);
  }
  torch::jit::drop(stack, FusedCall::kArguments + 2);
}

void quantized_kernel(const c10::OperatorHandle&, Stack* stack) {
  const c10::IValue* arguments = arguments_on(*stack);
  const FusedCall call(arguments);
  const Outline outline = check(call);
  const Tensors results = tensors_of(arguments[-2]);
  const Tensor& scales = arguments[-1].toTensor();
  check_outputs(call, outline, results, scales);
  check_output_memory(call, results);
  const Provider provider = provider_for(call, outline);
  const bool ran = provider.backend && results[0].size(1) % kScaleBlock == 0 &&
                   try_run(provider, call, LoweredProgram(call, outline, results, true, scales));
  torch::jit::drop(stack, FusedCall::kArguments + 2);
  stack->emplace_back(ran);
}

void explain_fused_kernel(const c10::OperatorHandle&, Stack* stack) {
  const FusedCall call(arguments_on(*stack));
  const Outline outline = check(call);
  std::vector<Explanation> plans;
  if (const Provider provider = provider_for(call, outline); provider.backend) {
    const Tensors written = in_written_types(call, new_results(call, outline, at::kMeta));
    const LoweredProgram lowered(call, outline, written, true);
    plans.push_back(reporting_refusals(
        [&] { return provider.backend->explain(lowered.problem(), provider.index); }));
  }
  torch::jit::drop(stack, FusedCall::kArguments);
  stack->emplace_back(records_of(plans).boxed());
}

// Python derives the gradients, but a call that needs none does not pay for it.
void fused_autograd_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  bool needs_gradient = false;
  const auto look_at = [&](const c10::IValue& argument) {
    if (!argument.isTensor() || !argument.toTensor().defined()) return;
    TORCH_CHECK_NOT_IMPLEMENTED(!argument.toTensor()._fw_grad(/*level=*/0).defined(),
                                "tilegemm.fused_gemm: forward-mode derivatives are not supported");
    needs_gradient |= argument.toTensor().requires_grad();
  };
  const c10::IValue* arguments = arguments_on(*stack);
  look_at(arguments[0]);
  for (const int list : {1, 3}) std::ranges::for_each(elements_of(arguments[list]), look_at);

  if (needs_gradient && at::GradMode::is_enabled()) {
    static const auto differentiable =
        c10::Dispatcher::singleton().findSchemaOrThrow("tilegemm::_fused_gemm_differentiable", "");
    return differentiable.callBoxed(stack);
  }
  const at::AutoDispatchBelowADInplaceOrView below;
  op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
}

template <bool kMeta>
void register_fused_kernels(torch::Library& library) {
  library.impl("_fused_gemm", torch::CppFunction::makeFromBoxedFunction<fused_kernel<kMeta>>());
  library.impl("_fused_gemm_into",
               torch::CppFunction::makeFromBoxedFunction<fused_into_kernel<kMeta>>());
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tilegemm, library) {
  library.def("_fused_gemm(" TILEGEMM_FUSED_ARGUMENTS ") -> Tensor[]",
              {at::Tag::pt2_compliant_tag});
  // A full output may be the very same view as a full input.
  library.def("_fused_gemm_into(Tensor(a!)[] outputs, " TILEGEMM_FUSED_ARGUMENTS
              ", bool fills_rest=True) -> ()");
  // The first few outputs are e4m3, and `scales` gets a matrix for each, with blocks of 1 x 128.
  // It does nothing, and returns false, unless the product's own kernel can do that.
  library.def(
      "_fused_gemm_quantized(Tensor(a!)[] outputs, Tensor(b!) scales, " TILEGEMM_FUSED_ARGUMENTS
      ") -> bool",
      torch::CppFunction::makeFromBoxedFunction<quantized_kernel>());
  library.def("_explain_fused(" TILEGEMM_FUSED_ARGUMENTS ") -> Any[]",
              torch::CppFunction::makeFromBoxedFunction<explain_fused_kernel>());
  // These two are implemented in Python.
  library.def("_fused_gemm_unfused(" TILEGEMM_FUSED_ARGUMENTS ") -> Tensor[]");
  library.def("_fused_gemm_differentiable(" TILEGEMM_FUSED_ARGUMENTS ") -> Tensor[]");
}

TORCH_LIBRARY_IMPL(tilegemm, CPU, library) { register_fused_kernels<false>(library); }
TORCH_LIBRARY_IMPL(tilegemm, CUDA, library) { register_fused_kernels<false>(library); }
TORCH_LIBRARY_IMPL(tilegemm, Meta, library) { register_fused_kernels<true>(library); }
TORCH_LIBRARY_IMPL(tilegemm, Autograd, library) {
  library.impl("_fused_gemm", torch::CppFunction::makeFromBoxedFunction<fused_autograd_kernel>());
  library.impl("_fused_gemm_into", torch::CppFunction::makeFallthrough());
}

}  // namespace tilegemm::detail
