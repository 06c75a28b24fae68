#include "torch/lower.h"

#include <ATen/Context.h>
#include <c10/util/env.h>

#include "torch/backends.h"
#include "torch/encoded.h"
#include "torch/transforms.h"

namespace tilegemm::detail {
namespace {

// Only a and b can be of a fnuz type. A program itself tells a bool or a uint8 from an int8.
std::optional<DType> slot_type(const Call& call, ScalarType type) {
  if (call.program && (type == at::kBool || type == at::kByte)) return DType::kInt8;
  if (call.program && type == at::kLong) return DType::kInt64;
  const std::optional<DType> ours = to_dtype(type);
  return ours && is_fnuz(*ours) ? std::nullopt : ours;
}

ScalarType formula_type(const Outline& outline) {
  return outline.result_type == at::kInt ? at::kInt : wide_type(outline.operand_type);
}

// The formula's grouped kernels read and write only types that are close to its own.
bool is_groupable(ScalarType type, const Outline& outline) {
  const ScalarType own = formula_type(outline);
  return type == own || (own == at::kFloat && is_float32_or_16_bit(type));
}

// The formula transforms no integer.
void make_input_readable(Tensor& input, Transform& transform, const Call& call,
                         const Outline& outline) {
  const ScalarType type = input.scalar_type();
  const bool as_it_is = call.grouped() && !call.program
                            ? is_groupable(type, outline) && !input.is_conj() && !input.is_neg()
                            : slot_type(call, type) && (transform == Transform::kNone ||
                                                        !c10::isIntegralType(type, true));
  if (as_it_is) return;
  const ScalarType wide = !call.program               ? formula_type(outline)
                          : input.is_floating_point() ? at::kFloat
                                                      : at::kLong;
  input =
      transformed_operand(std::exchange(transform, Transform::kNone), materialized(input)).to(wide);
}

// A kernel steps through both of a pair with one set of strides.
void match_strides(Tensor& first, Tensor& second) {
  if (!second.defined() || second.strides() == first.strides()) return;
  first = first.contiguous();
  second = second.contiguous();
}

bool has_tile_only_for_fnuz(at::Device device) {
  if (!at::Context::hasROCM() && !device.is_cpu()) return false;
  const auto [backend, index] = provider_of(device);
  return std::ranges::any_of(backend->tiles(index), [](const TileSummary& tile) {
    return !tile.types.empty() && std::ranges::all_of(tile.types, is_fnuz);
  });
}

// MI300 would widen block-scaled e4m3fn to float32. But as e4m3fnuz, the same bits mean half as
// much, but for -0 and NaN. Large operands are left to the planner, whose scratch is bounded.
void recode_for_fnuz(Call& call, at::Device device) {
  const auto is_stored = [](const Call::Operand& it) {
    return it.matrix.scalar_type() == at::kFloat8_e4m3fn && it.transform == Transform::kNone &&
           !it.matrix.is_neg();
  };
  if (!call.a.scales.defined() || !call.b[0].scales.defined() || !is_stored(call.a) ||
      !call.tail.empty() || !std::ranges::all_of(call.b, is_stored) ||
      call.right().numel() > 1 << 27 || !has_tile_only_for_fnuz(device)) {
    return;
  }
  const auto recode = [](Call::Operand& it) {
    const Tensor bits = it.matrix.view(at::kByte);
    Tensor recoded = bits.bitwise_or(0x80);
    const Tensor is_nan = recoded.eq(0xff);
    recoded.copy_(bits).masked_fill_(bits.eq(0x80), 0).masked_fill_(is_nan, 0x80);
    it = {recoded.view(at::kFloat8_e4m3fnuz), it.scales * 2};
  };
  recode(call.a);
  std::ranges::for_each(call.b, recode);
}

// The deepest term leads: the others take its orders, and only it is rounded to float8.
void order_terms(Call& call) {
  if (call.tail.empty()) return;
  const auto depth = [](const Call::Term& term) { return term.a.matrix.size(-1); };
  const auto deepest = std::ranges::max_element(call.tail, {}, depth);
  const bool has_scales = call.a.scales.defined() || call.b[0].scales.defined();
  if (depth(*deepest) > call.left().size(-1) && (!has_scales || call.left().size(-1) == 0))
    std::swap(call.a, deepest->a), std::swap(call.b, deepest->b);
  std::erase_if(call.tail, [&](const Call::Term& term) { return depth(term) == 0; });
}

void make_call_readable(Call& call, const Outline& outline) {
  materialize(call.offsets);
  call.for_each_term([](Call::Operand&, auto& b) {
    for (Call::Operand& it : b) {
      if (it.weight) make_readable(*it.weight);
    }
    if (b.size() < 2 || b[0].weight || b[1].weight) return;
    materialize(b[0].matrix), materialize(b[1].matrix);
    match_strides(b[0].matrix, b[1].matrix);
    match_strides(b[0].scales, b[1].scales);
  });
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    Transform none = Transform::kNone;
    if (call.inputs[i].defined())
      make_input_readable(call.inputs[i], i == slot::kC ? call.c_transform : none, call, outline);
  }
}

Precision resolved_precision(const Call& call, const Outline& outline) {
  const bool follows_pytorch =
      call.precision == Precision::kFull && outline.operand_type == at::kFloat;
  return follows_pytorch && pytorch_uses_tf32() ? Precision::kTf32 : call.precision;
}

// A vector operand is a one-row or one-column matrix, whose extra axis the result lacks.
Axes axes_of_result(const Call& call) {
  return call.has_product() ? Axes{call.left().dim() > 1, call.right().dim() > 1} : Axes{};
}

}  // namespace

