// Every call from C++ back to Python. torch_tilegemm/_pytorch/callbacks.py answers them.
//
// Each takes Python's lock, so the caller must hold none of its own. A repeated call on a GPU makes
// none of them, but for `differentiate`.
#pragma once

#include "torch/program.h"

namespace tilegemm::detail::python {

// At a GPU's first use. Loads a kernel library, and may have to build it.
void provide_kernels(int device);

// At a program's first use.
Program describe_program(const std::string& text);
KernelImage compile_program(const std::string& text, const std::string& variant, at::Device device);
std::string trace_activation_backward(Transform activation, ScalarType type,
                                      std::optional<ScalarType> sums_type);

// When a program's lengths vary: starts on a kernel that it may need, and returns at once.
void foresee_program(const std::string& text, const std::string& variant, at::Device device);

// Runs _fused_gemm, whose arguments are on the stack, so that it can be differentiated.
void differentiate(Stack& stack);

// Where no kernel of ours runs. The call has passed its checks, and has its slots and outputs.
void run_unfused(const Call& call, ScalarType operand_type);
void quantize_unfused(const Tensor& x, int64_t sharing_rows, const Tensor& values,
                      const Tensor& scales);

// For routing, which must not fail: why the GPU can have no kernels, or nothing once it has them.
std::string obstacle_to_routing(at::Device device);

struct Verdict {
  std::optional<bool> agrees;  // With the vendor's result. Both are empty while that is open.
  std::optional<bool> wins;
  int64_t calls_to_skip;  // Before it is worth asking again.
};

// Checks and times a call of ATen's `op`, unless that is known for its kind. Never on a fitted
// card.
Verdict judge_route(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments,
                    const c10::IValue& facts, int64_t calls_since_asking);

}  // namespace tilegemm::detail::python
