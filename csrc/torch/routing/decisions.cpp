#include "torch/routing/decisions.h"

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <torch/library.h>

#include <bit>
#include <mutex>
#include <numeric>
#include <unordered_map>

#include "torch/lower.h"
#include "torch/python.h"
#include "torch/schema.h"

namespace tilegemm::detail {
namespace {

// PyTorch's switches that bear on the vendor's products, as they stand for this thread.
struct VendorSettings {
  bool forbids_tf32 = tf32_is_ruled_out();
  bool uses_tf32 = pytorch_uses_tf32();
  bool sums_in_float16 = at::globalContext().allowFP16AccumulationCuBLAS();
  bool keeps_float16_k_whole = keeps_k_whole(at::globalContext().allowFP16ReductionCuBLAS());
  bool keeps_bfloat16_k_whole = keeps_k_whole(at::globalContext().allowBF16ReductionCuBLAS());
  bool spares_multiprocessors = at::globalContext()._SMCarveout_EXPERIMENTAL().value_or(0) > 0;
  bool is_rocm_backward = at::ROCmBackwardPassGuard::is_backward_pass();

  static bool keeps_k_whole(at::CuBLASReductionOption option) {
    return option == at::CuBLASReductionOption::DisallowReducedPrecisionDisallowSplitK;
  }
  bool keeps_k_whole(ScalarType type) const {
    return type == at::kHalf ? keeps_float16_k_whole
                             : type == at::kBFloat16 && keeps_bfloat16_k_whole;
  }
};

// All that a decision depends on, as bytes.
class CallKey {
 public:
  CallKey(const AtenEntry& entry, Policy policy, const c10::IValue* arguments) {
    add(reinterpret_cast<intptr_t>(&entry));
    add(std::bit_cast<int32_t>(policy));
    int64_t settings = 0;
    for (const bool on :
         std::bit_cast<std::array<bool, sizeof(VendorSettings)>>(VendorSettings())) {
      settings = 2 * settings + on;
    }
    add(settings);
    std::for_each_n(arguments, entry.argument_count, [&](const c10::IValue& it) { add_value(it); });
  }

  std::string_view bytes() const {
    return {reinterpret_cast<const char*>(words_.data()), words_.size_in_bytes()};
  }

 private:
  void add(int64_t word) { words_.push_back(word); }

  void add_value(const c10::IValue& value) {
    if (value.isTensor()) return add_tensor(value.toTensor());
    if (value.isInt() || value.isBool()) return add(-1), add(value.toScalar().toLong());
    if (value.isScalar()) return add_factor(value.toScalar().toComplexDouble(), value);
    add(value.isString() ? std::hash<std::string_view>()(value.toStringView()) : -2);
    if (!value.isList()) return;
    add(value.toListRef().size());
    for (const c10::IValue& item : value.toListRef()) add_value(item);
  }

  // One that changes at every step, like a learning rate, must not make each call a new one.
  void add_factor(c10::complex<double> factor, const c10::IValue& value) {
    const double size = std::abs(factor.real());
    const bool is_ordinary = size > 0x1p-60 && size < 0x1p15 && factor.real() != 1;
    add(value.isComplexDouble() ? -3 : -4);
    add(std::bit_cast<int64_t>(is_ordinary ? 2.0 : factor.real()));
    add(std::bit_cast<int64_t>(factor.imag()));
  }

  void add_tensor(const Tensor& tensor) {
    if (!tensor.defined()) return add(-5);
    const void* data = tensor.const_data_ptr();
    // A Gram matrix has its own plans, and so has a product that is added in place.
    const int64_t first_twin = std::ranges::find(addresses_, data) - addresses_.begin();
    addresses_.push_back(data);
    const int64_t alignment = reinterpret_cast<uintptr_t>(data) % 16;
    add(tensor.dim() << 40 | first_twin << 32 | alignment << 24 |
        uint8_t(tensor.get_device()) << 8 | int(tensor.scalar_type()));
    add((tensor.key_set() - c10::autograd_dispatch_keyset_with_ADInplaceOrView).raw_repr());
    words_.append(tensor.sizes().begin(), tensor.sizes().end());
    words_.append(tensor.strides().begin(), tensor.strides().end());
  }

  c10::SmallVector<int64_t, 48> words_;
  c10::SmallVector<const void*, 8> addresses_;
};

// No call into Python or the back end is made under the lock.
struct RoutingMemory {
  static constexpr size_t kMostDecisions = 1 << 14;

