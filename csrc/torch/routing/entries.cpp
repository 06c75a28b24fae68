#include "torch/routing/entries.h"

#include <ATen/BlasBackend.h>
#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <c10/util/strides.h>

#include <algorithm>
#include <cfloat>
#include <map>

#include "torch/encoded.h"
#include "torch/schema.h"

namespace tilegemm::detail {
namespace {

using Kind = AtenEntry::Kind;

// The rest arrive through these: mv as addmv, addbmm as addmm, einsum and bilinear as bmm.
// Inductor calls the `out` overloads.
const struct {
  const char* name;
  Kind kind;
  std::vector<const char*> overloads;
} kEntryNames[] = {
    {"aten::mm", Kind::kMatrices, {"", "out", "dtype", "dtype_out"}},
    {"aten::addmm", Kind::kMatrices, {"", "out", "dtype", "dtype_out"}},
    {"aten::addmm_", Kind::kMatrices, {""}},
    {"aten::_addmm_activation", Kind::kMatrices, {"", "out"}},
    {"aten::bmm", Kind::kBatches, {"", "out", "dtype", "dtype_out"}},
    {"aten::baddbmm", Kind::kBatches, {"", "out", "dtype", "dtype_out"}},
    {"aten::baddbmm_", Kind::kBatches, {""}},
    {"aten::addmv", Kind::kMatrixByVector, {"", "out"}},
    {"aten::addmv_", Kind::kMatrixByVector, {""}},
    {"aten::dot", Kind::kVectors, {""}},
    {"aten::vdot", Kind::kConjugateVectors, {""}},
    {"aten::_int_mm", Kind::kIntegers, {"", "out"}},
    {"aten::_scaled_mm", Kind::kScaled, {"", "out"}},
    {"aten::_scaled_mm_v2", Kind::kScaledByRecipe, {"", "out"}},
    {"aten::_grouped_mm", Kind::kGrouped, {""}},
    {"aten::_scaled_grouped_mm", Kind::kScaledGrouped, {""}},
    {"aten::_scaled_grouped_mm_v2", Kind::kScaledGrouped, {""}},
};

AtenEntry entry_of(const c10::OperatorHandle& op, Kind kind) {
  const c10::FunctionSchema& schema = op.schema();
  const auto position = [&](const char* name) {
    return schema.argumentIndexWithName(name).value_or(-1);
  };
  return {.op = op,
          .kind = kind,
          .argument_count = int(schema.arguments().size()),
          .beta = position("beta"),
          .alpha = position("alpha"),
          .bias = position("bias"),
          .out_dtype = position("out_dtype"),
          .use_gelu = position("use_gelu"),
          .destination = schema.name().ends_with('_') ? 0 : position("out")};
}

// Filled in before the entry's kernel is registered.
std::map<std::string, const std::optional<Format>*, std::less<>> four_bit_formats;

bool is_16_bit_float(ScalarType type) { return type == at::kHalf || type == at::kBFloat16; }

bool starts_on_16_bytes(const Tensor& tensor) {
  return reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0;
}

bool is_dense_by_columns(const Tensor& matrix) {
  return matrix.stride(0) == 1 && matrix.stride(1) == matrix.size(0);
}

// Each `read_` step fills in more of the call, and is false where ATen might refuse it.
class AtenReader {
 public:
  AtenReader(const AtenEntry& entry, const c10::IValue* arguments, AtenCall& result)
      : entry_(entry), arguments_(arguments), result_(result), call_(result.call) {}

  bool read() {
    const bool adds = entry_.beta >= 0;
    call_.a = {tensor(adds)};
    call_.b.push_back({tensor(adds + 1)});
    result_.destination = tensor(entry_.destination);
    if (!call_.left().defined() || !call_.right().defined()) return false;
    if (entry_.destination >= 0 && !result_.destination.defined()) return false;
    operand_type() = result_type() = call_.left().scalar_type();
    if (!read_form() || (adds && !read_addend()) || !fits_destination()) return false;
    if (result_.strides.empty()) result_.strides = c10::contiguous_strides(result_.sizes);
    result_.outline.shape.assign(result_.sizes.begin(), result_.sizes.end());
    return true;
  }

 private:
  ScalarType& operand_type() { return result_.outline.operand_type; }
  ScalarType& result_type() { return result_.outline.result_type; }

  Tensor tensor(int position) const {
    return position < 0 || arguments_[position].isNone() ? Tensor()
                                                         : arguments_[position].toTensor();
  }

  std::optional<ScalarType> out_dtype() const {
    if (entry_.out_dtype < 0 || arguments_[entry_.out_dtype].isNone()) return std::nullopt;
    return arguments_[entry_.out_dtype].toScalarType();
  }

