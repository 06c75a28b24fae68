// Describes tensors to the back end, which knows two levels of batch and no more.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <array>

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

// Without its batch. A meta tensor stands for one in new, aligned memory. The data is never null.
Matrix matrix_of(const at::Tensor& tensor, DType type, Axes axes);

class BatchedProblem {
 public:
  BatchedProblem() = default;
  BatchedProblem(const BatchedProblem&) = delete;

  // With more than two batch levels, the first of several problems that differ only in addresses.
  const Problem& problem() const { return problem_; }

  // Throws unless it can run all of them.
  void check_forced_plan(const Backend& backend, int index);

  // Launches on the current stream of `device`, which the back end knows as `index`.
  void run(const Backend& backend, at::Device device, int index);

 protected:
  // Fills in a matrix of problem_. One that `spans_rows` serves all rows of the result at once.
  void describe(Matrix& matrix, const at::Tensor& tensor, DType type, Axes axes, bool spans_rows);

  // One of these comes last, if there are several matrices.
  void describe_groups(const at::Tensor& offsets, Groups::Axis axis);
  void describe_batch(at::IntArrayRef sizes);

  Problem problem_;

 private:
  static constexpr size_t kMostMembers =
      1 + kMostTerms * (1 + 2 * kMostProducts) + kOutputSlots + kInputSlots;

  struct Member {
    Matrix* matrix;
    const at::Tensor* tensor;
    Axes axes;
    bool spans_rows;
  };

  struct BatchAxis {
    int64_t size = 1;
    std::array<int64_t, kMostMembers> strides{};
  };

  void merge_axes();
  void fold_axes_into_rows();
  void choose_batch_levels();
  void for_each_problem(c10::function_ref<void()> visit);
  void step(const BatchAxis& axis, int64_t count);

  c10::SmallVector<BatchAxis, 4> axes_;  // In the end, only those that are looped over.
  c10::SmallVector<Member, kMostMembers> members_;
};

}  // namespace tilegemm::detail
