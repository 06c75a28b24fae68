#include "torch/check.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>

#include "torch/overlap.h"
#include "torch/transforms.h"

// Both need `call` in scope. The message is built only on failure.
#define TILEGEMM_REQUIRE(condition, ...) \
  TORCH_CHECK(condition, "tilegemm.", call.name(), ": ", __VA_ARGS__)
#define TILEGEMM_REQUIRE_EQUAL(left, right, ...) \
  TORCH_SYM_CHECK((left).sym_eq(right), "tilegemm.", call.name(), ": ", __VA_ARGS__)

namespace tilegemm::detail {
namespace {

struct NamedTensor {
  const char* name;
  const Tensor& tensor;
};

struct NamedScalar {
  const char* name;
  const at::Scalar& value;
};

struct NamedTransform {
  const char* name;
  Transform transform;
  bool on_complex;
};

std::string type_of(const Tensor& tensor) { return python_name(tensor.scalar_type()); }

bool is_complex(const Tensor& tensor) { return tensor.defined() && tensor.is_complex(); }

bool has_scale(const Call& call) { return call.a.scales.defined() || call.b[0].scales.defined(); }

void check_place(const Call& call, const NamedTensor& input) {
  TILEGEMM_REQUIRE(input.tensor.device() == call.device(), input.name, " is on ",
                   input.tensor.device(), ", but must be on a's device, ", call.device());
  check_storage(call.name(), input.name, input.tensor);
}

// Types.

// Checkpoints store their scales in any of these, and float32 holds them all.
void check_scale_type(const Call& call, const NamedTensor& scale) {
  const ScalarType type = scale.tensor.scalar_type();
  TILEGEMM_REQUIRE(
      is_float32_or_16_bit(type) ||
          (type == at::kFloat8_e8m0fnu && call.left().element_size() == 1 &&
           call.right().element_size() == 1),
      scale.name, " is ", python_name(type),
      ", but must be float32, bfloat16, float16 or, for 8-bit operands, float8_e8m0fnu");
}

ScalarType promoted_operand_type(const Call& call) {
  for (const auto& [name, operand] : {NamedTensor{"a", call.left()}, {"b", call.right()}}) {
    TILEGEMM_REQUIRE(to_dtype(operand.scalar_type()) && operand.scalar_type() != at::kInt, name,
                     " is ", type_of(operand),
                     ", but must be float16, bfloat16, float32, float64, complex64, complex128, "
                     "int8, float8_e4m3fn, float8_e5m2, float8_e4m3fnuz or float8_e5m2fnuz");
  }
  const ScalarType a = call.left().scalar_type();
  const ScalarType b = call.right().scalar_type();
  TILEGEMM_REQUIRE(c10::isFloat8Type(a) == c10::isFloat8Type(b), "a is ", python_name(a),
                   " and b is ", python_name(b), ", but float8 mixes only with float8");
  return c10::isFloat8Type(a) ? a : c10::promoteTypes(a, b);
}

ScalarType checked_result_type(const Call& call, ScalarType operand_type) {
  if (!call.out_dtype) {
    if (operand_type == at::kChar && !has_scale(call)) return at::kInt;
    return c10::elementSize(operand_type) == 1 ? at::kBFloat16 : operand_type;
  }
  const ScalarType type = *call.out_dtype;
  constexpr const char* kSubject = "the result's type (out_dtype, or c's in gemm_) is ";
  TILEGEMM_REQUIRE(to_dtype(type) && c10::elementSize(type) > 1, kSubject, python_name(type),
                   ", but must be float16, bfloat16, float32, float64, complex64, complex128 or, "
                   "for int8 operands, int32");
  TILEGEMM_REQUIRE(type != at::kInt || operand_type == at::kChar, kSubject,
                   "int32, but must be floating for ", python_name(operand_type), " operands");
  TILEGEMM_REQUIRE(c10::isComplexType(type) || !c10::isComplexType(operand_type), kSubject,
                   python_name(type), ", but must be complex for ", python_name(operand_type),
                   " operands: their imaginary part would be dropped");
  return type;
}

// The name of an argument other than a and b that has an imaginary part, or null.
const char* complex_term(const Call& call) {
  if (is_complex(call.c)) return "c";
  if (is_complex(call.bias)) return "bias";
  if (has_imaginary_part(call.alpha)) return "alpha";
  if (call.c.defined() && has_imaginary_part(call.beta)) return "beta";
  return nullptr;
}

void check_integer_result(const Call& call) {
  constexpr const char* kRemedy = "; pass a floating out_dtype to allow this";
  for (const auto& [name, value] : {NamedScalar{"alpha", call.alpha}, {"beta", call.beta}}) {
    const double real = value.toComplexDouble().real();
    TILEGEMM_REQUIRE(
        value.isIntegral(true) || (real == std::trunc(real) && std::abs(real) < 0x1p63), name,
        " is ", value, ", but an int32 result needs an integer", kRemedy);
  }
  for (const auto& [name, term] : {NamedTensor{"c", call.c}, {"bias", call.bias}}) {
    TILEGEMM_REQUIRE(!term.defined() || c10::isIntegralType(term.scalar_type(), true), name, " is ",
                     type_of(term), ", but an int32 result needs an integer type", kRemedy);
  }
  TILEGEMM_REQUIRE(!has_scale(call), call.a.scales.defined() ? "a_scale" : "b_scale",
                   " is given, but an int32 result takes no scale", kRemedy);
}

void check_transforms(const Call& call, const Outline& outline) {
  const NamedTransform positions[] = {
      {"a_transform", call.a.transform, call.left().is_complex()},
      {"b_transform", call.b[0].transform, call.right().is_complex()},
      {"c_transform", call.c_transform, is_complex(call.c)},
      {"activation", call.activation, c10::isComplexType(outline.operand_type)}};
  for (const auto& [name, transform, on_complex] : positions) {
    if (transform == Transform::kNone) continue;
    TILEGEMM_REQUIRE(outline.result_type != at::kInt, name, " is '", name_of(transform),
                     "', but an int32 result takes no transform; pass a floating out_dtype");
    TILEGEMM_REQUIRE(!on_complex || takes_complex(transform), name, " is '", name_of(transform),
                     "', but complex values take only neg, conj and square");
  }
}

void check_weights(const Call& call, const Call::Operand& a, c10::ArrayRef<Call::Operand> rights) {
  for (const Call::Operand& b : rights) {
    TILEGEMM_REQUIRE(!b.weight || is_float32_or_16_bit(a.matrix.scalar_type()), "a is ",
                     type_of(a.matrix),
                     ", but must be float16, bfloat16 or float32 where b is a QuantizedWeight");
    TILEGEMM_REQUIRE(!b.weight || b.transform == Transform::kNone,
                     "b_transform is given, but a QuantizedWeight takes none");
  }
}

void check_types(const Call& call, Outline& outline) {
  check_weights(call, call.a, call.b);
  outline.operand_type = promoted_operand_type(call);
  outline.result_type = checked_result_type(call, outline.operand_type);
  if (const char* name = complex_term(call); name && !c10::isComplexType(outline.operand_type)) {
    TILEGEMM_REQUIRE(c10::isComplexType(outline.result_type), name,
                     " is complex, but the result is ", python_name(outline.result_type),
                     " and would drop its imaginary part; pass a complex operand or out_dtype");
    TILEGEMM_REQUIRE(c10::elementSize(outline.operand_type) > 1, name, " is complex, but must be ",
                     "real for ", python_name(outline.operand_type), " operands");
    TILEGEMM_REQUIRE(!call.b[0].weight, name,
                     " is complex, but must be real for a QuantizedWeight");
    outline.operand_type = c10::promoteTypes(outline.operand_type, at::kComplexFloat);
  }
  if (outline.result_type == at::kInt) check_integer_result(call);
  for (const auto& [name, scale] :
       {NamedTensor{"a_scale", call.a.scales}, {"b_scale", call.b[0].scales}}) {
    if (!scale.defined()) continue;
    check_scale_type(call, {name, scale});
    TILEGEMM_REQUIRE(!c10::isComplexType(outline.operand_type), name,
                     " is given for a complex product, but only real ones take scales");
  }
  check_transforms(call, outline);
}

// Shapes.

void check_broadcast(const Call& call, const NamedTensor& input, c10::SymIntArrayRef target) {
  const c10::SymIntArrayRef sizes = input.tensor.sym_sizes();
  TILEGEMM_REQUIRE(sizes.size() <= target.size(), input.name, " has shape ", sizes,
                   ", but must broadcast to ", target);
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (is_one(sizes[i])) continue;
    TILEGEMM_REQUIRE_EQUAL(sizes[i], target[target.size() - sizes.size() + i], input.name,
                           " has shape ", sizes, ", but must broadcast to ", target);
  }
}

void check_shape(const Call& call, const NamedTensor& input, c10::SymIntArrayRef target) {
  const c10::SymIntArrayRef sizes = input.tensor.sym_sizes();
  TILEGEMM_REQUIRE(sizes.size() == target.size(), input.name, " has shape ", sizes,
                   ", but must have shape ", target);
  for (size_t i = 0; i < sizes.size(); ++i) {
    TILEGEMM_REQUIRE_EQUAL(sizes[i], target[i], input.name, " has shape ", sizes,
                           ", but must have shape ", target);
  }
}

void check_offsets(const Call& call) {
  const ScalarType offset_type = call.offsets.scalar_type();
  TILEGEMM_REQUIRE(offset_type == at::kInt || offset_type == at::kLong, "offsets is ",
                   python_name(offset_type), ", but must be int32 or int64");
  TILEGEMM_REQUIRE(call.offsets.dim() == 1, "offsets has shape ", call.offsets.sym_sizes(),
                   ", but must be a vector of group ends");
}

void check_scale(const Call& call, const NamedTensor& scale, const at::SymDimVector& batch,
                 const c10::SymInt& rows, const c10::SymInt& columns) {
  if (!scale.tensor.defined() || is_one(scale.tensor.sym_numel())) return;
  at::SymDimVector target = batch;
  target.append({rows, columns});
  check_broadcast(call, scale, target);
}

// With block scales, `blocks` is their number along K, at the scale's dimension `axis`.
void check_blocks(const Call& call, const NamedTensor& scale, int axis, const c10::SymInt& blocks) {
  TILEGEMM_REQUIRE(scale.tensor.dim() >= -axis, scale.name, " has shape ", scale.tensor.sym_sizes(),
                   ", but block scales need two dimensions");
  TILEGEMM_REQUIRE_EQUAL(scale.tensor.sym_size(axis), blocks, scale.name, " has shape ",
                         scale.tensor.sym_sizes(), ", but its dimension ", axis, " must be 1, or ",
                         blocks, " for a scale in each 128 of K");
}

void check_scales(const Call& call, const at::SymDimVector& a_batch,
                  const at::SymDimVector& b_batch, const c10::SymInt& m, c10::SymInt n) {
  const NamedTensor a{"a_scale", call.a.scales}, b{"b_scale", call.b[0].scales};
  const c10::SymInt one = 1;
  const bool a_has_blocks = has_a_block_scales(call), b_has_blocks = has_b_block_scales(call);
  const c10::SymInt blocks =
      a_has_blocks || b_has_blocks ? count_scale_blocks(call.left().sym_size(-1)) : one;
  if (a_has_blocks) check_blocks(call, a, -1, blocks);
  if (b_has_blocks) {
    check_blocks(call, b, -2, blocks);
    if (TORCH_GUARD_OR_FALSE(call.b[0].scales.sym_size(-1).sym_eq(count_scale_blocks(n))))
      n = count_scale_blocks(n);
  }
  check_scale(call, a, a_batch, m, a_has_blocks ? blocks : one);
  check_scale(call, b, b_batch, b_has_blocks ? blocks : one, n);
}

void check_depth(const Call& call) {
  const c10::SymIntArrayRef a = call.left().sym_sizes();
  const c10::SymIntArrayRef b = call.right().sym_sizes();
  const c10::SymInt& b_rows = b.size() == 1 ? b[0] : b[b.size() - 2];
  TILEGEMM_REQUIRE_EQUAL(a.back(), b_rows, "a has shape ", a, " and b has shape ", b, ", but a's ",
                         a.back(), " columns must match b's ", b_rows, " rows");
}

at::SymDimVector broadcast_batch(const Call& call) {
  const c10::SymIntArrayRef a = call.left().sym_sizes();
  const c10::SymIntArrayRef b = call.right().sym_sizes();
  const c10::SymInt one = 1;
  at::SymDimVector batch;
  for (size_t from_end = std::max(a.size(), b.size()); from_end > 2; --from_end) {
    const c10::SymInt& of_a = from_end <= a.size() ? a[a.size() - from_end] : one;
    const c10::SymInt& of_b = from_end <= b.size() ? b[b.size() - from_end] : one;
    if (!is_one(of_a) && !is_one(of_b)) {
      TILEGEMM_REQUIRE_EQUAL(of_a, of_b, "a has shape ", a, " and b has shape ", b,
                             ", but their batch dimensions must broadcast");
    }
    batch.push_back(is_one(of_a) ? of_b : of_a);
  }
  return batch;
}

at::SymDimVector dense_shape(const Call& call) {
  for (const auto& [name, operand] : {NamedTensor{"a", call.left()}, {"b", call.right()}}) {
    TILEGEMM_REQUIRE(operand.dim() > 0, name, " has shape [], but needs at least one dimension");
  }
  check_depth(call);
  const c10::SymInt m = call.left().dim() > 1 ? call.left().sym_size(-2) : 1;
  const c10::SymInt n = call.right().dim() > 1 ? call.right().sym_size(-1) : 1;
  at::SymDimVector shape = broadcast_batch(call);
  check_scales(call, shape, shape, m, n);
  if (call.left().dim() > 1) shape.push_back(m);
  if (call.right().dim() > 1) shape.push_back(n);
  if (call.c.defined()) check_broadcast(call, {"c", call.c}, shape);
  if (call.bias.defined()) check_shape(call, {"bias", call.bias}, {n});
  return shape;
}

at::SymDimVector grouped_shape(const Call& call) {
  TILEGEMM_REQUIRE(call.left().dim() == 2 && (call.right().dim() == 2 || call.right().dim() == 3),
                   "a has shape ", call.left().sym_sizes(), " and b has shape ",
                   call.right().sym_sizes(),
                   ", but they must be (T, K) and (G, K, N), or (M, T) and (T, N)");
  TILEGEMM_REQUIRE(!call.c.defined(), "c is given, but a grouped product takes none");
  check_depth(call);
  const c10::SymInt groups = call.offsets.sym_size(0);
  const c10::SymInt m = call.left().sym_size(0);
  const c10::SymInt n = call.right().sym_size(-1);
  if (call.right().dim() == 2) {
    TILEGEMM_REQUIRE(!call.bias.defined(), "bias is given, but (M, T) x (T, N) takes none");
    return {groups, m, n};
  }
  check_shape(call, {"offsets", call.offsets}, {call.right().sym_size(0)});
  if (call.bias.defined()) check_shape(call, {"bias", call.bias}, {groups, n});
  check_scales(call, {}, {groups}, m, n);
  return {m, n};
}

// Programs.

void check_counts(const Call& call) {
  const Program& program = *call.program;
  TILEGEMM_REQUIRE(
      call.b.size() == program.products() && call.left().defined() == call.has_product() &&
          call.inputs.size() == program.tensors && call.numbers.size() == program.numbers &&
          call.b.size() + call.inputs.size() > 0,
      "the program takes ", program.products(), " products, ", program.tensors, " tensors and ",
      program.numbers, " numbers, but was given ", call.b.size(), ", ", call.inputs.size(), " and ",
      call.numbers.size());
}

void check_pair(const Call& call) {
  const Call::Operand &first = call.b[0], &second = call.b[1];
  check_shape(call, {"b[1]", second.matrix}, first.matrix.sym_sizes());
  TILEGEMM_REQUIRE(second.matrix.dtype() == first.matrix.dtype(), "b[1] is ",
                   type_of(second.matrix), ", but must be ", type_of(first.matrix), ", as b[0] is");
  TILEGEMM_REQUIRE(first.scales.defined() == second.scales.defined(),
                   "b_scale must have a tensor for each of the pair");
  if (!second.scales.defined()) return;
  check_scale_type(call, {"b_scale[1]", second.scales});
  check_shape(call, {"b_scale[1]", second.scales}, first.scales.sym_sizes());
}

// Beyond what the formula asks of them.
void check_program_operands(const Call& call, const Outline& outline) {
  TILEGEMM_REQUIRE(call.left().dim() > 1 && call.right().dim() > 1, "a and b must be matrices");
  TILEGEMM_REQUIRE(!call.grouped() || call.right().dim() == 3, "b has shape ",
                   call.right().sym_sizes(), ", but with offsets it must be (G, K, N)");
  TILEGEMM_REQUIRE(!c10::isComplexType(outline.operand_type), "the product is ",
                   python_name(outline.operand_type), ", but must be real");
  if (call.b.size() == 2) check_pair(call);
  TILEGEMM_REQUIRE(
      call.a.scales.defined() == has_a_block_scales(call) &&
          call.b[0].scales.defined() == has_b_block_scales(call),
      "a_scale and b_scale reach the op, as a pair does, only as block scales of float8 operands");
}

// Each product has the shape and the types of the first. Only its batch may broadcast otherwise.
void check_term(const Call& call, const Outline& outline, size_t index) {
  const auto& [a, rights] = call.tail[index];
  const auto [a_name, b_name] = kTailNames[index];
  check_weights(call, a, rights);
  const bool is_scaled = has_scale(call);
  const ScalarType wide = call.tail[0].a.matrix.scalar_type();
  TILEGEMM_REQUIRE(!is_scaled || wide == at::kHalf || wide == at::kBFloat16, kTailNames[0][0],
                   " is ", python_name(wide),
                   ", but after a term with block scales it must be of 16 bits");
  const auto check_type = [&](const NamedTensor& own, const Tensor& first) {
    const ScalarType wanted = is_scaled ? wide : first.scalar_type();
    TILEGEMM_REQUIRE(own.tensor.scalar_type() == wanted, own.name, " is ", type_of(own.tensor),
                     ", but must be ", python_name(wanted), ", as in the term before");
  };
  check_type({a_name, a.matrix}, call.left());
  for (const Call::Operand& b : rights) {
    check_type({b_name, b.matrix}, call.right());
    check_shape(call, {b_name, b.matrix}, rights[0].matrix.sym_sizes());
  }

  const Call alone{.a = a, .b = rights, .offsets = call.offsets, .program = call.program};
  const c10::SymIntArrayRef left = alone.left().sym_sizes(), right = alone.right().sym_sizes();
  bool fits = left.size() > 1 && right.size() > (call.grouped() ? 2 : 1);
  try {
    fits = fits && (call.grouped() ? grouped_shape(alone) : dense_shape(alone)) == outline.shape;
  } catch (const c10::Error&) {
    fits = false;
  }
  TILEGEMM_REQUIRE(fits, "term ", index + 1, " multiplies shapes ", left, " and ", right,
                   ", but must give a product of shape ", c10::SymIntArrayRef(outline.shape),
                   ", as term 0 does");
}

bool is_per_group(const Call& call, const Tensor& input) {
  return call.grouped() && input.dim() == 3;
}

// What the inputs broadcast to.
Outline outline_without_product(const Call& call) {
  Outline outline{{1, 1}, call.program->arithmetic, call.program->arithmetic};
  for (const Tensor& input : call.inputs) {
    const c10::SymIntArrayRef sizes = input.sym_sizes();
    outline.shape = at::infer_size_symdimvector(outline.shape,
                                                is_per_group(call, input) ? sizes.slice(2) : sizes);
  }
  return outline;
}

void check_program_input(const Call& call, const Outline& outline, const NamedTensor& input) {
  TILEGEMM_REQUIRE(!input.tensor.is_complex(), input.name, " is complex, but must be real");
  if (!is_per_group(call, input.tensor)) return check_broadcast(call, input, outline.shape);
  check_broadcast(call, input, {call.offsets.sym_size(0), 1, outline.shape.back()});
}

// Outputs that the caller brings.

const char* output_name(const Call& call) { return call.program ? "the output" : "c"; }

void check_outputs(const Call& call, const Outline& outline) {
  const Tensor& scales = call.result_scales;
  const size_t quantized = scales.defined() ? scales.size(0) : 0;
  if (scales.defined()) {
    const auto is_plain = [](const Tensor& it) { return it.dim() == 2 && it.is_contiguous(); };
    TILEGEMM_REQUIRE(quantized > 0 && quantized <= call.outputs.size() && !call.grouped() &&
                         scales.scalar_type() == at::kFloat &&
                         std::ranges::all_of(call.outputs, is_plain),
                     "quantised outputs need float32 scales, contiguous matrices and no groups");
    check_place(call, {"scales", scales});
    check_shape(call, {"scales", scales},
                {scales.sym_size(0), outline.shape[0], count_scale_blocks(outline.shape[1])});
  }
  TILEGEMM_REQUIRE(!call.program || call.outputs.size() == call.program->results.size(),
                   "each result needs an output");
  for (size_t i = 0; i < call.outputs.size(); ++i) {
    const NamedTensor output{output_name(call), call.outputs[i]};
    const ScalarType type = i < quantized ? at::kFloat8_e4m3fn : result_of(call, outline, i).type;
    check_place(call, output);
    check_shape(call, output, result_shape(call, outline, i));
    TILEGEMM_REQUIRE(output.tensor.scalar_type() == type, output.name, " is ",
                     type_of(output.tensor), ", but must be ", python_name(type));
  }
}

}  // namespace

