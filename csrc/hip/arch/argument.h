// The kernel's argument, in the constant memory where the launch put it.
#pragma once

#include "tile/config.h"

namespace tilegemm::arch {

// `argument`, the kernel's only one, to be read anew from here on. Otherwise the compiler loads all
// its fields on entry, and spills them from the scalar registers.
template <class Argument>
TILEGEMM_DEVICE const Argument& reread([[maybe_unused]] const Argument& argument) {
  auto address = __builtin_amdgcn_kernarg_segment_ptr();
  asm volatile("" : "+s"(address));
  return *(const Argument*)address;  // Only a C cast changes the address space.
}

}  // namespace tilegemm::arch
