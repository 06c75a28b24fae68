// A program other than gemm's formula, and the kernels that are compiled for it on demand.
#pragma once

#include <functional>
#include <stdexcept>
#include <string>

#include "kernels/params.h"
#include "launch/runtime.h"

namespace tilegemm::detail {

inline const char* name_of(DType type) {
#define TILEGEMM_NAME(enumerator, T, name, bytes) #name,
  constexpr const char* kNames[] = {TILEGEMM_TYPES(TILEGEMM_NAME)};
#undef TILEGEMM_NAME
  return kNames[static_cast<int>(type)];
}

struct KernelImage {
  std::string code;  // Empty if no kernel can be compiled.
  int shared_bytes = 0;
};

// It lives as long as the process: kernels are cached by its address.
struct ProgramHandle {
  int products = 1;
  int cost = 0;  // Instructions for each result, roughly.
  Reduction reductions[kOutputSlots] = {};
  // Makes the kernel that `variant` describes.
  std::function<KernelImage(const std::string& variant, int device)> compile;
  // Starts on it, and does not wait.
  std::function<void(const std::string& variant, int device)> foresee;
};

// Thrown before any launch.
struct __attribute__((visibility("default"))) NoKernel : std::runtime_error {
  NoKernel() : std::runtime_error("tilegemm: no kernel could be compiled for this program") {}
};

struct Tile;

// All that a program's kernel is compiled for, but the architecture. It is compared as bytes.
struct Variant {
  struct Slot {
    DType type{};
    Form form = Form::kAbsent;
  };

  // For matrices with rows of `n` elements.
  void describe_slots(const Epilogue&, int64_t n);
  // _program/variant.py reads it.
  std::string text(const Device&) const;

  const Tile* tile;
  bool is_grouped;
  bool is_sum;
  DType tail_type;  // Of a sum's terms after the first.
  uint8_t spare;
  DType operand_types[2];
  Major majors[2];
  Slot inputs[kInputSlots],
      outputs[kOutputSlots];  // With no output, the kernel only stores its sums.
  uint32_t unused = 0;
};

// Compiles and loads it at its first use.
const KernelHandle& compiled_kernel(const ProgramHandle&, const Variant&, const Device&, int index);

}  // namespace tilegemm::detail