Outline check(const Call& call) {
  if (call.program) check_counts(call);
  call.for_each_input([&](const char* name, const Tensor& it) { check_place(call, {name, it}); });
  if (call.grouped()) check_offsets(call);
  Outline outline;
  if (call.has_product()) {
    check_types(call, outline);
    outline.shape = call.grouped() ? grouped_shape(call) : dense_shape(call);
    if (call.program) check_program_operands(call, outline);
    TILEGEMM_REQUIRE(call.program || call.tail.empty(), "only a program takes a sum of products");
    for (size_t i = 0; i < call.tail.size(); ++i) check_term(call, outline, i);
  } else {
    outline = outline_without_product(call);
  }
  for (size_t i = 0; i < call.inputs.size(); ++i)
    check_program_input(call, outline, {kInputNames[i], call.inputs[i]});
  if (!call.outputs.empty() || call.result_scales.defined()) check_outputs(call, outline);
  return outline;
}

void check_output_memory(const Call& call) {
  const char* own = output_name(call);
  for (const Tensor& output : call.outputs) {
    TILEGEMM_REQUIRE(!overlaps_itself(output), own, " has shape ", output.sizes(), " and strides ",
                     output.strides(), ", but must not overlap itself; clone it");
    call.for_each_input([&](const char* name, const Tensor& input) {
      TILEGEMM_REQUIRE(
          (call.reads_in_place(input) && is_same_view(input, output)) || !overlap(output, input),
          own, " overlaps ", name, " in memory, but must overlap no other input; clone ", name);
    });
  }
}

