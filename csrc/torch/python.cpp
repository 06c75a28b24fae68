// The binding does not link to Python, so each call is an op whose kernel Python registers.
#include "torch/python.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/library.h>

#include "torch/encoded.h"
#include "torch/records.h"
#include "torch/schema.h"
#include "torch/transforms.h"

namespace tilegemm::detail::python {
namespace {

TORCH_LIBRARY_FRAGMENT(tilegemm, library) {
  library.def("_provide_kernels(int device) -> ()");
  library.def(
      "_describe_program(str program) -> (int products, int tensors, int numbers, int cost, "
      "bool is_float64, str[] result_dtypes, str[] reducers, int[] dims, bool[] keepdims)");
  library.def(
      "_compile_program(str program, str variant, Device device) -> (Tensor? code, int "
      "shared_bytes)");
  library.def("_foresee_program(str program, str variant, Device device) -> ()");
  library.def(
      "_trace_activation_backward(str activation, ScalarType dtype, ScalarType? sums_dtype) -> "
      "str");
  library.def("_differentiate(" TILEGEMM_FUSED_ARGUMENTS ", " TILEGEMM_TERM_ARGUMENTS
              ") -> Tensor[]");
  library.def(
      "_run_unfused(Tensor(a!)[] outputs, Tensor[] operands, Tensor?[] block_scales, ScalarType "
      "dtype, "
      "Tensor? offsets, str? program, Tensor?[] inputs, Scalar[] numbers, str? activation, "
      "str? precision, bool batch_invariant, bool fills_rest) -> ()");
  library.def(
      "_quantize_unfused(Tensor x, int sharing_rows, Tensor(a!) values, Tensor(b!) scales) -> ()");
  library.def("_obstacle_to_routing(Device device) -> str");
  library.def(
      "_judge_route(str op, Any[] arguments, Dict(str, Any) facts, int calls) -> (bool? agrees, "
      "bool? wins, int calls_to_skip)");
}

// Past any mode that is tracing the call: these ops are no part of the user's computation.
Stack ask(const char* op, Stack stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  find_operator(op).redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  return stack;
}

Reducer reducer_named(std::string_view name) {
  using enum Reducer;
  if (name.empty()) return kNone;
  return name == "sum"    ? kSum
         : name == "mean" ? kMean
         : name == "amax" ? kAmax
         : name == "amin" ? kAmin
                          : kLogSumExp;
}

}  // namespace

void provide_kernels(int device) { ask("tilegemm::_provide_kernels", {device}); }

Program describe_program(const std::string& text) {
  const Stack facts = ask("tilegemm::_describe_program", {text});
  Program program{.text = text,
                  .tensors = static_cast<size_t>(facts[1].toInt()),
                  .numbers = static_cast<size_t>(facts[2].toInt()),
                  .arithmetic = facts[4].toBool() ? at::kDouble : at::kFloat};
  ProgramHandle handle{.products = static_cast<int>(facts[0].toInt()),
                       .cost = static_cast<int>(facts[3].toInt())};
  const auto types = facts[5].toListRef(), reducers = facts[6].toListRef();
  const auto dimensions = facts[7].toListRef(), keeps = facts[8].toListRef();
  TORCH_CHECK(program.tensors <= kInputSlots && program.numbers <= kNumberSlots &&
                  types.size() <= kOutputSlots && handle.products <= kMostProducts,
              "tilegemm: the program needs more slots than a kernel has");
  for (size_t i = 0; i < types.size(); ++i) {
    const Reducer reducer = reducer_named(reducers[i].toStringView());
    handle.reductions[i] = {reducer, reducer != Reducer::kNone && dimensions[i].toInt() == -2};
    program.results.push_back({c10::getStringToDtypeMap().at(types[i].toStringRef()),
                               handle.reductions[i], keeps[i].toBool()});
  }
  const auto handle_on = [&](at::DeviceType type) {
    const auto device = [type](int index) {
      return at::Device(type, type == at::kCPU ? -1 : index);
    };
    handle.compile = [text, device](const std::string& variant, int index) {
      return compile_program(text, variant, device(index));
    };
    handle.foresee = [text, device](const std::string& variant, int index) {
      foresee_program(text, variant, device(index));
    };
    return handle;
  };
  program.on_gpu = handle_on(at::kCUDA);
  program.in_emulator = handle_on(at::kCPU);
  return program;
}

KernelImage compile_program(const std::string& text, const std::string& variant,
                            at::Device device) {
  const Stack answer = ask("tilegemm::_compile_program", {text, variant, device});
  if (answer[0].isNone()) return {};
  const Tensor& code = answer[0].toTensor();
  return {{static_cast<const char*>(code.const_data_ptr()), code.nbytes()},
          static_cast<int>(answer[1].toInt())};
}

void foresee_program(const std::string& text, const std::string& variant, at::Device device) {
  ask("tilegemm::_foresee_program", {text, variant, device});
}

std::string trace_activation_backward(Transform activation, ScalarType type,
                                      std::optional<ScalarType> sums_type) {
  return ask("tilegemm::_trace_activation_backward", {name_of(activation), type, sums_type})[0]
      .toStringRef();
}

void differentiate(Stack& stack) {
  static const c10::OperatorHandle op = find_operator("tilegemm::_differentiate");
  op.callBoxed(stack);
}

void run_unfused(const Call& call, ScalarType operand_type) {
  const at::AutoDispatchBelowADInplaceOrView no_gradient;
  // Under a dispatch mode, arithmetic inside a kernel would ignore the lazy bits.
  const auto value_of = [](const Tensor& tensor, Transform transform = Transform::kNone) {
    return tensor.defined() ? std::optional(transformed_operand(transform, materialized(tensor)))
                            : std::nullopt;
  };
  c10::List<Tensor> operands;
  c10::List<std::optional<Tensor>> block_scales, inputs;
  const auto add = [&](const Call::Operand& operand) {
    operands.push_back(operand.weight ? decoded(operand)
                                      : *value_of(operand.matrix, operand.transform));
    block_scales.push_back(value_of(operand.scales));
  };
  if (call.has_product()) add(call.a);
  std::ranges::for_each(call.b, add);
  for (const Call::Term& term : call.tail) add(term.a), std::ranges::for_each(term.b, add);
  for (const Tensor& input : call.inputs) {
    inputs.push_back(
        value_of(input, inputs.size() == slot::kC ? call.c_transform : Transform::kNone));
  }
  ask("tilegemm::_run_unfused",
      {c10::List<Tensor>(call.outputs), operands, block_scales, operand_type,
       value_of(call.offsets), call.program ? call.program->text : c10::IValue(), inputs,
       c10::List<at::Scalar>(call.numbers), boxed(call.activation), boxed(call.precision),
       call.batch_invariant, call.fills_rest});
}

void quantize_unfused(const Tensor& x, int64_t sharing_rows, const Tensor& values,
                      const Tensor& scales) {
  ask("tilegemm::_quantize_unfused", {x, sharing_rows, values, scales});
}

std::string obstacle_to_routing(at::Device device) {
  return ask("tilegemm::_obstacle_to_routing", {device})[0].toStringRef();
}

Verdict judge_route(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments,
                    const c10::IValue& facts, int64_t calls_since_asking) {
  auto values = new_list();
  for (const c10::IValue& it : arguments) values.push_back(it);
  const Stack answer = ask("tilegemm::_judge_route",
                           {c10::toString(op.operator_name()), values, facts, calls_since_asking});
  return {answer[0].toOptional<bool>(), answer[1].toOptional<bool>(), answer[2].toInt()};
}

}  // namespace tilegemm::detail::python
