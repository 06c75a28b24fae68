// One product, whichever op or ATen entry it came by: operands, a program, and where results go.
//
//   schema  reads it off the dispatcher's stack
//   check   says what it may be, and what its results are
//   lower   turns it into the back end's Problem
//   run     gives that to our kernels, or the call to Python where there are none
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/stack.h>

#include <optional>
#include <string>
#include <vector>

#include "plan/problem.h"

namespace tilegemm::detail {

using at::ScalarType;
using at::Tensor;
using torch::jit::Stack;
using Tensors = c10::SmallVector<Tensor, kOutputSlots>;

struct Format;
struct Program;

inline constexpr const char* kInputNames[kInputSlots] = {
    "inputs[0]", "inputs[1]", "inputs[2]", "inputs[3]", "inputs[4]",
    "inputs[5]", "inputs[6]", "inputs[7]", "inputs[8]", "inputs[9]"};

#define TILEGEMM_NAMES(term) {"a of term " #term, "b of term " #term}
inline constexpr const char* kTailNames[kMostTerms - 1][2] = {
    TILEGEMM_NAMES(1), TILEGEMM_NAMES(2), TILEGEMM_NAMES(3), TILEGEMM_NAMES(4),
    TILEGEMM_NAMES(5), TILEGEMM_NAMES(6), TILEGEMM_NAMES(7)};
#undef TILEGEMM_NAMES

// An absent tensor is undefined.
struct Call {
  // Of 4 bits. Its tensors have a row for each line, whichever way b is turned.
  struct Weight {
    const Format* format;
    Tensor codes, scales;
    Tensor values{}, factors{}, offset{};  // See Nesting.
    int group_bits = 0;
  };

  struct Operand {
    Tensor matrix{};  // With a weight, it has only a shape and a type.
    Tensor scales{};
    Transform transform = Transform::kNone;
    std::optional<Weight> weight{};

    template <class Visit>
    void for_each_tensor(const char* name, const char* scales_name, Visit visit) const {
      if (scales.defined()) visit(scales_name, scales);
      if (!weight) return matrix.defined() ? visit(name, matrix) : void();
      for (const Tensor* part :
           {&weight->codes, &weight->scales, &weight->values, &weight->factors, &weight->offset}) {
        if (part->defined()) visit(name, *part);
      }
    }
  };

  struct Term {
    Operand a;
    c10::SmallVector<Operand, kMostProducts> b;
  };

  Operand a{};
  c10::SmallVector<Operand, kMostProducts> b{};  // One for each product. With none, there is no a.
  std::vector<Term> tail{};                      // The terms of a sum, after that first one.
  Tensor offsets{};

  const Program* program = nullptr;  // Null for gemm's formula, which comes with the build.
  Tensors inputs{};
  c10::SmallVector<at::Scalar, 2> numbers{};

  // The formula's arguments go by name, until fill_formula_slots() makes inputs and numbers of
  // them.
  Tensor c{};
  Tensor bias{};
  at::Scalar alpha = 1;
  at::Scalar beta = 1;
  Transform activation = Transform::kNone;
  Transform c_transform = Transform::kNone;
  std::optional<ScalarType> out_dtype{};

  Precision precision = Precision::kFull;  // kFull stands for None.
  bool batch_invariant = false;
  std::string tile{};

  Tensors outputs{};       // Empty until they are allocated, unless the caller brings them.
  Tensor result_scales{};  // If so, the first few outputs are e4m3, and it has a matrix for each.
  bool fills_rest = true;  // Rows past the last group become zero, or else are left alone.

  bool grouped() const { return offsets.defined(); }
  bool has_product() const { return !b.empty(); }
  const Tensor& left() const { return a.matrix; }
  const Tensor& right() const { return b[0].matrix; }
  at::Device device() const { return (has_product() ? left() : inputs[0]).device(); }

  // Of the public function.
  const char* name() const {
    const bool is_in_place = !outputs.empty() && outputs[0].is_same(c);
    return program ? "fused_gemm" : grouped() ? "grouped_gemm" : is_in_place ? "gemm_" : "gemm";
  }

  // Whether each element of that member is read just before its result is written.
  bool reads_in_place(const Tensor& member) const {
    return &member == &c || (&member >= inputs.begin() && &member < inputs.end());
  }

  // visit(a, the list of b) for each term.
  template <class Visit>
  void for_each_term(Visit visit) {
    if (has_product()) visit(a, b);
    for (Term& term : tail) visit(term.a, term.b);
  }

  // visit(name, tensor) for each that the call reads.
  template <class Visit>
  void for_each_input(Visit visit) const {
    const auto if_present = [&](const char* name, const Tensor& tensor) {
      if (tensor.defined()) visit(name, tensor);
    };
    a.for_each_tensor("a", "a_scale", visit);
    for (size_t i = 0; i < b.size(); ++i)
      b[i].for_each_tensor(i ? "b[1]" : "b", i ? "b_scale[1]" : "b_scale", visit);
    for (size_t i = 0; i < tail.size(); ++i) {
      tail[i].a.for_each_tensor(kTailNames[i][0], "", visit);
      for (const Operand& it : tail[i].b) it.for_each_tensor(kTailNames[i][1], "", visit);
    }
    if_present("offsets", offsets), if_present("bias", bias), if_present("c", c);
    for (size_t i = 0; i < inputs.size(); ++i) if_present(kInputNames[i], inputs[i]);
  }
};

inline bool equals(const at::Scalar& scalar, double value) {
  return scalar.toComplexDouble() == c10::complex<double>(value);
}

inline bool has_imaginary_part(const at::Scalar& scalar) {
  return scalar.isComplex() && scalar.toComplexDouble().imag() != 0;
}

}  // namespace tilegemm::detail