Program::Result result_of(const Call& call, const Outline& outline, size_t index) {
  return call.program ? call.program->results[index] : Program::Result{outline.result_type};
}

at::SymDimVector result_shape(const Call& call, const Outline& outline, size_t index) {
  const auto [type, reduction, keeps_dimension] = result_of(call, outline, index);
  at::SymDimVector shape = outline.shape;
  if (reduction.reducer == Reducer::kNone) return shape;
  const auto reduced = shape.end() - (reduction.of_columns ? 2 : 1);
  if (keeps_dimension) {
    *reduced = 1;
  } else {
    shape.erase(reduced);
  }
  if (reduction.of_columns && call.grouped()) shape.insert(shape.begin(), call.offsets.sym_size(0));
  return shape;
}

bool has_a_block_scales(const Call& call) {
  const Tensor& scale = call.a.scales;
  return scale.defined() && c10::isFloat8Type(call.left().scalar_type()) && scale.dim() > 0 &&
         !is_one(scale.sym_size(-1));
}

bool has_b_block_scales(const Call& call) {
  const Tensor& scale = call.b[0].scales;
  if (!scale.defined() || !c10::isFloat8Type(call.right().scalar_type()) || scale.dim() < 2)
    return false;
  // Even with one block along K, a scale may serve 128 columns.
  return !is_one(scale.sym_size(-2)) ||
         (call.right().dim() > 1 && TORCH_GUARD_OR_FALSE(scale.sym_size(-1).sym_gt(1)) &&
          TORCH_GUARD_OR_FALSE(
              scale.sym_size(-1).sym_eq(count_scale_blocks(call.right().sym_size(-1)))));
}

void check_storage(const char* op, const char* name, const Tensor& tensor) {
  if (!tensor.defined() || !tensor.has_storage()) return;
  const c10::Storage& storage = tensor.storage();
  if (storage.device_type() == at::kMeta || tensor.numel() == 0) return;
  const size_t needed = at::detail::computeStorageNbytes(
      tensor.sizes(), tensor.strides(), tensor.element_size(), tensor.storage_offset());
  const size_t held = storage.data() ? storage.nbytes() : 0;
  TORCH_CHECK(needed <= held, "tilegemm.", op, ": ", name, " has shape ", tensor.sizes(),
              " and spans ", needed, " bytes, but its storage has ", held,
              "; it was freed or resized");
}

}  // namespace tilegemm::detail
