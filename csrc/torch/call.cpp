#include "torch/call.h"

#include <string_view>

namespace tilegemm::detail {
namespace {

struct TransformEntry {
  const char* name;
  bool takes_complex;
};

constexpr TransformEntry kTransformEntries[] = {{"None", true},
#define TILEGEMM_ROW(enumerator, name, complex) {#name, complex},
                                                TILEGEMM_TRANSFORMS(TILEGEMM_ROW)
#undef TILEGEMM_ROW
};

constexpr std::pair<const char*, Precision> kPrecisionNames[] = {{"ieee", Precision::kIeee},
                                                                 {"split", Precision::kSplit},
                                                                 {"tf32", Precision::kTf32},
                                                                 {"float8", Precision::kFloat8}};

Transform read_transform(const char* argument, const c10::IValue& value) {
  if (value.isNone()) return Transform::kNone;
  const std::string_view name = value.toStringView();
  for (size_t i = 1; i < std::size(kTransformEntries); ++i) {
    if (name == kTransformEntries[i].name) return static_cast<Transform>(i);
  }
  std::string allowed;
  for (const TransformEntry& entry : kTransformEntries) {
    allowed += (allowed.empty() ? "" : ", ") + std::string(entry.name);
  }
  TORCH_CHECK(false, "tilegemm: ", argument, " is '", name, "', but must be one of ", allowed);
}

Precision read_precision(const c10::IValue& value) {
  if (value.isNone()) return Precision::kFull;
  for (const auto& [name, precision] : kPrecisionNames) {
    if (value.toStringView() == name) return precision;
  }
  TORCH_CHECK(false, "tilegemm: precision is '", value.toStringView(),
              "', but must be one of None, ieee, split, tf32, float8");
}

std::string read_tile(const c10::IValue& value) {
  if (value.isNone()) return {};
  TORCH_CHECK(!value.toStringView().empty(),
              "tilegemm: tile is '', but must be None or a name from torch_tilegemm.tiles()");
  return value.toStringRef();
}

Tensor read_tensor(const c10::IValue& value) {
  return value.isNone() ? Tensor() : value.toTensor();
}

// The Python argument parser turns None into an undefined tensor.
const Tensor& read_required(const char* argument, const c10::IValue& value) {
  TORCH_CHECK(value.toTensor().defined(), "tilegemm: ", argument, " is None, but must be a tensor");
  return value.toTensor();
}

c10::IValue boxed(const Tensor& tensor) { return tensor.defined() ? tensor : c10::IValue(); }

c10::IValue boxed(Transform transform) {
  return transform == Transform::kNone ? c10::IValue() : name_of(transform);
}

c10::IValue boxed(Precision wanted) {
  for (const auto& [name, precision] : kPrecisionNames) {
    if (precision == wanted) return name;
  }
  return {};
}

c10::OperatorHandle find_operator(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
}

}  // namespace

const char* name_of(Transform transform) {
  return kTransformEntries[static_cast<size_t>(transform)].name;
}

bool takes_complex(Transform transform) {
  return kTransformEntries[static_cast<size_t>(transform)].takes_complex;
}

int argument_count(Schema schema) {
  return schema == Schema::kGemm ? 16 : schema == Schema::kInPlace ? 15 : 9;
}

Call read_call(Schema schema, const Stack& stack) {
  const c10::IValue* next = stack.data() + stack.size() - argument_count(schema);
  Call call;
  if (schema == Schema::kInPlace) call.c = read_required("c", *next++);
  call.a = read_required("a", *next++);
  call.b = read_required("b", *next++);
  if (schema == Schema::kGrouped) {
    call.offsets = read_required("offsets", *next++);
    call.bias = read_tensor(*next++);
    call.activation = read_transform("activation", *next++);
    call.out_dtype = next++->toOptional<ScalarType>();
    read_plan_arguments(call, next);
    return call;
  }
  if (schema == Schema::kGemm) call.c = read_tensor(*next++);
  call.alpha = next++->toScalar();
  call.beta = next++->toScalar();
  call.bias = read_tensor(*next++);
  call.a_scale = read_tensor(*next++);
  call.b_scale = read_tensor(*next++);
  call.activation = read_transform("activation", *next++);
  call.a_transform = read_transform("a_transform", *next++);
  call.b_transform = read_transform("b_transform", *next++);
  call.c_transform = read_transform("c_transform", *next++);
  call.out_dtype =
      schema == Schema::kGemm ? next++->toOptional<ScalarType>() : call.c.scalar_type();
  read_plan_arguments(call, next);
  return call;
}

void read_plan_arguments(Call& call, const c10::IValue* first) {
  call.precision = read_precision(first[0]);
  call.batch_invariant = first[1].toBool();
  call.tile = read_tile(first[2]);
}

const c10::OperatorHandle& operator_of(const Call& call, bool with_pre_activation) {
  static const c10::OperatorHandle operators[2][2] = {
      {find_operator("tilegemm::gemm"), find_operator("tilegemm::_gemm_with_pre_activation")},
      {find_operator("tilegemm::grouped_gemm"),
       find_operator("tilegemm::_grouped_gemm_with_pre_activation")}};
  return operators[call.grouped()][with_pre_activation];
}

Tensor dispatch(const Call& call) {
  Stack stack;
  stack.reserve(argument_count(Schema::kGemm));
  if (call.grouped()) {
    torch::jit::push(stack, call.a, call.b, call.offsets, boxed(call.bias), boxed(call.activation),
                     call.out_dtype);
  } else {
    torch::jit::push(stack, call.a, call.b, boxed(call.c), call.alpha, call.beta, boxed(call.bias),
                     boxed(call.a_scale), boxed(call.b_scale), boxed(call.activation),
                     boxed(call.a_transform), boxed(call.b_transform), boxed(call.c_transform),
                     call.out_dtype);
  }
  torch::jit::push(stack, boxed(call.precision), call.batch_invariant,
                   call.tile.empty() ? c10::IValue() : call.tile);
  operator_of(call, false).callBoxed(stack);
  return std::move(stack.back()).toTensor();
}

}  // namespace tilegemm::detail
