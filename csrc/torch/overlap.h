// Whether strided tensors share memory.
//
// ATen's test gives up on any view with gaps. Blocked factorisations update one block of a matrix
// from its neighbours, whose rows interleave with it, so the answer has to be exact.
#pragma once

#include <ATen/core/Tensor.h>

namespace tilegemm::detail {

bool is_same_view(const at::Tensor& x, const at::Tensor& y);

// Both answer true for strides so contrived that a bounded search can't decide.
bool overlaps_itself(const at::Tensor& tensor);
bool overlap(const at::Tensor& first, const at::Tensor& second);

}  // namespace tilegemm::detail
