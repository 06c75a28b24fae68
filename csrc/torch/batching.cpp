#include "torch/batching.h"

#include <algorithm>

#include "torch/backends.h"

namespace tilegemm::detail {
namespace {

// The planner looks at alignment, and at whether two matrices are the same.
void* data_of(const at::Tensor& tensor) {
  alignas(256) static char never_touched;
  if (tensor.numel() == 0) return &never_touched;
  if (!tensor.is_meta()) return const_cast<void*>(tensor.const_data_ptr());
  const auto storage = reinterpret_cast<uintptr_t>(tensor.storage().unsafeGetStorageImpl());
  return reinterpret_cast<void*>((storage << 8) + tensor.storage_offset() * tensor.element_size());
}

}  // namespace

int64_t stride_from_end(const at::Tensor& tensor, int64_t position) {
  if (!tensor.defined()) return 0;
  const int64_t axis = tensor.dim() - 1 - position;
  return axis < 0 || tensor.sizes()[axis] == 1 ? 0 : tensor.strides()[axis];
}

Matrix matrix_of(const at::Tensor& tensor, DType type, Axes axes) {
  return {.data = data_of(tensor),
          .row_stride = axes.rows ? stride_from_end(tensor, axes.columns) : 0,
          .column_stride = axes.columns ? stride_from_end(tensor, 0) : 0,
          .type = type,
          .negated = tensor.is_neg(),
          .conjugated = tensor.is_conj()};
}

void BatchedProblem::describe(Matrix& matrix, const at::Tensor& tensor, DType type, Axes axes,
                              bool spans_rows) {
  matrix = matrix_of(tensor, type, axes);
  members_.push_back({&matrix, &tensor, axes, spans_rows});
}

void BatchedProblem::describe_groups(const at::Tensor& offsets, Groups::Axis axis) {
  problem_.groups = {.axis = axis,
                     .type = offsets.scalar_type() == at::kInt ? DType::kInt32 : DType::kInt64,
                     .ends = offsets.const_data_ptr(),
                     .stride = offsets.stride(0),
                     .count = offsets.size(0)};
  for (const Member& member : members_) {
    member.matrix->inner_stride = stride_from_end(*member.tensor, member.axes.count());
  }
}

void BatchedProblem::describe_batch(at::IntArrayRef sizes) {
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] == 1) continue;
    BatchAxis& axis = axes_.emplace_back(BatchAxis{sizes[i]});
    const int64_t level = sizes.size() - 1 - i;
    for (size_t j = 0; j < members_.size(); ++j) {
      axis.strides[j] = stride_from_end(*members_[j].tensor, level + members_[j].axes.count());
    }
  }
  merge_axes();
  fold_axes_into_rows();
  choose_batch_levels();
}

void BatchedProblem::merge_axes() {
  for (size_t i = axes_.size(); i-- > 1;) {
    BatchAxis& outer = axes_[i - 1];
    const BatchAxis& inner = axes_[i];
    if (std::ranges::equal(outer.strides, inner.strides,
                           [&](int64_t x, int64_t y) { return x == y * inner.size; })) {
      outer = {outer.size * inner.size, inner.strides};
      axes_.erase(axes_.begin() + i);
    }
  }
}

// Matrices that share b, and whose rows follow on from one another, are one taller matrix.
void BatchedProblem::fold_axes_into_rows() {
  for (size_t i = axes_.size(); i-- > 0;) {
    const BatchAxis& axis = axes_[i];
    bool folds = true;
    for (size_t j = 0; j < members_.size(); ++j) {
      const int64_t following_on = problem_.m * members_[j].matrix->row_stride;
      folds &= members_[j].spans_rows ? axis.strides[j] == 0
                                      : problem_.m == 1 || axis.strides[j] == following_on;
    }
    if (!folds) continue;
    for (size_t j = 0; j < members_.size() && problem_.m == 1; ++j) {
      if (!members_[j].spans_rows) members_[j].matrix->row_stride = axis.strides[j];
    }
    problem_.m *= axis.size;
    axes_.erase(axes_.begin() + i);
  }
}

// The two longest axes go to the back end, in their order.
void BatchedProblem::choose_batch_levels() {
  decltype(axes_) looped;
  while (axes_.size() > 2) {
    const auto shortest = std::ranges::min_element(axes_, {}, &BatchAxis::size);
    looped.push_back(*shortest);
    axes_.erase(shortest);
  }
  const BatchAxis inner = axes_.empty() ? BatchAxis{} : axes_.back();
  const BatchAxis outer = axes_.size() < 2 ? BatchAxis{} : axes_.front();
  problem_.batch = {outer.size, inner.size};
  for (size_t j = 0; j < members_.size(); ++j) {
    members_[j].matrix->outer_stride = outer.strides[j];
    members_[j].matrix->inner_stride = inner.strides[j];
  }
  axes_ = looped;
}

// A later problem may be worse aligned than the first.
void BatchedProblem::check_forced_plan(const Backend& backend, int index) {
  if (!axes_.empty() && !problem_.forced.empty())
    for_each_problem([&] { backend.explain(problem_, index); });
}

void BatchedProblem::run(const Backend& backend, at::Device device, int index) {
  check_forced_plan(backend, index);
  for_each_problem([&] {
    LaunchScope scope(device, index);
    backend.run(problem_, scope.stream(), scope);
  });
}

void BatchedProblem::for_each_problem(c10::function_ref<void()> visit) {
  if (axes_.empty()) return visit();
  const BatchAxis axis = axes_.pop_back_val();
  for (int64_t i = 0; i < axis.size; ++i) {
    for_each_problem(visit);
    step(axis, 1);
  }
  step(axis, -axis.size);
  axes_.push_back(axis);
}

void BatchedProblem::step(const BatchAxis& axis, int64_t count) {
  for (size_t j = 0; j < members_.size(); ++j) {
    Matrix& matrix = *members_[j].matrix;
    matrix.data = static_cast<char*>(matrix.data) + count * axis.strides[j] * size_of(matrix.type);
  }
}

}  // namespace tilegemm::detail
