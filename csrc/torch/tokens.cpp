// The private ops with which mixture_of_experts moves tokens. Each of T tokens makes k choices, and
// `row_of_choice`, (T, k), is a permutation that gives each choice its row among the experts'.
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include "torch/backends.h"
#include "torch/checks.h"

namespace tilegemm::detail {
namespace {

void check_move(const Tensor& source, const Tensor& row_of_choice, bool collects) {
  const ScalarType type = source.scalar_type();
  TORCH_CHECK(source.dim() == 2 && c10::isFloatingType(type) && c10::elementSize(type) > 1,
              "tilegemm: tokens must be a floating matrix, of 16 bits or more");
  TORCH_CHECK(row_of_choice.dim() == 2 && row_of_choice.scalar_type() == at::kLong &&
                  row_of_choice.is_contiguous() && row_of_choice.device() == source.device() &&
                  source.size(0) == (collects ? row_of_choice.numel() : row_of_choice.size(0)),
              "tilegemm: row_of_choice must be (T, k), int64, contiguous and beside the tokens");
}

// False where no kernel of ours would run.
bool try_move(const Tensor& tokens, const Tensor& rows, const Tensor& row_of_choice,
              bool collects) {
  const Provider provider = provider_of(tokens.device());
  if (!provider.backend || rows.numel() == 0) return false;
  const auto describe = [](const Tensor& tensor) {
    return Matrix{.data = const_cast<void*>(tensor.const_data_ptr()),
                  .row_stride = tensor.stride(0),
                  .column_stride = tensor.stride(1),
                  .type = *to_dtype(tensor.scalar_type())};
  };
  const LaunchScope scope(tokens.device(), provider.index);
  provider.backend->move_tokens({.tokens = describe(tokens),
                                 .rows = describe(rows),
                                 .row_of_choice = row_of_choice.const_data_ptr<int64_t>(),
                                 .count = tokens.size(0),
                                 .choices = row_of_choice.size(1),
                                 .width = tokens.size(1),
                                 .collects = collects},
                                scope.stream());
  return true;
}

Tensor spread_tokens(const Tensor& tokens, const Tensor& row_of_choice) {
  check_move(tokens, row_of_choice, false);
  Tensor rows = at::empty({row_of_choice.numel(), tokens.size(1)}, tokens.options());
  if (try_move(tokens, rows, row_of_choice, false)) return rows;
  return rows.index_put_({row_of_choice}, tokens.unsqueeze(1));
}

Tensor collect_tokens(const Tensor& rows, const Tensor& row_of_choice) {
  check_move(rows, row_of_choice, true);
  const Tensor tokens = at::empty({row_of_choice.size(0), rows.size(1)}, rows.options());
  if (try_move(tokens, rows, row_of_choice, true)) return tokens;
  return rows.index({row_of_choice}).sum(1);
}

void register_moves(torch::Library& library) {
  library.impl("_spread_tokens", spread_tokens);
  library.impl("_collect_tokens", collect_tokens);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tilegemm, library) {
  library.def("_spread_tokens(Tensor tokens, Tensor row_of_choice) -> Tensor");
  library.def("_collect_tokens(Tensor rows, Tensor row_of_choice) -> Tensor");
}

TORCH_LIBRARY_IMPL(tilegemm, CPU, library) { register_moves(library); }
TORCH_LIBRARY_IMPL(tilegemm, CUDA, library) { register_moves(library); }

}  // namespace tilegemm::detail
