// The facts about a Problem that its plan depends on. Plans are cached and tuned by them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "launch/formula.h"
#include "launch/tile.h"
#include "plan/problem.h"

namespace tilegemm::detail {

constexpr DType real_type(DType type) {
  if (!is_complex(type)) return type;
  return type == DType::kComplex64 ? DType::kFloat32 : DType::kFloat64;
}

Epilogue transposed(Epilogue);

// The same product as d^T = b^T a^T.
Problem swapped(Problem);

// Of float8 values: a scale for every kScaleBlock of K, in each line or each block of lines.
enum class Scaling : uint8_t { kNone, kByLine, kByBlock };

struct OperandKey {
  DType type;
  Major major;
  bool contiguous;  // Along `major`, in lines whose stride fits 32 bits.
  bool paired;      // Those lines are made of whole, aligned pairs of elements.
  bool regular;     // A tensor-core kernel can load it where it is, along `major`.
  bool resolved;    // No transform or lazy bit.
  bool varies_outer;
  bool varies_inner;
  Scaling scaling;
  bool encoded;  // In 4 bits. It is then regular if a kernel can decode it where it is.

  bool operator==(const OperandKey&) const = default;
};

struct TermKey {
  int64_t k;
  OperandKey a, b;

  bool operator==(const TermKey&) const = default;
};

struct ProgramKey {
  bool is_present = false;  // Otherwise the epilogue is gemm's formula.
  uint8_t products = 1;
  uint8_t row_reductions = 0;
  uint8_t column_reductions = 0;
  int32_t cost = 0;

  bool operator==(const ProgramKey&) const = default;
};

// Whether b is a's own transpose, or its conjugate transpose.
enum class Gram : uint8_t { kNo, kSymmetric, kHermitian };

// A program is described as the formula that moves as many bytes.
// Has no padding, so that it can be hashed as bytes.
struct PlainKey {
  int64_t m, n, k;
  int64_t outer, inner;
  int64_t groups;
  OperandKey a, b;
  DType type;
  DType d_type;
  Groups::Axis group_axis;
  Precision precision;
  bool batch_invariant;
  bool usual_epilogue;
  bool d_column_major;
  bool d_aligned;
  bool in_place;
  bool tiny_alpha;  // Too small to take on the factor that undoes kSplitScale.
  uint8_t c_bytes;  // Per element of c, or 0.
  uint8_t outputs;  // 2 with a pre-activation.
  bool has_bias;
  bool has_scales;
  bool has_alpha;
  Transform activation;
  Gram gram;  // kNo under batch_invariant.
  bool quantizes_results;
  uint8_t unused[2];
  ProgramKey program;

  bool operator==(const PlainKey&) const = default;
  bool has_block_scales() const {
    return a.scaling != Scaling::kNone || b.scaling != Scaling::kNone;
  }
  bool grouped() const { return group_axis != Groups::Axis::kNone; }
};

// Its k, a and b are the first term's.
struct PlanKey : PlainKey {
  std::vector<TermKey> tail;

  bool operator==(const PlanKey&) const = default;
  int64_t depth() const {
    int64_t sum = k;
    for (const TermKey& term : tail) sum += term.k;
    return sum;
  }
  bool has_codes() const {
    return a.encoded || b.encoded ||
           std::ranges::any_of(tail, [](const TermKey& it) { return it.b.encoded; });
  }
};

PlanKey plan_key(const Problem&);
PlanKey swapped(PlanKey);

// Readable, and different for different keys, but that a Gram matrix has its shape's key.
std::string text_of(const PlanKey&);

}  // namespace tilegemm::detail