  std::mutex mutex;
  std::unordered_map<std::string, std::shared_ptr<Decision>> decisions;
  std::unordered_map<int, std::string> obstacles;  // For each device met so far.
};

RoutingMemory& routing_memory = *new RoutingMemory;  // Threads may outlive the statics.

// Empty if there are kernels for the device.
std::string obstacle_on(at::Device device) {
  std::unique_lock lock(routing_memory.mutex);
  const auto found = routing_memory.obstacles.find(device.index());
  if (found != routing_memory.obstacles.end()) return found->second;
  lock.unlock();
  const std::string obstacle = python::obstacle_to_routing(device);
  lock.lock();
  return routing_memory.obstacles[device.index()] = obstacle;
}

// A linear layer's bias arrives as addmm's `self`, which Inductor expands first.
void recognise_bias(AtenCall& product) {
  Call& call = product.call;
  const Tensor& c = call.c;
  if (!c.defined() || c.is_same(product.destination) || !equals(call.beta, 1)) return;
  if (call.right().dim() == 1 || c.dim() == 0 || c.size(-1) != call.right().size(-1)) return;
  // In a batch of one row every c looks like a bias, which meets alpha with another rounding.
  if (call.batch_invariant && c.dim() > 1 && !equals(call.alpha, 1)) return;
  for (int64_t axis = 0; axis < c.dim() - 1; ++axis) {
    if (c.size(axis) != 1 && c.stride(axis) != 0) return;
  }
  call.bias = c.dim() == 1 ? c : c.as_strided({c.size(-1)}, {c.stride(-1)});
  call.c = Tensor();
}

// The largest power of two, up to 16, that every line's address is a multiple of. 0 without lines.
int64_t line_alignment(const Tensor& tensor) {
  uintptr_t bits = 16 | reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
  bool has_lines = false;
  for (int64_t axis = 0; axis < tensor.dim(); ++axis) {
    has_lines |= tensor.stride(axis) == 1;
    if (tensor.stride(axis) > 1) bits |= tensor.stride(axis) * tensor.element_size();
  }
  return has_lines ? 1 << std::countr_zero(bits) : 0;
}

class Decider {
 public:
  Decider(const AtenEntry& entry, Policy policy, const AtenCall& product, Decision& decision)
      : entry_(entry),
        policy_(policy),
        product_(product),
        call_(product.call),
        decision_(decision) {}

  Route choose() {
    const at::Device device = call_.left().device();
    decision_.detail = obstacle_on(device);
    if (!decision_.detail.empty()) return Route::kNoKernels;
    const auto [backend, index] = decision_.provider = provider_of(device);
    if (!backend) return Route::kNoKernels;
    const DeviceSummary gpu = backend->summary(index);

    const ScalarType type = call_.left().scalar_type();
    if (entry_.is_scaled() && !gpu.has_float8) return Route::kNoTile;
    if (type == at::kHalf && gpu.flushes_subnormals && settings_.is_rocm_backward) {
      return Route::kSubnormals;
    }
    if (!policy_.is_forced() &&
        (settings_.keeps_k_whole(type) || settings_.spares_multiprocessors)) {
      return Route::kVendorSetting;
    }

    const Tensor& out = product_.destination;
    const Tensor d = out.defined() && out.sizes() == product_.sizes
                         ? out
                         : Tensor(at::detail::empty_strided_meta(product_.sizes, product_.strides,
                                                                 product_.outline.result_type));
    Call call = call_;
    fill_formula_slots(call);
    const LoweredCall lowered(call, product_.outline, d, device);
    try {
      return choose_by_plan(lowered.problem(), gpu.is_fitted);
    } catch (const std::invalid_argument&) {
      return Route::kNoTile;
    }
  }

 private:
  Route choose_by_plan(const Problem& problem, bool is_fitted) {
    const auto [backend, index] = decision_.provider;
    const bool is_float32 = call_.left().scalar_type() == at::kFloat;
    const bool we_round = is_float32 && problem.precision == Precision::kTf32;
    if (we_round) decision_.shape.dtype = "tf32";

    const Advice advice = backend->advise(problem, index);
    const bool measures = policy_.measure == Policy::Measure::kYes ||
                          (policy_.measure == Policy::Measure::kUnlessFitted && !is_fitted);
    // `tune` has checked and timed its plans.
    if (measures && !advice.is_tuned) {
      decision_.facts = facts_of(backend->explain(problem, index), we_round);
      return Route::kUnmeasured;
    }
    if (policy_.is_forced()) return Route::kForced;
    // The advice takes both sides to round alike, and tf32 is several times faster than the rest.
    const bool may_round = problem.type == DType::kFloat32 || problem.type == DType::kComplex64;
    const bool rounds_alike =
        !may_round || call_.right().dim() == 1 || we_round == settings_.uses_tf32;
    const bool wins = rounds_alike ? advice.beats_vendor : we_round;
    return wins && (is_fitted || advice.is_tuned) ? Route::kPredictedWin : Route::kNoWin;
  }