  bool read_form() {
    switch (entry_.kind) {
      case Kind::kMatrices: return read_sizes(2, 2) && read_floating_types();
      case Kind::kBatches: return read_sizes(3, 3) && read_floating_types();
      case Kind::kMatrixByVector: return read_sizes(2, 1) && read_vector_types();
      case Kind::kConjugateVectors: call_.a.matrix = call_.left().conj(); [[fallthrough]];
      case Kind::kVectors: return read_sizes(1, 1) && read_vector_types();
      case Kind::kIntegers: return read_sizes(2, 2) && read_integers();
      case Kind::kScaled:
        return arguments_[5].isNone() && read_sizes(2, 2) && read_float8(tensor(2), tensor(3));
      case Kind::kScaledByRecipe: return read_sizes(2, 2) && read_recipes();
      case Kind::kGrouped: return read_groups();
      case Kind::kScaledGrouped: return false;
      case Kind::kFourBit: return read_four_bits();
    }
    return false;
  }

  bool read_sizes(int a_rank, int b_rank) {
    const at::IntArrayRef a = call_.left().sizes(), b = call_.right().sizes();
    if (std::ssize(a) != a_rank || std::ssize(b) != b_rank) return false;
    if (a.back() != b[std::max(b_rank - 2, 0)] || (a_rank == 3 && a[0] != b[0])) return false;
    const auto fits_blas = [](int64_t size) { return size > 0 && size <= INT32_MAX; };
    if (!std::ranges::all_of(a, fits_blas) || !std::ranges::all_of(b, fits_blas)) return false;
    result_.sizes.assign(a.begin(), a.end() - 1);
    if (b_rank > 1) result_.sizes.push_back(b.back());
    return true;
  }

  bool read_floating_types() {
    const ScalarType type = operand_type();
    result_type() = out_dtype().value_or(type);
    return call_.right().scalar_type() == type && to_dtype(type) && c10::elementSize(type) > 1 &&
           type != at::kInt &&
           (result_type() == type || (is_16_bit_float(type) && result_type() == at::kFloat));
  }

  // The vendors' gemv and dot never round to tf32.
  bool read_vector_types() {
    call_.precision = Precision::kIeee;
    return read_floating_types();
  }

  bool read_addend() {
    const Tensor c = tensor(0);
    call_.alpha = arguments_[entry_.alpha].toScalar();
    call_.beta = arguments_[entry_.beta].toScalar();
    if (!c.defined() || equals(call_.alpha, 0) || !is_factor(call_.alpha) ||
        !is_factor(call_.beta) || !at::is_expandable_to(c.sizes(), result_.sizes)) {
      return false;
    }
    if (c.scalar_type() != operand_type() && c.scalar_type() != result_type()) return false;
    if (out_dtype() && entry_.kind == Kind::kBatches && c.sizes() != result_.sizes) return false;
    if (!equals(call_.beta, 0)) call_.c = c;
    if (entry_.use_gelu < 0) return true;
    // On a GPU, ATen's fused GELU is the approximate one.
    call_.activation = !arguments_[entry_.use_gelu].toBool() ? Transform::kRelu
                       : c.is_cpu()                          ? Transform::kGelu
                                                             : Transform::kGeluTanh;
    return !c.is_complex();
  }

  // ATen refuses one that overflows the type that it is converted to.
  bool is_factor(const at::Scalar& factor) {
    if (factor.isComplex() && !call_.left().is_complex()) return false;
    const ScalarType type = c10::toRealValueType(operand_type());
    const double largest = type == at::kDouble                                         ? DBL_MAX
                           : type == at::kHalf && entry_.kind == Kind::kMatrixByVector ? 65504
                                                                                       : FLT_MAX;
    const double size = std::abs(factor.toComplexDouble());
    return size <= largest || !std::isfinite(size);
  }

  bool read_integers() {
    const Tensor &a = call_.left(), &b = call_.right();
    result_type() = at::kInt;
    return a.scalar_type() == at::kChar && b.scalar_type() == at::kChar && a.size(0) > 16 &&
           (b.size(0) | b.size(1)) % 8 == 0 && a.is_contiguous() &&
           (b.is_contiguous() || is_dense_by_columns(b)) && starts_on_16_bytes(a) &&
           starts_on_16_bytes(b);
  }

