// Turns a checked call into the back end's Problem, without touching a or b.
#pragma once

#include <array>

#include "plan/backend.h"
#include "torch/checks.h"

namespace tilegemm::detail {

ScalarType epilogue_type(const Signature& signature);

// Whether the grouped kernels can write a result, or read a bias, of this type.
bool is_groupable(ScalarType type, const Signature& signature);

class LoweredCall {
 public:
  // The result must not be empty. Meta outputs stand for new, aligned ones. `call` must outlive
  // this.
  LoweredCall(const Call& call, const Signature& signature, const Outputs& outputs);

  // With more than two batch levels, the first of several problems that differ only in addresses.
  const Problem& problem() const { return problem_; }

  // Launches on the current stream of `device`, which the back end knows as `index`.
  void run(const Backend& backend, at::Device device, int index) const;

 private:
  static constexpr size_t kMatrices = 7;  // Those that a batch dimension can step through.

  struct BatchAxis {
    int64_t size = 1;
    std::array<int64_t, kMatrices> strides{};
  };

  static std::array<Matrix*, kMatrices> batched_matrices(Problem& problem);

  void describe_dense(const Call& call, const Outputs& outputs);
  void describe_groups(const Call& call, const Outputs& outputs);
  void merge_axes();
  void fold_axes_into_rows();
  void choose_batch_levels();

  Problem problem_;
  c10::SmallVector<BatchAxis, 4> axes_;  // In the end, only those that `run` loops over.

  // The call's own tensors, or copies that the back end can read.
  Tensor c_;
  Tensor bias_;
  Tensor a_scale_;
  Tensor b_scale_;
  Tensor offsets_;
};

}  // namespace tilegemm::detail