bool tf32_is_ruled_out() {
  // NVIDIA's libraries read this themselves, whatever PyTorch asks of them.
  static const bool is_overridden =
      !at::Context::hasROCM() && c10::utils::get_env("NVIDIA_TF32_OVERRIDE") == "0";
  return is_overridden || at::NoTF32Guard::should_disable_tf32();
}

bool pytorch_uses_tf32() {
  return !tf32_is_ruled_out() &&
         at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
             at::Float32Precision::TF32;
}

void fill_formula_slots(Call& call) {
  const auto widen = [](Tensor& scales) {
    if (scales.defined() && scales.scalar_type() != at::kFloat) scales = scales.to(at::kFloat);
    materialize(scales);
  };
  widen(call.a.scales);
  for (Call::Operand& b : call.b) widen(b.scales);
  if (call.program) return;
  call.inputs.resize(slot::kBScale + 1);
  call.inputs[slot::kBias] = call.bias;
  if (!equals(call.beta, 0)) call.inputs[slot::kC] = call.c;
  if (!has_a_block_scales(call)) call.inputs[slot::kAScale] = std::move(call.a.scales);
  if (!has_b_block_scales(call)) call.inputs[slot::kBScale] = std::move(call.b[0].scales);
  call.numbers = {call.alpha, call.beta};
}

ScalarType written_type(const Call& call, const Outline& outline, size_t index) {
  const auto [type, reduction, keeps_dimension] = result_of(call, outline, index);
  if (!call.program)
    return !call.grouped() || is_groupable(type, outline) ? type : formula_type(outline);
  const bool is_floating = c10::isFloatingType(type);
  if (is_floating && c10::elementSize(type) > 1) return type;
  if (is_floating || reduction.reducer != Reducer::kNone) return call.program->arithmetic;
  return slot_type(call, type) ? type : at::kLong;
}

LoweredCall::LoweredCall(Call& call, const Outline& outline, c10::ArrayRef<Tensor> outputs,
                         at::Device device) {
  if (call.has_product()) recode_for_fnuz(call, device);
  order_terms(call);
  make_call_readable(call, outline);
  const at::IntArrayRef shape = c10::asIntArrayRefUnchecked(outline.shape);
  const Axes axes = axes_of_result(call);
  problem_.m = axes.rows ? shape.end()[-axes.count()] : 1;
  problem_.n = axes.columns ? shape.back() : 1;
  const bool is_float8 = c10::isFloat8Type(outline.operand_type);
  problem_.type = *to_dtype(is_float8 ? call.left().scalar_type() : outline.operand_type);
  problem_.batch_invariant = call.batch_invariant;
  if (call.has_product()) {
    problem_.precision = resolved_precision(call, outline);
    describe_product(call);
  }
  if (call.program)
    problem_.program = device.is_cpu() ? &call.program->in_emulator : &call.program->on_gpu;
  describe_epilogue(call, outline, outputs);

  if (call.grouped()) {
    const bool cuts_depth = call.has_product() && call.right().dim() == 2;
    describe_groups(call.offsets, cuts_depth ? Groups::Axis::kDepth : Groups::Axis::kRows);
    problem_.groups.fills_rest = call.fills_rest;
  } else if (std::ssize(shape) > axes.count()) {
    describe_batch(shape.slice(0, shape.size() - axes.count()));
  }
}