  // With one scale for each operand, or one for each row of a and column of b.
  bool read_float8(const Tensor& a_scale, const Tensor& b_scale) {
    const Tensor &a = call_.left(), &b = call_.right();
    const Tensor& bias = call_.bias = tensor(entry_.bias);
    call_.a.scales = a_scale, call_.b[0].scales = b_scale;
    result_type() = out_dtype().value_or(operand_type());
    const int64_t m = a.size(0), n = b.size(1);
    for (const Tensor* operand : {&a, &b}) {
      const ScalarType type = operand->scalar_type();
      if ((type != at::kFloat8_e4m3fn && type != at::kFloat8_e5m2) || !starts_on_16_bytes(*operand))
        return false;
    }
    for (const Tensor* scale : {&a_scale, &b_scale}) {
      if (!scale->defined() || scale->scalar_type() != at::kFloat || scale->dim() > 2) return false;
    }
    if (!a.is_contiguous() || !is_dense_by_columns(b) || (b.size(0) | n) % 16 != 0) return false;
    if (bias.defined() && !(is_16_bit_float(result_type()) && bias.scalar_type() == result_type() &&
                            bias.dim() == 1 && bias.size(0) == n && bias.is_contiguous())) {
      return false;
    }
    if (a_scale.numel() == 1 && b_scale.numel() == 1) {
      return (is_16_bit_float(result_type()) || result_type() == at::kFloat) &&
             (a.scalar_type() == at::kFloat8_e4m3fn || b.scalar_type() == at::kFloat8_e4m3fn);
    }
    return a_scale.sizes().equals({m, 1}) && b_scale.sizes().equals({1, n}) &&
           a_scale.is_contiguous() && b_scale.is_contiguous() && result_type() == at::kBFloat16 &&
           b.scalar_type() == at::kFloat8_e4m3fn;
  }

  // Each operand comes with lists of scales, of their recipes and of their swizzles.
  bool read_recipes() {
    const auto a_scales = arguments_[2].toListRef(), b_scales = arguments_[5].toListRef();
    if (a_scales.size() != 1 || b_scales.size() != 1) return false;
    if (!read_float8(a_scales[0].toTensor(), b_scales[0].toTensor())) return false;
    using at::blas::ScalingType;
    const ScalingType recipe =
        call_.b[0].scales.numel() == 1 ? ScalingType::TensorWise : ScalingType::RowWise;
    const auto is_only = [&](int position, auto value) {
      const auto list = arguments_[position].toListRef();
      return list.size() == 1 && list[0].toInt() == int64_t(value);
    };
    const auto is_unswizzled = [&](int position) {
      return arguments_[position].toListRef().empty() ||
             is_only(position, at::blas::SwizzleType::NO_SWIZZLE);
    };
    return is_only(3, recipe) && is_only(6, recipe) && is_unswizzled(4) && is_unswizzled(7) &&
           arguments_[10].toListRef().empty();
  }

  bool read_groups() {
    const Tensor &a = call_.left(), &b = call_.right();
    const Tensor& offsets = call_.offsets = tensor(2);
    if (!read_floating_types() || result_type() != operand_type() || a.element_size() > 4 ||
        tensor(entry_.bias).defined()) {
      return false;
    }
    if (!offsets.defined()) {
      if (!read_sizes(3, 3)) return false;
    } else {
      if (offsets.scalar_type() != at::kInt || offsets.dim() != 1 || offsets.numel() == 0) {
        return false;
      }
      if (read_sizes(2, 2)) {
        result_.sizes.insert(result_.sizes.begin(), offsets.numel());
      } else if (!read_sizes(2, 3) || b.size(0) != offsets.numel()) {
        return false;
      }
    }
    // With CUDA, ATen pads the result's rows to 16 bytes.
    const int64_t unit = at::Context::hasROCM() ? 1 : 16 / a.element_size();
    at::DimVector padded = result_.sizes;
    padded.back() = (padded.back() + unit - 1) / unit * unit;
    result_.strides = c10::contiguous_strides(padded);
    return has_regular_lines(a) && has_regular_lines(b);
  }

  // (A, B, shapeB, absmax, blocksize, quant_type, bias, absmax_8bit, absmax_code, absmax_offset)
  bool read_four_bits() {
    const Tensor &a = call_.left(), &bias = call_.bias = tensor(entry_.bias);
    const auto shape = arguments_[2].toListRef();
    const auto formats = four_bit_formats.find(arguments_[5].toStringView());
    if (formats == four_bit_formats.end() || shape.size() != 2 || a.dim() == 0) return false;
    const int64_t n = shape[0].toInt(), k = shape[1].toInt(), group = arguments_[4].toInt();
    if (!is_float32_or_16_bit(a.scalar_type()) || a.numel() == 0 || a.size(-1) != k || n <= 0 ||
        group <= 0 || k % group != 0 ||
        (bias.defined() && (bias.dtype() != a.dtype() || !bias.sizes().equals({n})))) {
      return false;
    }
    const bool is_nested = tensor(7).defined();
    const Tensor codes = as_rows(call_.right(), at::kByte, n, k / 2);
    const Tensor scales = tensor(is_nested ? 7 : 3);
    const Tensor parts[] = {as_rows(scales, is_nested ? at::kByte : at::kFloat, n, k / group),
                            tensor(8), tensor(3), tensor(9)};
    const c10::ArrayRef<Tensor> given(parts, is_nested ? 4 : 1);
    if (!codes.defined() || !std::ranges::all_of(given, &Tensor::defined) ||
        scales.dtype() != parts[0].dtype()) {
      return false;
    }
    call_.b[0] = {codes};
    try {
      attach_format(call_.b[0], *formats->second[is_nested], a.scalar_type(), given);
    } catch (const c10::Error&) {  // Such as a longer group than ours.
      return false;
    }
    result_.sizes.assign(a.sizes().begin(), a.sizes().end() - 1);
    result_.sizes.push_back(n);
    return true;
  }

