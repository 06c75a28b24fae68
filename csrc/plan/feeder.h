// Gives a slice's operands the form that the plan's tile takes: as they are, or packed, quantised
// or decoded into the scratch.
#pragma once

#include <tuple>

#include "passes/passes.h"
#include "plan/slices.h"

namespace tilegemm::detail {

// `launch` has the slice's sizes. Of a pair whose products are launched apart, b is `product`.
class Feeder {
 public:
  Feeder(const Problem& problem, const Plan& plan, const Stream& stream, char* scratch)
      : problem_(problem), plan_(plan), stream_(stream), scratch_(scratch) {}

  Term feed_first(const Launch& launch, const Corner& at, int product);
  Term feed_tail(size_t index, const Launch& launch, const Corner& at, int product);

 private:
  using Contents = std::tuple<const void*, const void*, int64_t, int64_t, int64_t>;

  // One operand's way to the kernel.
  struct Route {
    const OperandKey& key;
    const Feed& feed;
    Buffer buffer, scale_buffer, flag_buffer;
  };

  Term feed(const Term&, int64_t k, const Route& a, const Route& b, Contents* held, const Launch&,
            const Corner&, int product);
  Operand feed(const Operand&, bool is_a, int64_t k, const Route&, Contents* held, const Launch&);

  const Problem& problem_;
  const Plan& plan_;
  const Stream& stream_;
  char* const scratch_;
  PackJob packs_[1 + kMostProducts];
  size_t pack_count_ = 0;
  Contents held_[1 + kMostProducts];  // What the first term's buffers hold.
};

}  // namespace tilegemm::detail