void LoweredCall::describe_product(const Call& call) {
  const Axes result = axes_of_result(call);
  describe_term(problem_, call.a, call.b, result);
  if (equals(call.alpha, 0)) problem_.k = 0;
  problem_.forced = call.tile;
  tail_.resize(call.tail.size());
  for (size_t i = 0; i < tail_.size(); ++i)
    describe_term(tail_[i], call.tail[i].a, call.tail[i].b, result);
  problem_.tail = tail_;
}

void LoweredCall::describe_term(Term& term, const Call::Operand& a, c10::ArrayRef<Call::Operand> b,
                                Axes result) {
  const auto describe_operand = [&](Operand& operand, const Call::Operand& given, Axes axes,
                                    bool is_b) {
    if (const auto& weight = given.weight) {
      operand.encoded = encoded_of(*weight);
      Matrix& scales = operand.encoded.scales.matrix;
      describe(scales, weight->scales, scales.type, {}, true);
      describe(operand.matrix, weight->codes, DType::kInt8, {}, true);
      if (weight->format->is_transposed) operand.matrix = transposed(operand.matrix);
      return;
    }
    describe(operand.matrix, given.matrix, *to_dtype(given.matrix.scalar_type()), axes, is_b);
    operand.matrix.transform = given.transform;
    if (!given.scales.defined()) return;
    describe(operand.scales.matrix, given.scales, DType::kFloat32, {}, is_b);
    if (!is_b) return;
    operand.scales = {transposed(operand.scales.matrix),
                      given.scales.size(-1) < problem_.n ? kScaleBlockBits : 0};
  };
  term.k = a.matrix.size(-1);
  describe_operand(term.a, a, {.rows = result.rows}, false);
  for (size_t i = 0; i < b.size(); ++i)
    describe_operand(term.b[i], b[i], {.columns = result.columns}, true);
}

void LoweredCall::describe_epilogue(const Call& call, const Outline& outline,
                                    c10::ArrayRef<Tensor> outputs) {
  Epilogue& epilogue = problem_.epilogue;
  const Axes full = axes_of_result(call);
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    const Tensor& input = call.inputs[i];
    if (!input.defined()) continue;
    const Axes axes = call.program || i == slot::kC ? full : Axes{.rows = i != slot::kBias};
    describe(epilogue.inputs[i], input, *slot_type(call, input.scalar_type()), axes,
             !call.program && i == slot::kBScale);
  }
  epilogue.activation = call.activation;
  if (epilogue.inputs[slot::kC].data) epilogue.inputs[slot::kC].transform = call.c_transform;

  for (size_t i = 0; i < outputs.size(); ++i) {
    const auto [type, reduction, keeps] = result_of(call, outline, i);
    const Axes axes{full.rows && (keeps || !reduction.reduces_columns()),
                    full.columns && (keeps || !reduction.reduces_rows())};
    describe(epilogue.outputs[i], outputs[i], *slot_type(call, outputs[i].scalar_type()), axes,
             reduction.reduces_columns());
  }
  if (const Tensor& scales = call.result_scales; scales.defined()) {
    problem_.result_scales = matrix_of(scales, DType::kFloat32, {});
    problem_.result_scales.inner_stride = scales.stride(0);
  }

  for (size_t i = 0; i < call.numbers.size(); ++i) {
    const at::Scalar& number = call.numbers[i];
    const bool is_integer =
        call.program ? number.isIntegral(true) : outline.result_type == at::kInt;
    const c10::complex<double> value = number.toComplexDouble();
    const int64_t integer = is_integer ? number.toLong() : 0;
    epilogue.numbers[i] = {value.real(), value.imag(), call.program ? integer : int32_t(integer)};
  }
}

}  // namespace tilegemm::detail
