// The private ops behind explain(), tiles() and the tuner.
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include "torch/backends.h"
#include "torch/lowering.h"
#include "torch/records.h"
#include "torch/schemas.h"

namespace tilegemm::detail {
namespace {

// Empty where no kernel of ours would run.
std::vector<Explanation> plans_of(const Call& call, bool all_candidates) {
  const Outline outline = check(call);
  const Provider provider = provider_of(call.a.device());
  check_tile_has_backend(call, provider.backend);
  const bool is_staged = call.grouped() && !is_groupable(outline.result_type, outline);
  const ScalarType type = is_staged ? epilogue_type(outline) : outline.result_type;
  const Outputs outputs{at::empty_symint(outline.shape, at::TensorOptions(at::kMeta).dtype(type))};
  const bool has_no_groups = call.grouped() && call.offsets.numel() == 0;
  if (!provider.backend || outputs.d.numel() == 0 || has_no_groups) return {};
  const LoweredCall lowered(call, outline, outputs);
  return reporting_refusals([&] {
    return all_candidates
               ? provider.backend->candidates(lowered.problem(), provider.index)
               : std::vector{provider.backend->explain(lowered.problem(), provider.index)};
  });
}

template <Schema kSchema, bool kAllCandidates>
void explain_kernel(const c10::OperatorHandle&, Stack* stack) {
  const Call call = read_call(kSchema, *stack);
  torch::jit::drop(stack, argument_count(kSchema));
  stack->emplace_back(records_of(plans_of(call, kAllCandidates)).boxed());
}

void tiles_kernel(const c10::OperatorHandle&, Stack* stack) {
  const auto [backend, index] = provider_of(stack->back().toDevice());
  Records records;
  for (const TileSummary& tile : backend ? backend->tiles(index) : std::vector<TileSummary>()) {
    std::vector<std::string> types;
    for (const DType type : tile.types) types.push_back(python_name(to_scalar_type(type)));
    records.add({{"name", tile.name},
                 {"family", tile.family},
                 {"dtypes", types},
                 {"block_m", tile.block_m},
                 {"block_n", tile.block_n},
                 {"block_k", tile.block_k}});
  }
  stack->back() = records.boxed();
}

}  // namespace

Records records_of(const std::vector<Explanation>& plans) {
  Records records;
  for (const Explanation& plan : plans) {
    records.add({{"plan", plan.plan},
                 {"tile", plan.tile},
                 {"key", plan.key},
                 {"split_k", plan.split_k},
                 {"slices", plan.slices},
                 {"scratch_bytes", plan.scratch_bytes},
                 {"swapped", plan.swapped},
                 {"copies_a", plan.copies_a},
                 {"copies_b", plan.copies_b},
                 {"quantizes", plan.quantizes},
                 {"tuned", plan.tuned},
                 {"predicted_microseconds", plan.predicted_microseconds}});
    if (!plan.kernel_variant.empty()) records.extend_last("kernel_variant", plan.kernel_variant);
  }
  return records;
}

TORCH_LIBRARY_FRAGMENT(tilegemm, library) {
  using enum Schema;
  using Kernel = torch::CppFunction;
  library.def("_explain" TILEGEMM_GEMM_ARGUMENTS " -> Any[]",
              Kernel::makeFromBoxedFunction<explain_kernel<kGemm, false>>());
  library.def("_candidates" TILEGEMM_GEMM_ARGUMENTS " -> Any[]",
              Kernel::makeFromBoxedFunction<explain_kernel<kGemm, true>>());
  library.def("_explain_grouped" TILEGEMM_GROUPED_ARGUMENTS " -> Any[]",
              Kernel::makeFromBoxedFunction<explain_kernel<kGrouped, false>>());
  library.def("_grouped_candidates" TILEGEMM_GROUPED_ARGUMENTS " -> Any[]",
              Kernel::makeFromBoxedFunction<explain_kernel<kGrouped, true>>());
  library.def("_tiles(Device device) -> Any[]", Kernel::makeFromBoxedFunction<tiles_kernel>());
}

}  // namespace tilegemm::detail
