// A program other than gemm's formula, and the kernels that are compiled for it on demand.
#pragma once

#include <functional>
#include <stdexcept>
#include <string>

#include "epilogue/slots.h"
#include "launch/runtime.h"

namespace tilegemm::detail {

struct KernelImage {
  std::string code;  // Empty if no kernel can be compiled.
  int shared_bytes = 0;
};

// It lives as long as the process: kernels are cached by its address.
struct ProgramHandle {
  int products = 1;
  int cost = 0;  // Instructions for each result, roughly.
  Reduction reductions[kOutputSlots] = {};
  // Makes the kernel that `variant` describes. Empty for ActivationGradient, which is built in.
  std::function<KernelImage(const std::string& variant, int device)> compile;
};

// Thrown before any launch.
struct __attribute__((visibility("default"))) NoKernel : std::runtime_error {
  NoKernel() : std::runtime_error("tilegemm: no kernel could be compiled for this program") {}
};

// " in TYPE:FORM ... out TYPE:FORM ...", for matrices with rows of `n` elements.
std::string describe_slots(const Epilogue&, int64_t n);

// Compiles and loads it at its first use.
const KernelHandle& compiled_kernel(const ProgramHandle&, const std::string& variant, int threads,
                                    int device);

const char* name_of(DType);

}  // namespace tilegemm::detail
