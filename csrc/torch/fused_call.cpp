#include "torch/fused_call.h"

#include <ATen/ExpandUtils.h>

#include "torch/lowering.h"
#include "torch/overlap.h"
#include "torch/transforms.h"

namespace tilegemm::detail {
namespace {

constexpr const char* kInputNames[kInputSlots] = {
    "inputs[0]", "inputs[1]", "inputs[2]", "inputs[3]", "inputs[4]",
    "inputs[5]", "inputs[6]", "inputs[7]", "inputs[8]", "inputs[9]"};

// The program itself tells a bool or a uint8 from an int8.
std::optional<DType> slot_type(ScalarType type) {
  if (type == at::kBool || type == at::kByte) return DType::kInt8;
  return type == at::kLong ? DType::kInt64 : to_epilogue_dtype(type);
}

bool is_per_group(const FusedCall& call, const Tensor& input) {
  return call.product.grouped() && input.dim() == 3;
}

Outline check_product(const FusedCall& fused) {
  const Call& call = fused.product;
  TILEGEMM_REQUIRE(call.a.dim() > 1 && call.b.dim() > 1, "a and b must be matrices");
  TILEGEMM_REQUIRE(!call.grouped() || call.b.dim() == 3, "b has shape ", call.b.sym_sizes(),
                   ", but with offsets it must be (G, K, N)");
  const Outline outline = check(call);
  TILEGEMM_REQUIRE(!c10::isComplexType(outline.operand_type), "the product is ",
                   python_name(outline.operand_type), ", but must be real");
  if (const Tensor& second = fused.second_b; second.defined()) {
    check_shape(call, {"b[1]", second}, call.b.sym_sizes());
    TILEGEMM_REQUIRE(second.dtype() == call.b.dtype(), "b[1] is ",
                     python_name(second.scalar_type()), ", but must be ",
                     python_name(call.b.scalar_type()), ", as b[0] is");
    const Tensor &first_scale = call.b_scale, &scale = fused.second_b_scale;
    TILEGEMM_REQUIRE(first_scale.defined() == scale.defined() &&
                         (!scale.defined() || scale.scalar_type() == at::kFloat),
                     "b_scale must have a float32 tensor for each of the pair");
    if (scale.defined()) check_shape(call, {"b_scale[1]", scale}, first_scale.sym_sizes());
  }
  TILEGEMM_REQUIRE(call.a_scale.defined() == has_a_block_scales(call) &&
                       call.b_scale.defined() == has_b_block_scales(call),
                   "the op's own scales must be block scales, of float8 operands");
  return outline;
}

// What the inputs broadcast to.
Outline outline_without_product(const FusedCall& call) {
  Outline outline{{1, 1}, call.program.arithmetic, call.program.arithmetic};
  for (const c10::IValue& input : call.inputs) {
    const c10::SymIntArrayRef sizes = input.toTensor().sym_sizes();
    outline.shape = at::infer_size_symdimvector(
        outline.shape, is_per_group(call, input.toTensor()) ? sizes.slice(2) : sizes);
  }
  return outline;
}

void check_place(const FusedCall& fused, const NamedTensor& input) {
  const Call& call = fused.product;
  if (!input.tensor.defined()) return;
  TILEGEMM_REQUIRE(input.tensor.device() == fused.device(), input.name, " is on ",
                   input.tensor.device(), ", but must be on ", fused.device());
  check_storage(call.name(), input.name, input.tensor);
}

void match_strides(Tensor& first, Tensor& second) {
  if (!second.defined() || second.strides() == first.strides()) return;
  first = first.contiguous();
  second = second.contiguous();
}

}  // namespace

FusedCall::FusedCall(const c10::IValue* first)
    : program(program_of(first[2].toStringRef())),
      product{.is_fused = true},
      inputs(elements_of(first[3])),
      numbers(elements_of(first[4])) {
  const c10::ArrayRef<c10::IValue> b = elements_of(first[1]);
  TORCH_CHECK(b.size() == program.products() && first[0].isNone() == b.empty() &&
                  inputs.size() == program.tensors && numbers.size() == program.numbers &&
                  b.size() + inputs.size() > 0,
              "tilegemm.fused_gemm: the program takes ", program.products(), " products, ",
              program.tensors, " tensors and ", program.numbers, " numbers, but was given ",
              b.size(), ", ", inputs.size(), " and ", numbers.size());
  if (!b.empty()) product.a = first[0].toTensor(), product.b = b[0].toTensor();
  if (b.size() == 2) second_b = b[1].toTensor();
  if (!first[5].isNone()) product.offsets = first[5].toTensor();
  read_plan_arguments(product, first + 6);
  if (b.empty()) return;
  const auto scale = [](const c10::IValue& it) { return it.isNone() ? Tensor() : it.toTensor(); };
  product.a_scale = scale(first[9]), product.b_scale = scale(first[10]);
  if (b.size() == 2) second_b_scale = scale(first[11]);
}

at::Device FusedCall::device() const {
  return (has_product() ? product.a : inputs[0].toTensor()).device();
}

Outline check(const FusedCall& fused) {
  const Call& call = fused.product;
  check_place(fused, {"offsets", call.offsets});
  check_place(fused, {"b[1]", fused.second_b});
  check_place(fused, {"b_scale[1]", fused.second_b_scale});
  if (call.grouped()) check_offsets(call);
  const Outline outline =
      fused.has_product() ? check_product(fused) : outline_without_product(fused);
  for (size_t i = 0; i < fused.inputs.size(); ++i) {
    const NamedTensor input{kInputNames[i], fused.inputs[i].toTensor()};
    check_place(fused, input);
    TILEGEMM_REQUIRE(!input.tensor.is_complex(), input.name, " is complex, but must be real");
    if (is_per_group(fused, input.tensor)) {
      check_broadcast(call, input, {call.offsets.sym_size(0), 1, outline.shape.back()});
    } else {
      check_broadcast(call, input, outline.shape);
    }
  }
  return outline;
}

void check_outputs(const FusedCall& fused, const Outline& outline, const Tensors& outputs,
                   const Tensor& scales) {
  const Call& call = fused.product;
  const size_t quantized = scales.defined() ? scales.size(0) : 0;
  if (scales.defined()) {
    const auto is_plain = [](const Tensor& it) { return it.dim() == 2 && it.is_contiguous(); };
    TILEGEMM_REQUIRE(quantized > 0 && quantized <= outputs.size() && !call.grouped() &&
                         scales.scalar_type() == at::kFloat &&
                         std::ranges::all_of(outputs, is_plain),
                     "quantised outputs need float32 scales, contiguous matrices and no groups");
    check_place(fused, {"scales", scales});
    check_shape(call, {"scales", scales},
                {scales.sym_size(0), outline.shape[0], count_scale_blocks(outline.shape[1])});
  }
  TILEGEMM_REQUIRE(outputs.size() == fused.program.results.size(), "each result needs an output");
  for (size_t i = 0; i < outputs.size(); ++i) {
    const NamedTensor output{"the output", outputs[i]};
    const ScalarType type = i < quantized ? at::kFloat8_e4m3fn : fused.program.results[i].type;
    check_place(fused, output);
    check_shape(call, output, result_shape(fused, outline, i));
    TILEGEMM_REQUIRE(outputs[i].scalar_type() == type, "the output is ",
                     python_name(outputs[i].scalar_type()), ", but must be ", python_name(type));
  }
}

void check_output_memory(const FusedCall& fused, const Tensors& outputs) {
  const Call& call = fused.product;
  for (const Tensor& output : outputs) {
    TILEGEMM_REQUIRE(!overlaps_itself(output), "the output has shape ", output.sizes(),
                     " and strides ", output.strides(), ", but must not overlap itself; clone it");
    const auto keep_apart = [&](const char* name, const Tensor& input) {
      TILEGEMM_REQUIRE(!input.defined() || !overlap(output, input), "the output overlaps ", name,
                       " in memory, but must not; clone ", name);
    };
    keep_apart("a", call.a);
    keep_apart("b", call.b);
    keep_apart("b[1]", fused.second_b);
    keep_apart("a_scale", call.a_scale);
    keep_apart("b_scale", call.b_scale);
    keep_apart("b_scale[1]", fused.second_b_scale);
    keep_apart("offsets", call.offsets);
    for (size_t i = 0; i < fused.inputs.size(); ++i) {
      const Tensor& input = fused.inputs[i].toTensor();
      if (!is_same_view(input, output)) keep_apart(kInputNames[i], input);
    }
  }
}

at::SymDimVector result_shape(const FusedCall& call, const Outline& outline, size_t index) {
  const auto& [type, reduction, keeps_dimension] = call.program.results[index];
  at::SymDimVector shape = outline.shape;
  if (reduction.reducer == Reducer::kNone) return shape;
  const auto reduced = shape.end() - (reduction.of_columns ? 2 : 1);
  if (keeps_dimension) {
    *reduced = 1;
  } else {
    shape.erase(reduced);
  }
  if (reduction.of_columns && call.product.grouped()) {
    shape.insert(shape.begin(), call.product.offsets.sym_size(0));
  }
  return shape;
}

ScalarType written_type(const FusedCall& call, size_t index) {
  const Program::Result& result = call.program.results[index];
  const bool is_floating = c10::isFloatingType(result.type);
  if (is_floating && c10::elementSize(result.type) > 1) return result.type;
  if (is_floating || result.reduction.reducer != Reducer::kNone) return call.program.arithmetic;
  return slot_type(result.type) ? result.type : at::kLong;
}

LoweredProgram::LoweredProgram(const FusedCall& call, const Outline& outline,
                               const Tensors& outputs, bool fills_rest, const Tensor& scales)
    : product_(call.product),
      second_b_(call.second_b),
      second_b_scale_(materialized(call.second_b_scale)) {
  const at::IntArrayRef shape = c10::asIntArrayRefUnchecked(outline.shape);
  product_.a_scale = materialized(product_.a_scale);
  product_.b_scale = materialized(product_.b_scale);
  match_strides(product_.b, second_b_);
  match_strides(product_.b_scale, second_b_scale_);
  if (call.has_product()) {
    describe_product(problem_, product_, outline);
    if (second_b_.defined()) problem_.second_b = matrix_of(second_b_, problem_.b.type, {}).data;
  } else {
    problem_ = {.m = shape.end()[-2],
                .n = shape.back(),
                .type = *to_dtype(outline.operand_type),
                .batch_invariant = product_.batch_invariant};
  }
  problem_.program = call.device().is_cpu() ? &call.program.in_emulator : &call.program.on_gpu;

  Epilogue& epilogue = problem_.epilogue;
  c10::SmallVector<Member, 8> members{{&problem_.b, &product_.b, {}, true},
                                      {&problem_.a, &product_.a}};
  if (product_.a_scale.defined()) members.push_back({&problem_.a_scales.matrix, &product_.a_scale});
  if (product_.b_scale.defined())
    members.push_back({&problem_.b_scales.matrix, &product_.b_scale, {}, true});
  if (second_b_scale_.defined())
    problem_.second_b_scales = const_cast<void*>(second_b_scale_.const_data_ptr());
  const auto fill = [&](Matrix& slot, const Tensor& tensor, Axes axes, bool spans_rows) {
    slot = matrix_of(tensor, *slot_type(tensor.scalar_type()), axes);
    members.push_back({&slot, &tensor, axes, spans_rows});
  };
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    const Tensor& input = call.inputs[i].toTensor();
    const ScalarType wide = input.is_floating_point() ? at::kFloat : at::kLong;
    inputs_.push_back(slot_type(input.scalar_type()) ? input : input.to(wide));
    fill(epilogue.inputs[i], inputs_.back(), {}, false);
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    const auto& [type, reduction, keeps] = call.program.results[i];
    const Axes axes{keeps || !reduction.reduces_columns(), keeps || !reduction.reduces_rows()};
    fill(epilogue.outputs[i], outputs[i], axes, reduction.reduces_columns());
  }
  if (scales.defined()) {
    problem_.result_scales = matrix_of(scales, DType::kFloat32, {});
    problem_.result_scales.inner_stride = scales.stride(0);
  }
  for (size_t i = 0; i < call.numbers.size(); ++i) {
    const at::Scalar number = call.numbers[i].toScalar();
    epilogue.numbers[i] = {number.toDouble(), 0, number.isIntegral(true) ? number.toLong() : 0};
  }

  if (product_.grouped()) {
    problem_.groups = groups_of(product_.offsets, Groups::Axis::kRows);
    problem_.groups.fills_rest = fills_rest;
    for (const Member& member : members) {
      member.matrix->inner_stride = stride_from_end(*member.tensor, member.axes.count());
    }
  } else if (shape.size() > 2) {
    describe_batch(shape.slice(0, shape.size() - 2), members);
  }
}

}  // namespace tilegemm::detail
