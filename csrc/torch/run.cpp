#include "torch/run.h"

#include <ATen/ops/empty.h>

#include "torch/backends.h"
#include "torch/lower.h"
#include "torch/python.h"

namespace tilegemm::detail {
namespace {

// Has no back end where no kernel of ours would run.
Provider provider_for(const Call& call, const Outline& outline, at::Device device) {
  const Provider provider = provider_of(device);
  TORCH_CHECK(provider.backend || call.tile.empty(), "tilegemm.", call.name(), ": tile is '",
              call.tile, "', but must be None for CPU tensors: tiles run only on a GPU");
  const bool is_empty = std::ranges::count(c10::asIntArrayRefUnchecked(outline.shape), 0) > 0 ||
                        (call.grouped() && call.offsets.numel() == 0);
  return is_empty ? Provider{} : provider;
}

Tensors in_written_types(const Call& call, const Outline& outline) {
  Tensors written = call.outputs;
  for (size_t i = 0; i < written.size() && !call.result_scales.defined(); ++i) {
    Tensor& it = written[i];
    const ScalarType type = written_type(call, outline, i);
    if (type != it.scalar_type())
      it = call.fills_rest ? it.new_empty(it.sizes(), type) : it.to(type);
  }
  return written;
}

}  // namespace

void allocate_outputs(Call& call, const Outline& outline, size_t count, at::Device device) {
  for (size_t i = 0; i < count; ++i) {
    const auto options = at::TensorOptions(device).dtype(result_of(call, outline, i).type);
    call.outputs.push_back(at::empty_symint(result_shape(call, outline, i), options));
  }
}

bool try_kernels(Call& call, const Outline& outline) {
  const at::Device device = call.device();
  const auto [backend, index] = provider_for(call, outline, device);
  fill_formula_slots(call);
  if (!backend) return false;
  const Tensors written = in_written_types(call, outline);
  try {
    reporting_refusals(
        [&] { LoweredCall(call, outline, written, device).run(*backend, device, index); });
  } catch (const NoKernel&) {
    return false;
  }
  for (size_t i = 0; i < written.size(); ++i) {
    if (!written[i].is_same(call.outputs[i])) call.outputs[i].copy_(written[i]);
  }
  return true;
}

void run(Call& call, const Outline& outline) {
  if (try_kernels(call, outline) || std::ranges::none_of(call.outputs, &Tensor::numel)) return;
  python::run_unfused(call, outline.operand_type);
}

std::vector<Explanation> plans_of(Call& call, const Outline& outline, at::Device device,
                                  bool all_candidates) {
  const auto [backend, index] = provider_for(call, outline, device);
  if (!backend) return {};
  fill_formula_slots(call);
  allocate_outputs(call, outline, call.program ? call.program->results.size() : 1, at::kMeta);
  const Tensors written = in_written_types(call, outline);
  LoweredCall lowered(call, outline, written, device);
  return reporting_refusals([&] {
    lowered.check_forced_plan(*backend, index);
    return all_candidates ? backend->candidates(lowered.problem(), index)
                          : std::vector{backend->explain(lowered.problem(), index)};
  });
}

}  // namespace tilegemm::detail
