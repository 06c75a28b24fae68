#include "plan/key.h"

#include <cmath>
#include <tuple>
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

// Whether rows of `length` elements are made of whole, aligned pairs.
bool has_rows_of_pairs(const Matrix& matrix, int64_t length) {
  const int64_t first = reinterpret_cast<intptr_t>(matrix.data) / size_of(matrix.type);
  return matrix.column_stride == 1 &&
         (first | length | matrix.row_stride | matrix.outer_stride | matrix.inner_stride) % 2 == 0;
}

// `matrix` is extent x k: a, or the transpose of b.
OperandKey operand_key(const Matrix& matrix, int64_t extent, int64_t k) {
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

void describe_scales(OperandKey& operand, const BlockScales& scales) {
  if (!scales.matrix.data) return;
  operand.scaling = scales.line_bits ? Scaling::kByBlock : Scaling::kByLine;
  operand.varies_outer |= scales.matrix.outer_stride != 0;
  operand.varies_inner |= scales.matrix.inner_stride != 0;
}

// A kernel has one encoding for all its terms, and may round the table to float16.
OperandKey encoded_key(const Problem& problem, const Term& term) {
  const Encoded &first = problem.b[0].encoded, &own = term.b[!term.b[0].encoded].encoded;
  const auto is_usual = [](float it) { return it == 0 || std::abs(std::ilogb(it)) <= 14; };
  const auto strides = [](const Matrix& it) {
    return std::tuple(it.row_stride, it.column_stride, it.outer_stride, it.inner_stride);
  };
  const bool along_k = own.major == Major::kK;
  OperandKey key{
      .type = problem.type,
      .major = own.major,
      .regular = first && term.k > 0 && std::ranges::all_of(first.encoding->table, is_usual),
      .resolved = true,
      .encoded = true};
  for (const Operand& b : std::span(term.b, 1 + term.is_pair())) {
    const Matrix codes = along_k ? transposed(b.matrix) : b.matrix;
    const GroupScales& scales = b.encoded.scales;
    key.regular = key.regular && b.encoded && *b.encoded.encoding == *first.encoding &&
                  b.encoded.major == own.major && scales.group_bits == own.scales.group_bits &&
                  strides(b.matrix) == strides(term.b[0].matrix) &&
                  has_regular_lines(codes, codes.column_stride, 2, codes.row_stride,
                                    along_k ? problem.n : term.k);
    key.varies_outer |= codes.outer_stride || scales.matrix.outer_stride;
    key.varies_inner |= codes.inner_stride || scales.matrix.inner_stride;
  }
  return key;
}

TermKey term_key(const Problem& problem, const Term& term) {
  // The worse aligned of a pair speaks for both.
  const auto lowest_bit = [](const Operand& it) {
    return uintptr_t(it.matrix.data) & -uintptr_t(it.matrix.data);
  };
  const Operand& b = term.b[term.is_pair() && lowest_bit(term.b[1]) < lowest_bit(term.b[0])];
  TermKey key{term.k, operand_key(term.a.matrix, problem.m, term.k),
              term.b[0].encoded || term.b[1].encoded
                  ? encoded_key(problem, term)
                  : operand_key(transposed(b.matrix), problem.n, term.k)};
  describe_scales(key.a, term.a.scales);
  describe_scales(key.b, b.scales);
  return key;
}

Precision precision_of(const Problem& problem) {
  const bool is_heeded = problem.type == DType::kFloat32 ||
                         (problem.precision == Precision::kFloat8 && size_of(problem.type) == 2);
  return is_heeded ? problem.precision : Precision::kFull;
}

Gram gram_of(const Problem& problem) {
  const Matrix &a = problem.a.matrix, b = transposed(problem.b[0].matrix);
  const auto values = [](const Matrix& it) {
    return std::tuple(it.data, it.type, it.row_stride, it.column_stride, it.outer_stride,
                      it.inner_stride, it.negated,
                      it.transform == Transform::kConj ? Transform::kNone : it.transform);
  };
  if (values(a) != values(b) || problem.m != problem.n || problem.k == 0 || problem.is_pair() ||
      !problem.tail.empty() || problem.groups.axis != Groups::Axis::kNone ||
      problem.batch_invariant) {
    return Gram::kNo;
  }
  const auto conjugates = [](const Matrix& it) {
    return it.conjugated != (it.transform == Transform::kConj);
  };
  if (is_complex(a.type) && conjugates(a) != conjugates(b)) return Gram::kHermitian;
  return problem.m > 1 ? Gram::kSymmetric : Gram::kNo;
}

void describe_formula(PlanKey& s, const Problem& problem) {
  const Epilogue& epilogue = problem.epilogue;
  const Matrix &d = epilogue.outputs[slot::kD], &c = epilogue.inputs[slot::kC];
  const Scalar& alpha = epilogue.numbers[slot::kAlpha];
  s.d_type = d.type;
  s.usual_epilogue = is_usual(epilogue, sum_type(problem.type));
  s.d_column_major = is_column_major(d);
  s.d_aligned = has_aligned_lines(d);
  s.in_place = c.data && c.data == d.data;
  s.tiny_alpha = problem.k > 0 && std::abs(alpha.real) < 0x1p-76;
  s.c_bytes = c.data ? size_of(c.type) : 0;
  s.outputs = epilogue.outputs[slot::kPreActivation].data ? 2 : 1;
  s.has_bias = epilogue.inputs[slot::kBias].data;
  s.has_scales = epilogue.inputs[slot::kAScale].data || epilogue.inputs[slot::kBScale].data;
  s.has_alpha = !is_one(alpha);
  s.activation = epilogue.activation;
}

void describe_program(PlanKey& s, const Problem& problem) {
  const ProgramHandle& program = *problem.program;
  s.program = {.is_present = true, .products = uint8_t(program.products), .cost = program.cost};
  s.d_type = DType::kBFloat16;
  s.usual_epilogue = s.d_aligned = true;
  s.quantizes_results = problem.result_scales.data;
  for (int slot = 0; slot < kOutputSlots; ++slot) {
    const Matrix& output = problem.epilogue.outputs[slot];
    if (!output.data) continue;
    const Reduction reduction = program.reductions[slot];
    s.program.row_reductions += reduction.reduces_rows();
    s.program.column_reductions += reduction.reduces_columns();
    if (reduction.reducer != Reducer::kNone) continue;
    s.outputs += ceil_div(size_of(output.type), size_of(s.d_type));
    s.d_aligned &= whole_run(output, problem.n) == 8;
  }
  for (const Matrix& input : problem.epilogue.inputs) {
    if (!input.data) continue;
    const bool is_vector = input.row_stride == 0 || input.column_stride == 0;
    s.has_bias |= is_vector;
    s.c_bytes += is_vector ? 0 : size_of(input.type);
  }
}

std::string text_of(const OperandKey& operand) {
  return std::string(name_of(operand.type)) + (operand.major == Major::kK ? ",k" : ",mn") +
         (operand.regular      ? ""
          : operand.contiguous ? ",unaligned"
                               : ",strided") +
         (operand.paired ? ",paired" : "") + (operand.resolved ? "" : ",transformed") +
         (operand.varies_outer ? ",outer" : "") + (operand.varies_inner ? ",inner" : "") +
         (operand.scaling == Scaling::kByLine ? ",1x128" : "") +
         (operand.scaling == Scaling::kByBlock ? ",128x128" : "") +
         (operand.encoded ? ",4bit" : "");
}

}  // namespace

