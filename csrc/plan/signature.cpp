#include "plan/signature.h"

#include <cmath>
#include <utility>

namespace tilegemm::detail {
namespace {

// Whether lines of `length` contiguous elements all start on 16 bytes.
bool has_regular_lines(const Matrix& matrix, int64_t step, int64_t length, int64_t line_stride,
                       int64_t lines) {
  constexpr int64_t kLargestStride = int64_t{1} << 39;  // Bytes. A tensor map holds no more.
  const int64_t strides =
      ((lines > 1 ? line_stride : 0) | matrix.outer_stride | matrix.inner_stride) *
      size_of(matrix.type);
  return (step == 1 || length == 1) && (line_stride != 0 || lines == 1) && strides >= 0 &&
         strides < kLargestStride && (strides | reinterpret_cast<intptr_t>(matrix.data)) % 16 == 0;
}

// `matrix` is extent x k: a, or the transpose of b.
OperandSignature operand_signature(const Matrix& matrix, int64_t extent, int64_t k) {
  const int64_t k_stride = matrix.column_stride, mn_stride = matrix.row_stride;
  const bool k_regular = has_regular_lines(matrix, k_stride, k, mn_stride, extent);
  const bool mn_regular = has_regular_lines(matrix, mn_stride, extent, k_stride, k);
  const bool mn_major = !k_regular && (mn_regular || (mn_stride == 1 && k_stride != 1));
  const bool is_dense = mn_major ? mn_stride == 1 || extent == 1 : k_stride == 1 || k == 1;
  return {.type = matrix.type,
          .major = mn_major ? Major::kMN : Major::kK,
          .contiguous = is_dense && (mn_major ? k_stride : mn_stride) <= INT32_MAX,
          .paired = mn_major ? has_rows_of_pairs(transposed(matrix), extent)
                             : has_rows_of_pairs(matrix, k),
          .regular = k_regular || mn_regular,
          .resolved = is_resolved(matrix),
          .varies_outer = matrix.outer_stride != 0,
          .varies_inner = matrix.inner_stride != 0};
}

std::string to_key(const OperandSignature& operand) {
  return std::string(name_of(operand.type)) + (operand.major == Major::kK ? ",k" : ",mn") +
         (operand.regular      ? ""
          : operand.contiguous ? ",unaligned"
                               : ",strided") +
         (operand.paired ? ",paired" : "") + (operand.resolved ? "" : ",transformed") +
         (operand.varies_outer ? ",outer" : "") + (operand.varies_inner ? ",inner" : "");
}

}  // namespace

const char* name_of(DType type) {
  constexpr const char* kNames[] = {"float16",     "bfloat16",   "float32", "float64",
                                    "complex64",   "complex128", "int8",    "float8_e4m3fn",
                                    "float8_e5m2", "int32",      "int64"};
  return kNames[static_cast<int>(type)];
}

Epilogue transposed(Epilogue epilogue) {
  for (Matrix* matrix : matrices_of(epilogue)) *matrix = transposed(*matrix);
  return epilogue;
}

Problem swapped(Problem problem) {
  std::swap(problem.m, problem.n);
  problem.b = transposed(std::exchange(problem.a, transposed(problem.b)));
  problem.epilogue = transposed(problem.epilogue);
  return problem;
}

Signature signature_of(const Problem& problem) {
  const Epilogue& epilogue = problem.epilogue;
  return {
      .m = problem.m,
      .n = problem.n,
      .k = problem.k,
      .outer = problem.batch.outer,
      .inner = problem.batch.inner,
      .groups = problem.groups.count,
      .a = operand_signature(problem.a, problem.m, problem.k),
      .b = operand_signature(transposed(problem.b), problem.n, problem.k),
      .type = problem.type,
      .d_type = epilogue.d.type,
      .group_axis = problem.groups.axis,
      .precision = problem.type == DType::kFloat32 ? problem.precision : Precision::kFull,
      .batch_invariant = problem.batch_invariant,
      .usual_epilogue = is_usual(epilogue, sum_type(problem.type)),
      .d_column_major = is_column_major(epilogue.d),
      .d_aligned = has_aligned_lines(epilogue.d),
      .in_place = epilogue.c.data && epilogue.c.data == epilogue.d.data,
      .tiny_alpha = problem.k > 0 && std::abs(epilogue.alpha.real) < 0x1p-76,
      .c_bytes = uint8_t(epilogue.c.data ? size_of(epilogue.c.type) : 0),
      .outputs = uint8_t(epilogue.pre_activation.data ? 2 : 1),
      .has_bias = epilogue.bias.data != nullptr,
      .has_scales = epilogue.a_scale.data || epilogue.b_scale.data,
      .has_alpha = !is_one(epilogue.alpha),
      .activation = epilogue.activation,
  };
}

Signature swapped(Signature signature) {
  std::swap(signature.m, signature.n);
  std::swap(signature.a, signature.b);
  signature.d_column_major = !signature.d_column_major;
  return signature;
}

std::string to_key(const Signature& s) {
  const auto number = [](const char* label, auto value) {
    return int64_t(value) == 0 ? std::string() : label + std::to_string(int64_t(value));
  };
  const auto flag = [](const char* label, bool value) { return value ? label : ""; };
  using std::to_string;
  return to_string(s.outer) + "x" + to_string(s.inner) + " of " + to_string(s.m) + "x" +
         to_string(s.n) + "x" + to_string(s.k) + " " + name_of(s.type) + " a=" + to_key(s.a) +
         " b=" + to_key(s.b) + " d=" + name_of(s.d_type) + flag(",columns", s.d_column_major) +
         flag(",unaligned", !s.d_aligned) + flag(",unusual", !s.usual_epilogue) +
         flag(",twice", s.outputs == 2) + flag(",in_place", s.in_place) + number(" c=", s.c_bytes) +
         flag(" bias", s.has_bias) + flag(" scales", s.has_scales) + flag(" alpha", s.has_alpha) +
         flag(",tiny", s.tiny_alpha) + number(" activation=", s.activation) +
         number(" precision=", s.precision) + number(" groups=", s.groups) +
         number(" axis=", s.group_axis) + flag(" batch_invariant", s.batch_invariant);
}

}  // namespace tilegemm::detail
