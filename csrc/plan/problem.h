// One product, free of torch: what the binding hands to a back end.
#pragma once

#include <cstdint>
#include <string_view>

#include "tile/config.h"
#include "tile/transform_list.h"

namespace tilegemm::detail {

enum class DType : uint8_t {
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kComplex64,
  kComplex128,
  kInt8,
  kFloat8E4M3,
  kFloat8E5M2,
  kInt32,
  kInt64,  // Group ends only.
};

TILEGEMM_HOST_DEVICE constexpr int size_of(DType type) {
  switch (type) {
    case DType::kInt8:
    case DType::kFloat8E4M3:
    case DType::kFloat8E5M2: return 1;
    case DType::kFloat16:
    case DType::kBFloat16: return 2;
    case DType::kFloat32:
    case DType::kInt32: return 4;
    case DType::kComplex128: return 16;
    default: return 8;
  }
}

constexpr bool is_complex(DType type) {
  return type == DType::kComplex64 || type == DType::kComplex128;
}

// The type in which products of `type` are summed.
constexpr DType sum_type(DType type) {
  if (type == DType::kInt8) return DType::kInt32;
  return size_of(type) <= 4 ? DType::kFloat32 : type;
}

// Two levels cover broadcasting and permuted attention heads. The binding loops over any more.
struct Batch {
  int64_t outer = 1;
  int64_t inner = 1;

  constexpr int64_t count() const { return outer * inner; }
};

// A strided batch of matrices. Strides count elements, and are 0 along an axis that broadcasts.
struct Matrix {
  void* data = nullptr;  // Null where the call has no such matrix.
  int64_t row_stride = 0;
  int64_t column_stride = 0;
  int64_t outer_stride = 0;
  int64_t inner_stride = 0;
  DType type = DType::kFloat32;
  // PyTorch's lazy bits: the value is the negated or conjugated memory, on loads and on stores.
  bool negated = false;
  bool conjugated = false;
  Transform transform = Transform::kNone;  // Applied on loads after the bits, rounded to `type`.
};

struct Scalar {
  double real = 0;
  double imaginary = 0;
  int32_t integer = 0;  // The value modulo 2^32, for an int32 result.
};

// d = activation(alpha * a_scale * b_scale * sum + beta * c + bias), every matrix seen as m x n.
struct Epilogue {
  Matrix d;
  Matrix pre_activation;  // An optional second output.
  Matrix c;               // Null if beta is 0. May be the very same view as d.
  Matrix bias;
  Matrix a_scale;  // float32
  Matrix b_scale;  // float32
  Scalar alpha{1, 0, 1};
  Scalar beta{1, 0, 1};
  Transform activation = Transform::kNone;
};

// Groups cut one axis at ends that only the device reads. A matrix that has one slice per group
// steps by its `inner_stride`, and the batch is 1 x 1.
struct Groups {
  enum class Axis : uint8_t {
    kNone,
    kRows,   // b and bias have a slice per group. Rows of d past the last end become zero.
    kDepth,  // d has a slice per group.
  };
  Axis axis = Axis::kNone;
  DType type = DType::kInt32;
  const void* ends = nullptr;
  int64_t stride = 1;
  int64_t count = 0;
  int64_t first_row = 0;  // Of a slice of the problem. The ends count from the whole one's start.
};

enum class Precision : uint8_t {
  kFull,  // The faster of kIeee and kSplit.
  kIeee,
  kSplit,
  kTf32,
};

struct Problem {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;  // The binding passes 0 where alpha is 0, so that a and b are not read.
  Batch batch;
  Matrix a;  // m x k
  Matrix b;  // k x n
  // The type that a and b are promoted to. Mixed float8 operands keep their own, and this is a's.
  DType type = DType::kFloat32;
  Epilogue epilogue;
  Groups groups;
  Precision precision = Precision::kFull;
  bool batch_invariant = false;
  std::string_view forced;  // Empty, a tile's name, or an Explanation's `plan`.
};

// result = gradient * activation'(point), over contiguous matrices of one type.
struct ActivationBackward {
  int64_t rows = 0;
  int64_t columns = 0;
  DType type = DType::kFloat32;  // Or float16 or bfloat16.
  Transform activation = Transform::kNone;
  const void* gradient = nullptr;
  const void* point = nullptr;
  void* result = nullptr;
  Matrix sums{};  // Optional: one row, for the sums of the result's columns.

  static constexpr bool takes(Transform activation) {
    return activation == Transform::kRelu || activation == Transform::kGelu ||
           activation == Transform::kGeluTanh || activation == Transform::kSilu ||
           activation == Transform::kTanh || activation == Transform::kSigmoid;
  }
};

}  // namespace tilegemm::detail
