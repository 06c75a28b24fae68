// The private ops behind explain(), tiles() and the tuner. Their records have the fields of
// Python's `Plan` and `Tile`.
#include <torch/library.h>

#include "torch/backends.h"
#include "torch/records.h"
#include "torch/run.h"
#include "torch/schema.h"

namespace tilegemm::detail {
namespace {

// Each plan comes with the variant of its program's kernel, and with its predicted standing.
void plans_kernel(const c10::OperatorHandle&, Stack* stack) {
  Call call = kPlans.read(*stack);
  const auto arguments = torch::jit::last(*stack, kPlans.argument_count);
  auto plans = new_list();
  for (const Explanation& plan :
       plans_of(call, check(call), arguments[0].toDevice(), arguments[1].toBool())) {
    const Record record =
        record_of({{"plan", plan.plan},
                   {"tile", plan.tile},
                   {"key", plan.key},
                   {"split_k", plan.split_k},
                   {"slices", plan.slices},
                   {"scratch_bytes", plan.scratch_bytes},
                   {"swapped", plan.swapped},
                   {"copies_a", plan.copies_a},
                   {"copies_b", plan.copies_b},
                   {"quantizes", plan.quantizes},
                   {"decodes", plan.decodes.empty() ? c10::IValue() : plan.decodes},
                   {"tuned", plan.tuned},
                   {"predicted_microseconds", plan.predicted_microseconds}});
    plans.push_back(
        c10::ivalue::Tuple::create(record, plan.kernel_variant, plan.keeps_up, plan.beats_vendor));
  }
  torch::jit::drop(stack, kPlans.argument_count);
  stack->emplace_back(plans);
}

void tiles_kernel(const c10::OperatorHandle&, Stack* stack) {
  const auto [backend, index] = provider_of(stack->back().toDevice());
  auto records = new_list();
  for (const TileSummary& tile : backend ? backend->tiles(index) : std::vector<TileSummary>()) {
    std::vector<std::string> types;
    for (const DType type : tile.types) types.push_back(name_of(type));
    records.push_back(record_of({{"name", tile.name},
                                 {"family", tile.family},
                                 {"dtypes", types},
                                 {"block_m", tile.block_m},
                                 {"block_n", tile.block_n},
                                 {"block_k", tile.block_k},
                                 {"decodes", tile.decodes}}));
  }
  stack->back() = records;
}

// Where ATen stands in for our kernels, there is nothing to measure either.
bool is_fitted(at::Device device) {
  const auto [backend, index] = provider_of(device);
  return !backend || backend->summary(index).is_fitted;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tilegemm, library) {
  using Kernel = torch::CppFunction;
  library.def(kPlans.text, Kernel::makeFromBoxedFunction<plans_kernel>());
  for (const auto key : {c10::DispatchKey::Conjugate, c10::DispatchKey::Negative}) {
    library.impl("_plans", torch::dispatch(key, Kernel::makeFallthrough()));
  }
  library.def("_tiles(Device device) -> Any[]", Kernel::makeFromBoxedFunction<tiles_kernel>());
  library.def("_is_fitted(Device device) -> bool", is_fitted);
}

}  // namespace tilegemm::detail
