// The private ops behind explain(), tiles() and the tuner. Each returns a list of JSON objects.
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include "torch/backends.h"
#include "torch/json.h"
#include "torch/lowering.h"
#include "torch/schemas.h"

namespace tilegemm::detail {
namespace {

void write_plan(std::ostream& out, const Explanation& plan) {
  out << R"({"plan":)" << std::quoted(plan.plan) << R"(,"tile":)" << std::quoted(plan.tile)
      << R"(,"key":)" << std::quoted(plan.key) << R"(,"split_k":)" << plan.split_k
      << R"(,"slices":)" << plan.slices << R"(,"scratch_bytes":)" << plan.scratch_bytes
      << R"(,"swapped":)" << plan.swapped << R"(,"copies_a":)" << plan.copies_a << R"(,"copies_b":)"
      << plan.copies_b << R"(,"tuned":)" << plan.tuned << R"(,"predicted_microseconds":)"
      << plan.predicted_microseconds << '}';
}

void write_tile(std::ostream& out, const TileSummary& tile) {
  const auto write_type = [](std::ostream& list, DType type) {
    list << std::quoted(python_name(to_scalar_type(type)));
  };
  out << R"({"name":)" << std::quoted(tile.name) << R"(,"family":)" << std::quoted(tile.family)
      << R"(,"dtypes":)" << json_list(tile.types, write_type) << R"(,"block_m":)" << tile.block_m
      << R"(,"block_n":)" << tile.block_n << R"(,"block_k":)" << tile.block_k << '}';
}

// Empty where no kernel of ours would run.
std::vector<Explanation> plans_of(const Call& call, bool all_candidates) {
  const Signature signature = check(call);
  const Target target = target_of(call.a.device());
  check_tile_has_backend(call, target.backend);
  const Outputs outputs{
      at::empty_symint(signature.shape, at::TensorOptions(at::kMeta).dtype(signature.result_type))};
  if (!target.backend || outputs.d.numel() == 0) return {};
  const LoweredCall lowered(call, signature, outputs);
  return reporting_refusals([&] {
    return all_candidates ? target.backend->candidates(lowered.problem(), target.index)
                          : std::vector{target.backend->explain(lowered.problem(), target.index)};
  });
}

template <bool kAllCandidates>
void explain_kernel(const c10::OperatorHandle&, Stack* stack) {
  const Call call = read_call(Schema::kGemm, *stack);
  torch::jit::drop(stack, argument_count(Schema::kGemm));
  stack->emplace_back(json_list(plans_of(call, kAllCandidates), write_plan));
}

std::string tiles_of(at::Device device) {
  const Target target = target_of(device);
  return json_list(
      target.backend ? target.backend->tiles(target.index) : std::vector<TileSummary>(),
      write_tile);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tilegemm, library) {
  library.def("_explain" TILEGEMM_GEMM_ARGUMENTS " -> str",
              torch::CppFunction::makeFromBoxedFunction<explain_kernel<false>>());
  library.def("_candidates" TILEGEMM_GEMM_ARGUMENTS " -> str",
              torch::CppFunction::makeFromBoxedFunction<explain_kernel<true>>());
  library.def("_tiles(Device device) -> str", tiles_of);
}

}  // namespace tilegemm::detail
