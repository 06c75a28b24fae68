#include "torch/encoded.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>
#include <torch/library.h>

#include <bit>
#include <sstream>

#include "torch/backends.h"
#include "torch/batching.h"
#include "torch/check.h"
#include "torch/remembered.h"
#include "torch/transforms.h"

namespace tilegemm::detail {
namespace {

std::optional<Format> parse_format(const std::string& text) {
  if (text == "plain") return std::nullopt;
  std::istringstream words(text);
  words.imbue(std::locale::classic());
  Format format;
  words >> format.is_transposed >> format.is_nested >> format.encoding.high_first;
  for (float& value : format.encoding.table) words >> value;
  TORCH_CHECK(words && words.eof(), "tilegemm: '", text, "' is no encoding of a QuantizedWeight");
  return format;
}

// 0 unless they fit. A weight's sizes are not symbolic for long, so this may guard on them.
int group_of(const Tensor& codes, const Tensor& scales) {
  if (codes.scalar_type() != at::kByte || codes.dim() < 2 || scales.dim() != codes.dim()) return 0;
  for (int64_t axis = 0; axis < codes.dim() - 1; ++axis) {
    if (codes.sym_size(axis) != scales.sym_size(axis)) return 0;
  }
  for (int group = 1 << kLeastGroupBits; group <= 1 << kMostGroupBits; group *= 2) {
    if (scales.sym_size(-1) * (group / 2) == codes.sym_size(-1)) return group;
  }
  return 0;
}

bool nesting_fits(const Call::Weight& weight) {
  const auto is_list = [](const Tensor& it, const c10::SymInt& count) {
    return it.scalar_type() == at::kFloat && it.is_contiguous() && it.sym_numel() == count;
  };
  constexpr int kRun = 1 << Nesting::kRunBits;
  return weight.scales.scalar_type() == at::kByte && weight.scales.is_contiguous() &&
         is_list(weight.values, 256) && is_list(weight.offset, 1) &&
         is_list(weight.factors, (weight.scales.sym_numel() + (kRun - 1)) / kRun);
}

Tensor scales_in(ScalarType type, const Call::Weight& weight) {
  if (!weight.format->is_nested) return weight.scales.to(type);
  const Tensor factors = weight.factors.flatten().repeat_interleave(1 << Nesting::kRunBits);
  const Tensor values = weight.values.take(weight.scales.to(at::kLong));
  return (values * factors.narrow(0, 0, values.numel()).view_as(values) + weight.offset).to(type);
}

Tensor decoded_by_aten(const Call::Weight& weight, ScalarType type) {
  const ScalarType wide = wide_type(type);
  const Encoding& encoding = weight.format->encoding;
  const Tensor table =
      at::tensor(c10::ArrayRef<float>(encoding.table)).to(weight.codes.device(), wide);
  const Tensor low = weight.codes.bitwise_and(15), high = weight.codes.bitwise_right_shift(4);
  const Tensor codes =
      encoding.high_first ? at::stack({high, low}, -1) : at::stack({low, high}, -1);
  const Tensor scales = scales_in(wide, weight).unsqueeze(-1);
  at::DimVector groups(scales.sizes());
  groups.back() = 1 << weight.group_bits;
  return (table.take(codes.to(at::kLong)).reshape(groups) * scales).flatten(-2).to(type);
}

Tensor decoded_by_kernel(Call::Weight weight, ScalarType type, const Provider& provider) {
  make_readable(weight);
  at::DimVector sizes(weight.codes.sizes());
  sizes.back() *= 2;
  const Tensor values = at::empty(sizes, weight.codes.options().dtype(type));
  const auto as_batch = [](const Tensor& it) { return it.reshape({-1, it.size(-2), it.size(-1)}); };
  const auto matrices = [](const Tensor& it, DType stored) {
    Matrix matrix = matrix_of(it, stored, {});
    matrix.inner_stride = stride_from_end(it, 2);
    return matrix;
  };
  weight.codes = as_batch(weight.codes), weight.scales = as_batch(weight.scales);
  GroupScales scales = encoded_of(weight).scales;
  scales.matrix = matrices(weight.scales, scales.matrix.type);
  LaunchScope scope(values.device(), provider.index);
  provider.backend->decode({matrices(weight.codes, DType::kInt8), scales, weight.format->encoding,
                            matrices(as_batch(values), *to_dtype(type)), values.size(-2),
                            values.size(-1), Batch{1, weight.codes.size(0)}},
                           scope.stream());
  return values;
}

template <bool kMeta>
Tensor decode(const Tensor& codes, const std::string& encodings, at::TensorList decoding,
              ScalarType type) {
  const auto& formats = formats_of(encodings);
  TORCH_CHECK(formats.size() == 1 && formats[0] && c10::isFloatingType(type),
              "tilegemm: _decode takes one QuantizedWeight, and a floating type");
  Call::Operand b{codes};
  attach_format(b, *formats[0], type, decoding);
  b.for_each_tensor("b", "b_scale", [&](const char* name, const Tensor& it) {
    TORCH_CHECK(it.device() == codes.device(), "tilegemm.dequantize: ", name, " is on ",
                it.device(), ", but must be on ", codes.device());
    check_storage("dequantize", name, it);
  });
  if (!kMeta) return decoded(b);
  const auto turned = [&](const Tensor& it) { return formats[0]->is_transposed ? it.mT() : it; };
  return turned(at::empty_symint(turned(b.matrix).sym_sizes(), codes.options().dtype(type)));
}

}  // namespace

const std::vector<std::optional<Format>>& formats_of(const std::string& encodings) {
  using Formats = std::vector<std::optional<Format>>;
  return remembered<std::unordered_map<std::string, Formats>>(encodings, [&] {
    Formats formats;
    std::istringstream entries(encodings);  // Inductor's C++ wrapper can't quote a line break.
    for (std::string it; std::getline(entries, it, ';');) formats.push_back(parse_format(it));
    return formats;
  });
}

c10::ArrayRef<Tensor> attach_format(Call::Operand& b, const Format& format, ScalarType type,
                                    c10::ArrayRef<Tensor> parts) {
  const size_t count = format.is_nested ? 4 : 1;
  TORCH_CHECK(parts.size() >= count, "tilegemm: a QuantizedWeight lacks its scales");
  Call::Weight& weight = b.weight.emplace(Call::Weight{&format, b.matrix, parts[0]});
  if (format.is_nested)
    weight.values = parts[1], weight.factors = parts[2], weight.offset = parts[3];
  const int group = group_of(weight.codes, weight.scales);
  TORCH_CHECK(
      group && (format.is_nested ? nesting_fits(weight) : weight.scales.is_floating_point()),
      "tilegemm: the scales of a QuantizedWeight, ", python_name(weight.scales.scalar_type()), " ",
      weight.scales.sym_sizes(), ", do not fit its codes, ",
      python_name(weight.codes.scalar_type()), " ", weight.codes.sym_sizes());
  weight.group_bits = std::countr_zero(unsigned(group));

  at::SymDimVector sizes(weight.codes.sym_sizes());
  sizes.back() *= 2;
  if (format.is_transposed) std::swap(sizes.back(), sizes.end()[-2]);
  b.matrix = at::detail::empty_symint_meta(sizes, type, {}, {}, {}, {});
  return parts.slice(count);
}

void make_readable(Call::Weight& weight) {
  const ScalarType type = weight.scales.scalar_type();
  if (!is_float32_or_16_bit(type) && type != at::kFloat8_e8m0fnu && !weight.format->is_nested)
    weight.scales = weight.scales.to(at::kFloat);
  materialize(weight.codes), materialize(weight.scales);
}

Encoded encoded_of(const Call::Weight& weight) {
  const DType type = to_dtype(weight.scales.scalar_type()).value_or(DType::kInt8);
  GroupScales scales{matrix_of(weight.scales, type, {}), weight.group_bits};
  if (weight.format->is_nested) {
    const auto floats = [](const Tensor& it) {
      return static_cast<const float*>(matrix_of(it, DType::kFloat32, {}).data);
    };
    scales.nesting = {static_cast<const uint8_t*>(scales.matrix.data), floats(weight.values),
                      floats(weight.factors), floats(weight.offset)};
  }
  return {&weight.format->encoding, weight.format->is_transposed ? Major::kK : Major::kMN, scales};
}

Tensor decoded(const Call::Operand& b) {
  const at::AutoDispatchBelowADInplaceOrView no_gradient;
  const Call::Weight& weight = *b.weight;
  const ScalarType type = b.matrix.scalar_type();
  const Provider provider = provider_of(weight.codes.device());
  const Tensor values = provider.backend && is_float32_or_16_bit(type) && weight.codes.numel() > 0
                            ? decoded_by_kernel(weight, type, provider)
                            : decoded_by_aten(weight, type);
  return weight.format->is_transposed ? values.mT() : values;
}

TORCH_LIBRARY_FRAGMENT(tilegemm, library) {
  library.def("_decode(Tensor codes, str encodings, Tensor[] decoding, ScalarType dtype) -> Tensor",
              {at::Tag::pt2_compliant_tag});
  library.impl("_decode", c10::DispatchKey::CPU, decode<false>);
  library.impl("_decode", c10::DispatchKey::CUDA, decode<false>);
  library.impl("_decode", c10::DispatchKey::Meta, decode<true>);
}

}  // namespace tilegemm::detail
