#include "torch/schema.h"

#include <torch/library.h>

#include <string_view>

#include "torch/encoded.h"
#include "torch/program.h"
#include "torch/transforms.h"

namespace tilegemm::detail {
namespace {

using c10::IValue;

constexpr std::pair<const char*, Precision> kPrecisionNames[] = {{"ieee", Precision::kIeee},
                                                                 {"split", Precision::kSplit},
                                                                 {"tf32", Precision::kTf32},
                                                                 {"float8", Precision::kFloat8}};

Transform read_transform(const char* argument, const IValue& name) {
  return name.isNone() ? Transform::kNone : transform_named(argument, name.toStringView());
}

std::string read_tile(const IValue& value) {
  if (value.isNone()) return {};
  TORCH_CHECK(!value.toStringView().empty(),
              "tilegemm: tile is '', but must be None or a name from torch_tilegemm.tiles()");
  return value.toStringRef();
}

Tensor read_tensor(const IValue& value) { return value.isNone() ? Tensor() : value.toTensor(); }

// Where the schema allows no None, Python's argument parser turns one into an undefined tensor.
Tensor read_required(const char* argument, const IValue& value) {
  TORCH_CHECK(value.isNone() || value.toTensor().defined(), "tilegemm: ", argument,
              " is None, but must be a tensor");
  return read_tensor(value);
}

void read_b(Call& call, const IValue& value) {
  for (const IValue& it : value.isTensor() ? c10::ArrayRef(value) : elements_of(value)) {
    call.b.push_back({read_required("b", it)});
  }
}

void read_b_scales(Call& call, size_t product, const IValue& value) {
  if (product < call.b.size()) call.b[product].scales = read_tensor(value);
}

void read_c_in_place(Call& call, const IValue& value) {
  call.c = call.outputs.emplace_back(read_required("c", value));
  call.out_dtype = call.c.scalar_type();
}

void read_tensors(Tensors& tensors, const IValue& list) {
  for (const IValue& it : elements_of(list)) tensors.push_back(it.toTensor());
}

void read_numbers(Call& call, const IValue& list) {
  for (const IValue& it : elements_of(list)) call.numbers.push_back(it.toScalar());
}

// The dispatcher does not look into a list that is optional, and so has unwrapped none of these.
void require_plain(const Call& call, const char* name, const Tensor& tensor) {
  using enum c10::DispatchKey;
  const c10::DispatchKeySet wrappers(
      {Python, Functionalize, FuncTorchBatched, FuncTorchGradWrapper});
  TORCH_CHECK_NOT_IMPLEMENTED(
      tensor.is_meta() || call.left().key_set().isSupersetOf(tensor.key_set() & wrappers),
      "tilegemm: ", name,
      " must be plain tensors, as the first a is, and not of a subclass that has its own ops");
}

void read_terms(Call& call, const IValue& list) {
  const auto operands = elements_of(list);
  const size_t each = 1 + call.b.size();
  TORCH_CHECK(operands.empty() ||
                  (each > 1 && operands.size() % each == 0 && operands.size() / each < kMostTerms),
              "tilegemm.fused_gemm: a sum has at most ", kMostTerms,
              " terms, each with as many b as the first");
  for (size_t i = 0; i < operands.size(); ++i) {
    require_plain(call, "the terms of a sum", read_required("terms", operands[i]));
    if (i % each == 0) {
      call.tail.push_back({{read_required("a", operands[i])}});
    } else {
      call.tail.back().b.push_back({read_required("b", operands[i])});
    }
  }
}

// `decoding` is the argument after them.
void read_encodings(Call& call, const IValue& encodings, const IValue& decoding) {
  if (encodings.isNone()) return;
  Tensors all_parts;
  read_tensors(all_parts, decoding);
  c10::ArrayRef<Tensor> parts = all_parts;
  const auto& formats = formats_of(encodings.toStringRef());
  TORCH_CHECK(call.left().defined() && formats.size() == (1 + call.tail.size()) * call.b.size(),
              "tilegemm: encodings must have an entry for each b");
  for (const Tensor& part : parts) require_plain(call, "the scales of a QuantizedWeight", part);
  const std::optional<Format>* format = formats.data();
  call.for_each_term([&](const Call::Operand& a, auto& rights) {
    for (Call::Operand& b : rights) {
      if (*format) parts = attach_format(b, **format, a.matrix.scalar_type(), parts);
      ++format;
    }
  });
}

// A name ends in ! where the op writes to that argument.
#define TILEGEMM_READER(name, statement) \
  {name, []([[maybe_unused]] Call& call, [[maybe_unused]] const IValue& value) { statement; }}
constexpr std::pair<std::string_view, void (*)(Call&, const IValue&)> kReaders[] = {
    TILEGEMM_READER("a", call.a.matrix = read_required("a", value)),
    TILEGEMM_READER("a_scale", call.a.scales = read_tensor(value)),
    TILEGEMM_READER("a_transform", call.a.transform = read_transform("a_transform", value)),
    TILEGEMM_READER("b", read_b(call, value)),
    TILEGEMM_READER("b_scale", read_b_scales(call, 0, value)),
    TILEGEMM_READER("second_b_scale", read_b_scales(call, 1, value)),
    TILEGEMM_READER("b_transform", if (!value.isNone()) call.b[0].transform =
                                       read_transform("b_transform", value)),
    TILEGEMM_READER("offsets", call.offsets = read_required("offsets", value)),
    TILEGEMM_READER("program",
                    if (!value.isNone()) call.program = &program_of(value.toStringRef())),
    TILEGEMM_READER("inputs", read_tensors(call.inputs, value)),
    TILEGEMM_READER("numbers", read_numbers(call, value)),
    TILEGEMM_READER("c", call.c = read_tensor(value)),
    TILEGEMM_READER("c!", read_c_in_place(call, value)),
    TILEGEMM_READER("bias", call.bias = read_tensor(value)),
    TILEGEMM_READER("alpha", call.alpha = value.toScalar()),
    TILEGEMM_READER("beta", call.beta = value.toScalar()),
    TILEGEMM_READER("activation", call.activation = read_transform("activation", value)),
    TILEGEMM_READER("c_transform", call.c_transform = read_transform("c_transform", value)),
    TILEGEMM_READER("out_dtype", call.out_dtype = value.toOptional<ScalarType>()),
    TILEGEMM_READER("precision", call.precision = read_precision(value)),
    TILEGEMM_READER("batch_invariant", call.batch_invariant = value.toBool()),
    TILEGEMM_READER("tile", call.tile = read_tile(value)),
    TILEGEMM_READER("outputs!", read_tensors(call.outputs, value)),
    TILEGEMM_READER("scales!", call.result_scales = value.toTensor()),
    TILEGEMM_READER("fills_rest", call.fills_rest = value.toBool()),
    TILEGEMM_READER("terms", read_terms(call, value)),
    TILEGEMM_READER("encodings", read_encodings(call, value, (&value)[1])),
    TILEGEMM_READER("decoding", ),
    // These two are for _plans itself.
    TILEGEMM_READER("device", ),
    TILEGEMM_READER("candidates", ),
};
#undef TILEGEMM_READER

}  // namespace

Schema::Schema(const char* text) : text(text) {
  const c10::FunctionSchema schema = torch::schema(text);
  for (const c10::Argument& argument : schema.arguments()) {
    const std::string name = argument.name() + (argument.alias_info() ? "!" : "");
    const auto found = std::ranges::find(kReaders, name, [](const auto& it) { return it.first; });
    TORCH_INTERNAL_ASSERT(found != std::end(kReaders), "no reader for ", name);
    readers_.at(argument_count++) = found->second;
  }
}

Call Schema::read(const Stack& stack) const {
  const IValue* arguments = stack.data() + stack.size() - argument_count;
  Call call;
  for (size_t i = 0; i < argument_count; ++i) readers_[i](call, arguments[i]);
  return call;
}

c10::OperatorHandle find_operator(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
}

const c10::OperatorHandle& operator_of(const Call& call, bool with_pre_activation) {
  static const c10::OperatorHandle operators[2][2] = {
      {find_operator("tilegemm::gemm"), find_operator("tilegemm::_gemm_with_pre_activation")},
      {find_operator("tilegemm::grouped_gemm"),
       find_operator("tilegemm::_grouped_gemm_with_pre_activation")}};
  return operators[call.grouped()][with_pre_activation];
}

Tensor dispatch(const Call& call) {
  const Call::Operand &a = call.a, &b = call.b[0];
  Stack stack;
  stack.reserve(kGemm.argument_count);
  if (call.grouped()) {
    torch::jit::push(stack, a.matrix, b.matrix, call.offsets, boxed(call.bias),
                     boxed(call.activation), call.out_dtype);
  } else {
    torch::jit::push(stack, a.matrix, b.matrix, boxed(call.c), call.alpha, call.beta,
                     boxed(call.bias), boxed(a.scales), boxed(b.scales), boxed(call.activation),
                     boxed(a.transform), boxed(b.transform), boxed(call.c_transform),
                     call.out_dtype);
  }
  torch::jit::push(stack, boxed(call.precision), call.batch_invariant,
                   call.tile.empty() ? IValue() : call.tile);
  operator_of(call, false).callBoxed(stack);
  return std::move(stack.back()).toTensor();
}

Precision read_precision(const IValue& value) {
  if (value.isNone()) return Precision::kFull;
  for (const auto& [name, precision] : kPrecisionNames) {
    if (value.toStringView() == name) return precision;
  }
  TORCH_CHECK(false, "tilegemm: precision is '", value.toStringView(),
              "', but must be one of None, ieee, split, tf32, float8");
}

IValue boxed(Precision wanted) {
  for (const auto& [name, precision] : kPrecisionNames) {
    if (precision == wanted) return name;
  }
  return {};
}

IValue boxed(Transform transform) {
  return transform == Transform::kNone ? IValue() : name_of(transform);
}

}  // namespace tilegemm::detail
