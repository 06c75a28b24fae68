// What a program adds to the execution of a plan: its kernel, the epilogue kernel, and its
// reductions.
#pragma once

#include <optional>

#include "plan/backend.h"
#include "plan/slices.h"

namespace tilegemm::detail {

Variant kernel_variant(const Problem&, const Plan&);
// Of a sum whose program runs after it, which the build has no kernel for.
std::optional<Variant> storing_variant(const Plan&);

// Each `launch` is one slice's, with the problem's own slots.
class ProgramPasses {
 public:
  // Finds the kernel, or throws NoKernel.
  ProgramPasses(const Problem&, const Plan&, const Device&, const Stream&, char* scratch,
                ScratchSource&);

  // What the plan's tile runs, or null for the kernel that came with the build.
  const KernelHandle* tile_kernel() const { return plan_.reduces ? storing_kernel_ : &kernel_; }

  // Points the slots of the reductions at their partial results.
  void direct_reductions(Launch& launch) const;

  // Runs the program on stored sums.
  void finish(const Launch& launch, const Matrix& first_sums, const Matrix& second_sums) const;

  void combine(const Launch& launch, const Corner& at) const;

 private:
  Matrix partials(int slot) const;
  bool is_reduced(int slot) const;

  const Problem& problem_;
  const Plan& plan_;
  const Device& device_;
  const Stream& stream_;
  char* const scratch_;
  const KernelHandle& kernel_;
  const KernelHandle* storing_kernel_ = nullptr;
  Matrix so_far_[kOutputSlots];  // Where slices cut a reduction's lines: its unrounded results.
};

}  // namespace tilegemm::detail
