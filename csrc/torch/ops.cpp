// The ops that take a Call, and their kernels for every dispatch key but autograd's.
#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include "torch/run.h"
#include "torch/schema.h"

namespace tilegemm::detail {
namespace {

template <const Schema& kSchema, bool kMeta>
void product_kernel(const c10::OperatorHandle& op, Stack* stack) {
  Call call = kSchema.read(*stack);
  const Outline outline = check(call);
  const size_t returned = op.schema().returns().size();
  if (returned) {
    allocate_outputs(call, outline, call.program ? call.program->results.size() : returned,
                     call.device());
  } else if (!kMeta) {
    check_output_memory(call);
    for (const Tensor& output : call.outputs) {
      if (call.program) output.unsafeGetTensorImpl()->bump_version();  // autograd.cpp does gemm_'s.
      output.mutable_data_ptr();  // A lazily cloned one gets memory of its own.
    }
  }
  if (!kMeta) run(call, outline);

  torch::jit::drop(stack, kSchema.argument_count);
  if (returned && call.program) return void(stack->emplace_back(c10::List<Tensor>(call.outputs)));
  std::move(call.outputs.begin(), call.outputs.begin() + returned, std::back_inserter(*stack));
}

void quantized_kernel(const c10::OperatorHandle&, Stack* stack) {
  Call call = kFusedQuantized.read(*stack);
  const Outline outline = check(call);
  check_output_memory(call);
  const bool ran = outline.shape.back() % kScaleBlock == 0 && try_kernels(call, outline);
  torch::jit::drop(stack, kFusedQuantized.argument_count);
  stack->emplace_back(ran);
}

template <const Schema& kSchema, at::DeviceType kDevice>
void autocast_kernel(const c10::OperatorHandle& op, Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(
      at::autocast::get_autocast_dispatch_key_from_device_type(kDevice));
  const auto operands = stack->end() - kSchema.argument_count;
  for (c10::IValue* operand : {&operands[0], &operands[1]}) {
    const Tensor& tensor = operand->toTensor();
    if (!tensor.defined() || !is_float32_or_16_bit(tensor.scalar_type())) continue;
    *operand =
        at::autocast::cached_cast(at::autocast::get_autocast_dtype(kDevice), tensor, kDevice);
  }
  op.callBoxed(stack);
}

// Autocast remembers its casts of parameters, but not of their views. So a layer casts its weight
// here before it transposes it, and a region holds one copy however often the layer is called.
Tensor cast_weight(const Tensor& weight) {
  const at::DeviceType device = weight.device().type();
  return at::autocast::cached_cast(at::autocast::get_autocast_dtype(device), weight, device);
}

template <const Schema& kSchema>
void define_product(torch::Library& library) {
  using enum c10::DispatchKey;
  using Kernel = torch::CppFunction;
  const std::string name = torch::schema(kSchema.text).name();
  const auto add = [&](c10::DispatchKey key, Kernel&& kernel) {
    library.impl(name.c_str(), torch::dispatch(key, std::move(kernel)));
  };
  // No flexible_layout tag: any strides work, but not all equally fast.
  library.def(kSchema.text, {at::Tag::pt2_compliant_tag});
  add(CPU, Kernel::makeFromBoxedFunction<product_kernel<kSchema, false>>());
  add(CUDA, Kernel::makeFromBoxedFunction<product_kernel<kSchema, false>>());  // And ROCm.
  add(Meta, Kernel::makeFromBoxedFunction<product_kernel<kSchema, true>>());
  if (&kSchema == &kFused || &kSchema == &kFusedInto) return;

  // The formula reads the conj and neg bits, so the dispatcher need not resolve them with a copy.
  add(Conjugate, Kernel::makeFallthrough());
  add(Negative, Kernel::makeFallthrough());
  if (&kSchema != &kGemm && &kSchema != &kGrouped) return;
  add(AutocastCPU, Kernel::makeFromBoxedFunction<autocast_kernel<kSchema, at::kCPU>>());
  add(AutocastCUDA, Kernel::makeFromBoxedFunction<autocast_kernel<kSchema, at::kCUDA>>());
}

}  // namespace

TORCH_LIBRARY(tilegemm, library) {
  define_product<kGemm>(library);
  define_product<kGemmInPlace>(library);
  define_product<kGrouped>(library);
  define_product<kGemmWithPreActivation>(library);
  define_product<kGroupedWithPreActivation>(library);
  define_product<kEncodedGemm>(library);
  define_product<kFused>(library);
  define_product<kFusedInto>(library);
  library.def(kFusedQuantized.text, torch::CppFunction::makeFromBoxedFunction<quantized_kernel>());
  library.def("_cast_weight(Tensor(a) weight) -> Tensor(a)", cast_weight);
}

}  // namespace tilegemm::detail
