// A sum of products, as a kernel sees it. The terms lie end to end along the launch's K, each from
// a whole step on, so a split cuts a sum as it does any other product.
#pragma once

#include <type_traits>

#include "kernels/schedule.h"
#include "tile/arch.h"

namespace tilegemm::detail {

template <class Config>
using LaunchOf = std::conditional_t<Config::kSums, SumLaunch, Launch>;

// Calls multiply(operands, the item's part of them), with the whole block.
template <class Multiply>
TILEGEMM_DEVICE void for_each_term(const Launch& launch, const WorkItem& item, Multiply multiply) {
  multiply(launch, item);
}

template <class Multiply>
TILEGEMM_DEVICE void for_each_term(const SumLaunch& sum, const WorkItem& item, Multiply multiply) {
  TILEGEMM_NO_UNROLL
  for (int index = 0; index < sum.count; ++index) {
    const LaunchTerm& term = sum.terms[index];
    WorkItem part = item;
    part.k_begin = larger<int64_t>(item.k_begin - term.k_begin, 0);
    part.k_end = smaller(item.k_end - term.k_begin, term.k);
    if (part.k_begin >= part.k_end) continue;
    multiply(term, part);
    arch::sync_block();  // The next term refills the stages.
  }
}

}  // namespace tilegemm::detail
