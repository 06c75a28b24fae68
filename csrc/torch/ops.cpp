// The ops' schemas, and their kernels for every dispatch key but autograd's.
#include <ATen/autocast_mode.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include "torch/backends.h"
#include "torch/cpu.h"
#include "torch/lowering.h"
#include "torch/schemas.h"

namespace tilegemm::detail {
namespace {

void compute(const Call& call, const Outline& outline, const Outputs& outputs) {
  const Provider provider = provider_of(call.a.device());
  check_tile_has_backend(call, provider.backend);
  if (outputs.d.numel() == 0) return;
  if (!provider.backend) return run_with_aten(call, outline, outputs);
  if (call.grouped() && call.offsets.numel() == 0) {
    outputs.d.zero_();
    if (outputs.pre_activation.defined()) outputs.pre_activation.zero_();
    return;
  }
  if (call.grouped() && !is_groupable(outputs.d.scalar_type(), outline)) {
    const auto staging = [&](const Tensor& d) {
      return d.defined() ? d.new_empty(d.sizes(), epilogue_type(outline)) : d;
    };
    const Outputs staged{staging(outputs.d), staging(outputs.pre_activation)};
    compute(call, outline, staged);
    outputs.d.copy_(staged.d);
    if (staged.pre_activation.defined()) outputs.pre_activation.copy_(staged.pre_activation);
    return;
  }
  outputs.d.mutable_data_ptr();  // A lazily cloned c gets memory of its own.
  reporting_refusals([&] {
    LoweredCall(call, outline, outputs).run(*provider.backend, call.a.device(), provider.index);
  });
}

template <Schema kSchema, int kOutputs, bool kMeta>
void functional_kernel(const c10::OperatorHandle&, Stack* stack) {
  const Call call = read_call(kSchema, *stack);
  const Outline outline = check(call);
  const auto allocate = [&] {
    return at::empty_symint(outline.shape, call.a.options().dtype(outline.result_type));
  };
  Outputs outputs{allocate(), kOutputs == 2 ? allocate() : Tensor()};
  if constexpr (!kMeta) compute(call, outline, outputs);
  torch::jit::drop(stack, argument_count(kSchema));
  stack->emplace_back(std::move(outputs.d));
  if constexpr (kOutputs == 2) stack->emplace_back(std::move(outputs.pre_activation));
}

template <bool kMeta>
void in_place_kernel(const c10::OperatorHandle&, Stack* stack) {
  const Call call = read_call(Schema::kInPlace, *stack);
  const Outline outline = check(call);
  check_in_place_shape(call, outline);
  if constexpr (!kMeta) {
    check_in_place_memory(call);
    compute(call, outline, {call.c});
  }
  torch::jit::drop(stack, argument_count(Schema::kInPlace));
}

template <Schema kSchema, at::DeviceType kDevice>
void autocast_kernel(const c10::OperatorHandle& op, Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(
      at::autocast::get_autocast_dispatch_key_from_device_type(kDevice));
  const auto operands = stack->end() - argument_count(kSchema);
  for (c10::IValue* operand : {&operands[0], &operands[1]}) {
    const Tensor& tensor = operand->toTensor();
    if (!tensor.defined()) continue;
    const ScalarType type = tensor.scalar_type();
    if (type == at::kHalf || type == at::kBFloat16 || type == at::kFloat) {
      *operand =
          at::autocast::cached_cast(at::autocast::get_autocast_dtype(kDevice), tensor, kDevice);
    }
  }
  op.callBoxed(stack);
}

template <auto kKernel>
void register_boxed(torch::Library& library, const char* name) {
  library.impl(name, torch::CppFunction::makeFromBoxedFunction<kKernel>());
}

template <bool kMeta>
void register_kernels(torch::Library& library) {
  using enum Schema;
  register_boxed<functional_kernel<kGemm, 1, kMeta>>(library, "gemm");
  register_boxed<functional_kernel<kGemm, 2, kMeta>>(library, "_gemm_with_pre_activation");
  register_boxed<functional_kernel<kGrouped, 1, kMeta>>(library, "grouped_gemm");
  register_boxed<functional_kernel<kGrouped, 2, kMeta>>(library,
                                                        "_grouped_gemm_with_pre_activation");
  register_boxed<in_place_kernel<kMeta>>(library, "gemm_");
}

template <at::DeviceType kDevice>
void register_autocast(torch::Library& library) {
  for (const char* name : {"gemm", "_explain", "_candidates"}) {
    register_boxed<autocast_kernel<Schema::kGemm, kDevice>>(library, name);
  }
  for (const char* name : {"grouped_gemm", "_explain_grouped", "_grouped_candidates"}) {
    register_boxed<autocast_kernel<Schema::kGrouped, kDevice>>(library, name);
  }
}

// The kernels read the conj and neg bits, so the dispatcher need not resolve them with a copy.
void register_lazy_bits(torch::Library& library) {
  for (const char* name : {"gemm", "_gemm_with_pre_activation", "gemm_", "grouped_gemm",
                           "_grouped_gemm_with_pre_activation", "_explain", "_candidates",
                           "_explain_grouped", "_grouped_candidates"}) {
    library.impl(name, torch::CppFunction::makeFallthrough());
  }
}

}  // namespace

TORCH_LIBRARY(tilegemm, library) {
  // No flexible_layout tag: any strides work, but not all equally fast.
  const std::vector tags{at::Tag::pt2_compliant_tag};
  library.def("gemm" TILEGEMM_GEMM_ARGUMENTS " -> Tensor", tags);
  library.def("gemm_" TILEGEMM_IN_PLACE_ARGUMENTS " -> ()", tags);
  library.def("grouped_gemm" TILEGEMM_GROUPED_ARGUMENTS " -> Tensor", tags);
  library.def("_gemm_with_pre_activation" TILEGEMM_GEMM_ARGUMENTS " -> (Tensor, Tensor)", tags);
  library.def("_grouped_gemm_with_pre_activation" TILEGEMM_GROUPED_ARGUMENTS " -> (Tensor, Tensor)",
              tags);
}

TORCH_LIBRARY_IMPL(tilegemm, CPU, library) { register_kernels<false>(library); }
TORCH_LIBRARY_IMPL(tilegemm, CUDA, library) { register_kernels<false>(library); }  // And ROCm.
TORCH_LIBRARY_IMPL(tilegemm, Meta, library) { register_kernels<true>(library); }
TORCH_LIBRARY_IMPL(tilegemm, AutocastCPU, library) { register_autocast<at::kCPU>(library); }
TORCH_LIBRARY_IMPL(tilegemm, AutocastCUDA, library) { register_autocast<at::kCUDA>(library); }
TORCH_LIBRARY_IMPL(tilegemm, Conjugate, library) { register_lazy_bits(library); }
TORCH_LIBRARY_IMPL(tilegemm, Negative, library) { register_lazy_bits(library); }

}  // namespace tilegemm::detail
