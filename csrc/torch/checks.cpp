#include "torch/checks.h"

#include <ATen/EmptyTensor.h>

#include "torch/overlap.h"

namespace tilegemm::detail {
namespace {

constexpr std::pair<ScalarType, DType> kTypePairs[] = {
    {at::kBFloat16, DType::kBFloat16},
    {at::kFloat, DType::kFloat32},
    {at::kHalf, DType::kFloat16},
    {at::kDouble, DType::kFloat64},
    {at::kComplexFloat, DType::kComplex64},
    {at::kComplexDouble, DType::kComplex128},
    {at::kChar, DType::kInt8},
    {at::kFloat8_e4m3fn, DType::kFloat8E4M3},
    {at::kFloat8_e5m2, DType::kFloat8E5M2},
    {at::kFloat8_e4m3fnuz, DType::kFloat8E4M3Fnuz},
    {at::kFloat8_e5m2fnuz, DType::kFloat8E5M2Fnuz},
    {at::kInt, DType::kInt32}};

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

bool has_scale(const Call& call) { return call.a_scale.defined() || call.b_scale.defined(); }

std::array<NamedTensor, 6> inputs_other_than_c(const Call& call) {
  return {{{"a", call.a},
           {"b", call.b},
           {"bias", call.bias},
           {"a_scale", call.a_scale},
           {"b_scale", call.b_scale},
           {"offsets", call.offsets}}};
}

void check_devices(const Call& call) {
  const at::Device device = call.a.device();
  const auto check_device = [&](const NamedTensor& input) {
    TILEGEMM_REQUIRE(!input.tensor.defined() || input.tensor.device() == device, input.name,
                     " is on ", input.tensor.device(), ", but must be on a's device, ", device);
  };
  for (const NamedTensor& input : inputs_other_than_c(call)) check_device(input);
  check_device({"c", call.c});
}

// Types.

ScalarType promoted_operand_type(const Call& call) {
  for (const auto& [name, operand] : {NamedTensor{"a", call.a}, {"b", call.b}}) {
    TILEGEMM_REQUIRE(to_dtype(operand.scalar_type()) && operand.scalar_type() != at::kInt, name,
                     " is ", type_of(operand),
                     ", but must be float16, bfloat16, float32, float64, complex64, complex128, "
                     "int8, float8_e4m3fn, float8_e5m2, float8_e4m3fnuz or float8_e5m2fnuz");
  }
  const ScalarType a = call.a.scalar_type();
  const ScalarType b = call.b.scalar_type();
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
  TILEGEMM_REQUIRE(!has_scale(call), call.a_scale.defined() ? "a_scale" : "b_scale",
                   " is given, but an int32 result takes no scale", kRemedy);
}

void check_transforms(const Call& call, const Outline& outline) {
  const NamedTransform positions[] = {
      {"a_transform", call.a_transform, call.a.is_complex()},
      {"b_transform", call.b_transform, call.b.is_complex()},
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

void check_types(const Call& call, Outline& outline) {
  outline.operand_type = promoted_operand_type(call);
  outline.result_type = checked_result_type(call, outline.operand_type);
  if (const char* name = complex_term(call); name && !c10::isComplexType(outline.operand_type)) {
    TILEGEMM_REQUIRE(c10::isComplexType(outline.result_type), name,
                     " is complex, but the result is ", python_name(outline.result_type),
                     " and would drop its imaginary part; pass a complex operand or out_dtype");
    TILEGEMM_REQUIRE(c10::elementSize(outline.operand_type) > 1, name, " is complex, but must be ",
                     "real for ", python_name(outline.operand_type), " operands");
    outline.operand_type = c10::promoteTypes(outline.operand_type, at::kComplexFloat);
  }
  if (outline.result_type == at::kInt) check_integer_result(call);
  for (const auto& [name, scale] :
       {NamedTensor{"a_scale", call.a_scale}, {"b_scale", call.b_scale}}) {
    if (!scale.defined()) continue;
    TILEGEMM_REQUIRE(scale.scalar_type() == at::kFloat, name, " is ", type_of(scale),
                     ", but must be float32");
    TILEGEMM_REQUIRE(!c10::isComplexType(outline.operand_type), name,
                     " is given for a complex product, but only real ones take scales");
  }
  check_transforms(call, outline);
}

// Shapes.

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
  const NamedTensor a{"a_scale", call.a_scale}, b{"b_scale", call.b_scale};
  const c10::SymInt one = 1;
  const bool a_has_blocks = has_a_block_scales(call), b_has_blocks = has_b_block_scales(call);
  const c10::SymInt blocks =
      a_has_blocks || b_has_blocks ? count_scale_blocks(call.a.sym_size(-1)) : one;
  if (a_has_blocks) check_blocks(call, a, -1, blocks);
  if (b_has_blocks) {
    check_blocks(call, b, -2, blocks);
    if (TORCH_GUARD_OR_FALSE(call.b_scale.sym_size(-1).sym_eq(count_scale_blocks(n))))
      n = count_scale_blocks(n);
  }
  check_scale(call, a, a_batch, m, a_has_blocks ? blocks : one);
  check_scale(call, b, b_batch, b_has_blocks ? blocks : one, n);
}

void check_depth(const Call& call) {
  const c10::SymIntArrayRef a = call.a.sym_sizes();
  const c10::SymIntArrayRef b = call.b.sym_sizes();
  const c10::SymInt& b_rows = b.size() == 1 ? b[0] : b[b.size() - 2];
  TILEGEMM_REQUIRE_EQUAL(a.back(), b_rows, "a has shape ", a, " and b has shape ", b, ", but a's ",
                         a.back(), " columns must match b's ", b_rows, " rows");
}

at::SymDimVector broadcast_batch(const Call& call) {
  const c10::SymIntArrayRef a = call.a.sym_sizes();
  const c10::SymIntArrayRef b = call.b.sym_sizes();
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
  for (const auto& [name, operand] : {NamedTensor{"a", call.a}, {"b", call.b}}) {
    TILEGEMM_REQUIRE(operand.dim() > 0, name, " has shape [], but needs at least one dimension");
  }
  check_depth(call);
  const c10::SymInt m = call.a.dim() > 1 ? call.a.sym_size(-2) : 1;
  const c10::SymInt n = call.b.dim() > 1 ? call.b.sym_size(-1) : 1;
  at::SymDimVector shape = broadcast_batch(call);
  check_scales(call, shape, shape, m, n);
  if (call.a.dim() > 1) shape.push_back(m);
  if (call.b.dim() > 1) shape.push_back(n);
  if (call.c.defined()) check_broadcast(call, {"c", call.c}, shape);
  if (call.bias.defined()) check_shape(call, {"bias", call.bias}, {n});
  return shape;
}

at::SymDimVector grouped_shape(const Call& call) {
  check_offsets(call);
  TILEGEMM_REQUIRE(call.a.dim() == 2 && (call.b.dim() == 2 || call.b.dim() == 3), "a has shape ",
                   call.a.sym_sizes(), " and b has shape ", call.b.sym_sizes(),
                   ", but they must be (T, K) and (G, K, N), or (M, T) and (T, N)");
  check_depth(call);
  const c10::SymInt groups = call.offsets.sym_size(0);
  const c10::SymInt m = call.a.sym_size(0);
  const c10::SymInt n = call.b.sym_size(-1);
  if (call.b.dim() == 2) {
    TILEGEMM_REQUIRE(!call.bias.defined(), "bias is given, but (M, T) x (T, N) takes none");
    return {groups, m, n};
  }
  check_shape(call, {"offsets", call.offsets}, {call.b.sym_size(0)});
  if (call.bias.defined()) check_shape(call, {"bias", call.bias}, {groups, n});
  check_scales(call, {}, {groups}, m, n);
  return {m, n};
}

}  // namespace

Outline check(const Call& call) {
  check_devices(call);
  check_storages(call);
  Outline outline;
  check_types(call, outline);
  outline.shape = call.grouped() ? grouped_shape(call) : dense_shape(call);
  return outline;
}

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

bool has_a_block_scales(const Call& call) {
  const Tensor& scale = call.a_scale;
  return scale.defined() && c10::isFloat8Type(call.a.scalar_type()) && scale.dim() > 0 &&
         !is_one(scale.sym_size(-1));
}

bool has_b_block_scales(const Call& call) {
  const Tensor& scale = call.b_scale;
  if (!scale.defined() || !c10::isFloat8Type(call.b.scalar_type()) || scale.dim() < 2) return false;
  // Even with one block along K, a scale may serve 128 columns.
  return !is_one(scale.sym_size(-2)) ||
         (call.b.dim() > 1 && TORCH_GUARD_OR_FALSE(scale.sym_size(-1).sym_gt(1)) &&
          TORCH_GUARD_OR_FALSE(scale.sym_size(-1).sym_eq(count_scale_blocks(call.b.sym_size(-1)))));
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

void check_storages(const Call& call) {
  for (const auto& [name, input] : inputs_other_than_c(call))
    check_storage(call.name(), name, input);
  check_storage(call.name(), "c", call.c);
}

void check_in_place_shape(const Call& call, const Outline& outline) {
  check_shape(call, {"c", call.c}, outline.shape);
}

void check_in_place_memory(const Call& call) {
  TORCH_CHECK(!overlaps_itself(call.c), "tilegemm.gemm_: c has shape ", call.c.sizes(),
              " and strides ", call.c.strides(), ", but must not overlap itself; clone it");
  for (const auto& [name, input] : inputs_other_than_c(call)) {
    TORCH_CHECK(!input.defined() || !overlap(call.c, input), "tilegemm.gemm_: c overlaps ", name,
                " in memory, but must overlap no other input; clone ", name, " or call gemm");
  }
}

void check_tile_has_backend(const Call& call, bool has_backend) {
  TILEGEMM_REQUIRE(has_backend || call.tile.empty(), "tile is '", call.tile,
                   "', but must be None for CPU tensors: tiles run only on a GPU");
}

std::optional<DType> to_dtype(ScalarType type) {
  for (const auto& [theirs, ours] : kTypePairs) {
    if (theirs == type) return ours;
  }
  return std::nullopt;
}

std::optional<DType> to_epilogue_dtype(ScalarType type) {
  const std::optional<DType> ours = to_dtype(type);
  return ours && is_fnuz(*ours) ? std::nullopt : ours;
}

ScalarType to_scalar_type(DType type) {
  for (const auto& [theirs, ours] : kTypePairs) {
    if (ours == type) return theirs;
  }
  return at::kLong;
}

std::string python_name(ScalarType type) { return std::string(c10::getDtypeNames(type).first); }

}  // namespace tilegemm::detail