Epilogue transposed(Epilogue epilogue) {
  for_each_matrix(epilogue, [](Matrix& matrix) { matrix = transposed(matrix); });
  return epilogue;
}

Problem swapped(Problem problem) {
  std::swap(problem.m, problem.n);
  std::swap(problem.a, problem.b[0]);
  for (Matrix* matrix : {&problem.a.matrix, &problem.b[0].matrix}) *matrix = transposed(*matrix);
  problem.epilogue = transposed(problem.epilogue);
  return problem;
}

PlanKey plan_key(const Problem& problem) {
  const TermKey first = term_key(problem, problem);
  PlanKey key{{
      .m = problem.m,
      .n = problem.n,
      .k = problem.k,
      .outer = problem.batch.outer,
      .inner = problem.batch.inner,
      .groups = problem.groups.count,
      .a = first.a,
      .b = first.b,
      .type = problem.type,
      .group_axis = problem.groups.axis,
      .precision = precision_of(problem),
      .batch_invariant = problem.batch_invariant,
  }};
  for (const Term& term : problem.tail) key.tail.push_back(term_key(problem, term));
  key.gram = key.has_block_scales() ? Gram::kNo : gram_of(problem);
  problem.program ? describe_program(key, problem) : describe_formula(key, problem);
  return key;
}

PlanKey swapped(PlanKey key) {
  std::swap(key.m, key.n);
  std::swap(key.a, key.b);
  key.d_column_major = !key.d_column_major;
  return key;
}

std::string text_of(const PlanKey& s) {
  const auto number = [](const char* label, auto value) {
    return int64_t(value) == 0 ? std::string() : label + std::to_string(int64_t(value));
  };
  const auto flag = [](const char* label, bool value) { return value ? label : ""; };
  using std::to_string;
  std::string tail;
  for (const TermKey& term : s.tail)
    tail += " plus " + to_string(term.k) + " a=" + text_of(term.a) + " b=" + text_of(term.b);
  const std::string program =
      !s.program.is_present
          ? ""
          : " program=" + to_string(s.program.products) + number(",cost=", s.program.cost) +
                number(",outputs=", s.outputs) + number(",rows=", s.program.row_reductions) +
                number(",columns=", s.program.column_reductions) +
                flag(",quantized", s.quantizes_results);
  return to_string(s.outer) + "x" + to_string(s.inner) + " of " + to_string(s.m) + "x" +
         to_string(s.n) + "x" + to_string(s.k) + " " + name_of(s.type) + " a=" + text_of(s.a) +
         " b=" + text_of(s.b) + " d=" + name_of(s.d_type) + flag(",columns", s.d_column_major) +
         flag(",unaligned", !s.d_aligned) + flag(",unusual", !s.usual_epilogue) +
         flag(",twice", s.outputs == 2) + flag(",in_place", s.in_place) + number(" c=", s.c_bytes) +
         flag(" bias", s.has_bias) + flag(" scales", s.has_scales) + flag(" alpha", s.has_alpha) +
         flag(",tiny", s.tiny_alpha) + number(" activation=", s.activation) +
         number(" precision=", s.precision) + number(" groups=", s.groups) +
         number(" axis=", s.group_axis) + flag(" batch_invariant", s.batch_invariant) + program +
         tail;
}

}  // namespace tilegemm::detail