  c10::IValue facts_of(const Explanation& plan, bool we_round) const {
    const Tensor &a = call_.left(),
                 &b = call_.b[0].weight ? call_.b[0].weight->codes : call_.right();
    const ScalarType type = product_.outline.result_type;
    const int64_t of_result = std::gcd(16, decision_.shape.n * int64_t(c10::elementSize(type)));
    return with_fields(
        record_of(decision_.shape),
        {{"result", python_name(type)},
         {"gram", a.const_data_ptr() == b.const_data_ptr()},
         {"alignments", std::vector{line_alignment(a), line_alignment(b), of_result}},
         {"tile", plan.tile},
         {"swapped", plan.swapped},
         {"split", plan.split_k > 1},
         {"packed", plan.copies_a || plan.copies_b},
         {"precision", boxed(call_.precision)},
         {"rounds_to_tf32", we_round || settings_.uses_tf32},
         {"against_tf32", settings_.uses_tf32},
         {"against_float16_sums", settings_.sums_in_float16},
         {"is_forced", policy_.is_forced()}});
  }

  const AtenEntry& entry_;
  const Policy policy_;
  const AtenCall& product_;
  const Call& call_;
  Decision& decision_;
  const VendorSettings settings_;
};

void routing_log_kernel(const c10::OperatorHandle&, Stack* stack) {
  {
    const std::lock_guard lock(routing_memory.mutex);
    for (const auto& [key, decision] : routing_memory.decisions) {
      if (decision) decision->move_calls_to_log();
    }
  }
  stack->back() = read_log(stack->back().toBool());
}

}  // namespace

void Decision::move_calls_to_log() {
  for (size_t route = 0; route < kRoutes; ++route) {
    if (calls[route] > 0) log_calls(shape, Route(route), detail, calls[route].exchange(0));
  }
}

std::optional<AtenCall> routed_call(const AtenEntry& entry, Policy policy,
                                    const c10::IValue* arguments) {
  std::optional<AtenCall> product = read_aten_call(entry, arguments);
  if (!product) return product;
  Call& call = product->call;
  const VendorSettings settings;
  call.batch_invariant =
      policy.is_batch_invariant() || settings.keeps_k_whole(call.left().scalar_type());
  const bool is_overruled = policy.precision == Precision::kTf32 && settings.forbids_tf32;
  if (call.precision == Precision::kFull && !is_overruled) call.precision = policy.precision;
  recognise_bias(*product);
  return product;
}

std::shared_ptr<Decision> decision_for(const AtenEntry& entry, Policy policy,
                                       const c10::IValue* arguments) {
  const CallKey key(entry, policy, arguments);
  auto& decisions = routing_memory.decisions;
  {
    thread_local std::string bytes;  // Keeps its capacity.
    bytes = key.bytes();
    const std::lock_guard lock(routing_memory.mutex);
    if (const auto found = decisions.find(bytes); found != decisions.end()) return found->second;
  }
  std::shared_ptr<Decision> decision;
  if (const std::optional<AtenCall> product = routed_call(entry, policy, arguments)) {
    decision = std::make_shared<Decision>();
    decision->shape = shape_of(*product);
    decision->route = Decider(entry, policy, *product, *decision).choose();
  }
  const std::lock_guard lock(routing_memory.mutex);
  if (decisions.size() >= RoutingMemory::kMostDecisions) decisions.clear();
  return decisions[std::string(key.bytes())] = decision;
}

void forget_routes() {
  const std::lock_guard lock(routing_memory.mutex);
  routing_memory.decisions.clear();
  routing_memory.obstacles.clear();
}

TORCH_LIBRARY_FRAGMENT(tilegemm, library) {
  library.def("_forget_routes() -> ()", forget_routes);
  library.def("_routing_log(bool clear) -> Any[]",
              torch::CppFunction::makeFromBoxedFunction<routing_log_kernel>());
}

}  // namespace tilegemm::detail