  // The same memory as a matrix, or nothing. The dispatcher's views would double a call's host
  // time.
  static Tensor as_rows(const Tensor& flat, ScalarType type, int64_t rows, int64_t columns) {
    const int64_t size = c10::elementSize(type),
                  first = flat.storage_offset() * flat.element_size();
    if (!flat.is_contiguous() || int64_t(flat.nbytes()) != rows * columns * size) return {};
    Tensor view = at::detail::make_tensor<c10::TensorImpl>(
        c10::TensorImpl::VIEW, c10::Storage(flat.storage()), flat.key_set(),
        c10::scalarTypeToTypeMeta(type));
    view.unsafeGetTensorImpl()->set_sizes_and_strides(at::IntArrayRef{rows, columns},
                                                      at::IntArrayRef{columns, 1}, first / size);
    return view;
  }

  static bool has_regular_lines(const Tensor& operand) {
    const auto are_lines = [&](int along, int across) {
      return operand.stride(along) == 1 && operand.stride(across) >= operand.size(along);
    };
    const bool by_columns = are_lines(-2, -1);
    return (by_columns || are_lines(-1, -2)) && starts_on_16_bytes(operand) &&
           operand.stride(by_columns ? -1 : -2) * operand.element_size() % 16 == 0;
  }

  // Only the plain `out` overloads are sure to resize.
  bool fits_destination() {
    const Tensor& d = result_.destination;
    if (!d.defined()) return true;
    const bool is_plain = entry_.kind < Kind::kIntegers && !out_dtype();
    if (d.scalar_type() != result_type()) return false;
    if (d.sizes() == result_.sizes) return is_plain || d.is_contiguous();
    return entry_.destination > 0 && (is_plain || entry_.is_scaled());
  }

  const AtenEntry& entry_;
  const c10::IValue* arguments_;
  AtenCall& result_;
  Call& call_;
};

// Named tensors are gone from the newer releases.
bool is_named(const auto& tensor) {
  if constexpr (requires { tensor.has_names(); }) return tensor.has_names();
  return false;
}

bool is_plainly_on(const c10::IValue& argument, at::Device device) {
  if (argument.isList()) {
    return std::ranges::all_of(
        argument.toListRef(), [&](const c10::IValue& item) { return is_plainly_on(item, device); });
  }
  if (!argument.isTensor() || !argument.toTensor().defined()) return true;
  const Tensor& tensor = argument.toTensor();
  return tensor.device() == device && !is_named(tensor) && !tensor._is_zerotensor();
}

}  // namespace

const std::vector<AtenEntry>& aten_entries() {
  static const auto* entries = [] {
    auto* found = new std::vector<AtenEntry>;
    for (const auto& [name, kind, overloads] : kEntryNames) {
      for (const char* overload : overloads) {
        const auto op = c10::Dispatcher::singleton().findSchema({name, overload});
        if (op) found->push_back(entry_of(*op, kind));
      }
    }
    return found;
  }();
  return *entries;
}

const AtenEntry* bitsandbytes_entry() {
  if (four_bit_formats.empty()) return nullptr;
  static const auto* entry =
      new AtenEntry(entry_of(find_operator("bitsandbytes::gemm_4bit"), Kind::kFourBit));
  return entry;
}

void name_four_bit_format(const std::string& name, const std::string& encodings) {
  const auto& formats = formats_of(encodings);
  TORCH_INTERNAL_ASSERT(formats.size() == 2 && formats[0] && formats[1]);
  four_bit_formats[name] = formats.data();
}

std::optional<AtenCall> read_aten_call(const AtenEntry& entry, const c10::IValue* arguments) {
  std::optional<AtenCall> result(std::in_place);
  const auto is_beside_a = [&](const c10::IValue& argument) {
    return is_plainly_on(argument, result->call.left().device());
  };
  if (!AtenReader(entry, arguments, *result).read() ||
      !std::all_of(arguments, arguments + entry.argument_count, is_beside_a)) {
    result.reset();
  }
  return result;
}

}  // namespace tilegemm::detail
