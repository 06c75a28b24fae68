// Describes tensors to the back end, which knows two levels of batch and no more.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <span>

#include "plan/backend.h"

namespace tilegemm::detail {

// Which matrix axes a tensor's last dimensions are. The dimensions before them are its batch.
struct Axes {
  bool rows = true;
  bool columns = true;

  int count() const { return rows + columns; }
};

// Positions count from the end, as in broadcasting.
int64_t stride_from_end(const at::Tensor& tensor, int64_t position);

// Without its batch. A meta tensor stands for a new, aligned one. The data is never null.
Matrix matrix_of(const at::Tensor& tensor, DType type, Axes axes);

// The rows of the result, or the depth of the product, cut at `offsets`.
Groups groups_of(const at::Tensor& offsets, Groups::Axis axis);

class BatchedProblem {
 public:
  BatchedProblem() = default;
  BatchedProblem(const BatchedProblem&) = delete;

  // With more than two batch levels, the first of several problems that differ only in addresses.
  const Problem& problem() const { return problem_; }

  // Launches on the current stream of `device`, which the back end knows as `index`.
  void run(const Backend& backend, at::Device device, int index);

 protected:
  // A matrix of problem_ that a batch dimension can step through.
  struct Member {
    Matrix* matrix;
    const at::Tensor* tensor;
    Axes axes = {};
    bool spans_rows = false;  // It serves all rows of one matrix, so it can't gain a row stride.
  };

  void describe_batch(at::IntArrayRef sizes, std::span<const Member> members);

  Problem problem_;

 private:
  static constexpr size_t kMostMembers = 4 + kOutputSlots + kInputSlots;

  struct BatchAxis {
    int64_t size = 1;
    std::array<int64_t, kMostMembers> strides{};
  };

  void merge_axes();
  void fold_axes_into_rows(std::span<const Member> members);
  void choose_batch_levels(std::span<const Member> members);
  void step(const BatchAxis& axis, int64_t count);

  c10::SmallVector<BatchAxis, 4> axes_;  // In the end, only those that `run` loops over.
  c10::SmallVector<Matrix*, kMostMembers> members_;
};

}  // namespace tilegemm::detail
