#include "torch/overlap.h"

#include <algorithm>
#include <numeric>

namespace tilegemm::detail {
namespace {

// Decides whether a sum of terms stride * index, each index from 0 to its `last`, can hit a target.
class StridedSum {
 public:
  void add(int64_t stride, int64_t last) {
    if (stride == 0 || last == 0) return;
    reach_ += stride * last;
    for (Term& term : terms_) {
      if (term.stride == stride) {
        term.last += last;
        return;
      }
    }
    terms_.push_back({stride, last});
  }

  int64_t reach() const { return reach_; }

  bool can_equal(int64_t target) {
    if (target < 0 || target > reach_) return false;
    std::sort(terms_.begin(), terms_.end(), [](Term x, Term y) { return x.stride > y.stride; });
    return search(0, target, reach_);
  }

 private:
  struct Term {
    int64_t stride;
    int64_t last;
  };

  // The largest stride leaves the fewest indices from which the other terms can make up the rest.
  bool search(size_t first, int64_t target, int64_t reach) {
    if (first == terms_.size()) return target == 0;
    if (--steps_left_ < 0) return true;
    int64_t divisor = 0;
    for (size_t i = first; i < terms_.size(); ++i) divisor = std::gcd(divisor, terms_[i].stride);
    if (target % divisor != 0) return false;
    const auto [stride, last] = terms_[first];
    const int64_t rest = reach - stride * last;
    for (int64_t index = std::min(last, target / stride);
         index >= 0 && target - stride * index <= rest; --index) {
      if (search(first + 1, target - stride * index, rest)) return true;
    }
    return false;
  }

  c10::SmallVector<Term, 12> terms_;
  int64_t reach_ = 0;
  int steps_left_ = 1 << 20;
};

void add_byte_offsets(StridedSum& sum, const at::Tensor& tensor) {
  const int64_t bytes = tensor.element_size();
  for (int64_t axis = 0; axis < tensor.dim(); ++axis) {
    sum.add(tensor.stride(axis) * bytes, tensor.size(axis) - 1);
  }
  sum.add(1, bytes - 1);
}

int64_t address_of(const at::Tensor& tensor) {
  return reinterpret_cast<intptr_t>(tensor.const_data_ptr());
}

}  // namespace

bool is_same_view(const at::Tensor& x, const at::Tensor& y) {
  return x.const_data_ptr() == y.const_data_ptr() && x.dtype() == y.dtype() &&
         x.sizes() == y.sizes() && x.strides() == y.strides();
}

bool overlaps_itself(const at::Tensor& tensor) {
  if (tensor.numel() == 0 || tensor.is_non_overlapping_and_dense()) return false;
  // Two elements coincide if their indices first differ along `axis`, by 1 or more, and the later
  // axes, each differing by -last to last, cancel that.
  for (int64_t axis = 0; axis < tensor.dim(); ++axis) {
    if (tensor.size(axis) == 1) continue;
    StridedSum sum;
    sum.add(tensor.stride(axis), tensor.size(axis) - 2);
    int64_t target = -tensor.stride(axis);
    for (int64_t later = axis + 1; later < tensor.dim(); ++later) {
      sum.add(tensor.stride(later), 2 * (tensor.size(later) - 1));
      target += tensor.stride(later) * (tensor.size(later) - 1);
    }
    if (sum.can_equal(target)) return true;
  }
  return false;
}

bool overlap(const at::Tensor& first, const at::Tensor& second) {
  if (first.numel() == 0 || second.numel() == 0) return false;
  // Counting the second tensor's bytes back from its last one makes every term positive.
  StridedSum sum;
  add_byte_offsets(sum, second);
  const int64_t target = address_of(second) + sum.reach() - address_of(first);
  add_byte_offsets(sum, first);
  return sum.can_equal(target);
}

}  // namespace tilegemm::detail
