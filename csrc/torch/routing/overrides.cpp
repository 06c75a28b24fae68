// Our kernels for ATen's products sit at the BackendSelect key. That is below autograd, autocast
// and every tensor subclass, so ATen's rules for those still apply. And it is above the device's
// own key, so a call that we leave goes on to whichever kernel is there at the time: other
// libraries can add and remove their overrides in any order.
#include <ATen/ops/linear_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/linear_ops.h>
#include <ATen/ops/mm.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/library.h>

#include <atomic>

#include "torch/routing/route.h"
#include "torch/schema.h"

namespace tilegemm::detail {
namespace {

constexpr c10::DispatchKeySet kBelowRouting(c10::DispatchKeySet::FULL_AFTER,
                                            c10::DispatchKey::BackendSelect);

std::atomic<Policy> current_policy;

// The dispatcher doesn't lock its table, so taking a kernel out could fail another thread's call.
// While such a thread lives, the kernels stay, and pass every call on.
class MultiplyingThreads {
 public:
  static void add_this_one() {
    // Autograd's threads never end, but only work while another one waits for them.
    if (is_counted_ || torch::autograd::get_current_graph_task_id() >= 0) return;
    thread_local const MultiplyingThreads until_exit;
  }
  static bool has_others() { return count_ > is_counted_; }

 private:
  MultiplyingThreads() { is_counted_ = true, ++count_; }
  ~MultiplyingThreads() { --count_; }

  static inline std::atomic<int> count_;
  static inline thread_local bool is_counted_;
};

c10::DispatchKey dense_key(at::DeviceType device) {
  return device == at::kCPU ? c10::DispatchKey::CPU : c10::DispatchKey::CUDA;
}

// The policy for a call with these keys: off, unless they are of dense tensors on its device.
Policy policy_for(c10::DispatchKeySet keys) {
  MultiplyingThreads::add_this_one();
  const Policy policy = current_policy;
  const auto next = (keys & kBelowRouting).remove(c10::DispatchKey::PythonDispatcher);
  return next.highestPriorityTypeId() == dense_key(policy.device) ? policy : Policy();
}

struct ProductKernel : c10::OperatorKernel {
  explicit ProductKernel(const AtenEntry& entry) : entry(entry) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) const {
    const Policy policy = policy_for(keys);
    if (policy.mode == Policy::Mode::kOff) return op.redispatchBoxed(keys & kBelowRouting, stack);

    const c10::IValue* arguments = &*(stack->end() - entry.argument_count);
    if (Tensor d = try_product(entry, policy, arguments); d.defined()) {
      torch::jit::drop(stack, entry.argument_count);
      return void(stack->emplace_back(std::move(d)));
    }
    const bool breaks_invariance = policy.is_batch_invariant() && entry.has_foreign_forms() &&
                                   arguments[0].toTensor().numel() > 0 &&
                                   arguments[1].toTensor().numel() > 0 &&
                                   !read_aten_call(entry, arguments);
    op.redispatchBoxed(keys & kBelowRouting, stack);  // First, as an invalid call is ATen's error.
    TORCH_CHECK(!breaks_invariance, "tilegemm: batch_invariant is set, but we have no kernel for ",
                "this form of ", entry.op.schema().name());
  }

  const AtenEntry& entry;
};

// ATen's kernel may run a whole list as one grouped product of the vendor's.
void foreach_mm_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const auto a = stack->end()[-2].toListRef(), b = stack->end()[-1].toListRef();
  if (!policy_for(keys).is_forced() || a.empty() || a.size() != b.size()) {
    return op.redispatchBoxed(keys & kBelowRouting, stack);
  }
  c10::List<Tensor> results;
  for (size_t i = 0; i < a.size(); ++i) results.push_back(at::mm(a[i].toTensor(), b[i].toTensor()));
  torch::jit::drop(stack, 2);
  stack->emplace_back(std::move(results));
}

// ATen's linear adds the bias within the product if the input is contiguous, and else to the
// rounded result. A slice such as h[:, -1:] is contiguous only in a batch of one.
template <bool kAtAutograd>
Tensor invariant_linear(c10::DispatchKeySet keys, const Tensor& input, const Tensor& weight,
                        const std::optional<Tensor>& bias) {
  const bool fuses = policy_for(keys).is_batch_invariant() && bias && bias->defined() &&
                     input.defined() && input.dim() != 2;
  const Tensor x = fuses ? input.contiguous() : input;
  const std::optional<Tensor> addend = fuses ? bias->contiguous() : bias;
  if constexpr (kAtAutograd) return at::compositeimplicitautograd::linear(x, weight, addend);
  return at::_ops::linear::redispatch(keys & kBelowRouting, x, weight, addend);
}

// Destroying a library takes its kernels out. Python's lock serialises the switches.
struct Overrides {
  std::optional<torch::Library> products, four_bit_products;
  std::map<at::DeviceType, torch::Library> linear;

  void add_products() {
    if (products) return;
    products.emplace(torch::Library::IMPL, "aten", c10::DispatchKey::BackendSelect, __FILE__,
                     __LINE__);
    for (const AtenEntry& entry : aten_entries()) {
      products->impl(
          c10::toString(entry.op.operator_name()).c_str(),
          torch::CppFunction::makeFromBoxedFunctor(std::make_unique<ProductKernel>(entry)));
    }
    if (c10::Dispatcher::singleton().findSchema({"aten::_foreach_mm", ""})) {
      products->impl("_foreach_mm", torch::CppFunction::makeFromBoxedFunction<foreach_mm_kernel>());
    }
  }

  void add_four_bit_products() {
    const AtenEntry* entry = bitsandbytes_entry();
    if (four_bit_products || !entry) return;
    four_bit_products.emplace(torch::Library::IMPL, "bitsandbytes", c10::DispatchKey::BackendSelect,
                              __FILE__, __LINE__);
    four_bit_products->impl("gemm_4bit", torch::CppFunction::makeFromBoxedFunctor(
                                             std::make_unique<ProductKernel>(*entry)));
  }

  // ATen decomposes linear at the autograd key, which only inference mode gets past.
  void add_linear(at::DeviceType device) {
    if (linear.contains(device)) return;
    torch::Library library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
    if (linear.empty()) {
      library.impl("linear", torch::dispatch(c10::DispatchKey::BackendSelect,
                                             TORCH_FN(invariant_linear<false>)));
    }
    const auto key = c10::getAutogradKeyFromBackend(c10::toBackendComponent(dense_key(device)));
    library.impl("linear", torch::dispatch(key, TORCH_FN(invariant_linear<true>)));
    linear.emplace(device, std::move(library));
  }
};

void set_policy(Policy policy) {
  static Overrides& overrides = *new Overrides;  // Outlives the dispatcher.
  MultiplyingThreads::add_this_one();
  if (policy.mode != Policy::Mode::kOff)
    overrides.add_products(), overrides.add_four_bit_products();
  if (policy.is_batch_invariant()) overrides.add_linear(policy.device);
  current_policy = policy;
  if (MultiplyingThreads::has_others()) return;
  if (!policy.is_batch_invariant()) overrides.linear.clear();
  if (policy.mode == Policy::Mode::kOff)
    overrides.products.reset(), overrides.four_bit_products.reset();
}

void start_routing(at::Device device, bool always, bool batch_invariant,
                   std::optional<std::string> precision, std::optional<bool> measure) {
  using enum Policy::Mode;
  using enum Policy::Measure;
  set_policy({.mode = batch_invariant ? kBatchInvariant
                      : always        ? kAlways
                                      : kWhereFaster,
              .measure = !measure   ? kUnlessFitted
                         : *measure ? kYes
                                    : kNo,
              .precision = read_precision(precision),
              .device = device.type()});
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tilegemm, library) {
  library.def(
      "_start_routing(Device device, bool always, bool batch_invariant, str? precision, "
      "bool? measure) -> ()",
      start_routing);
  library.def("_name_four_bit_format(str name, str encodings) -> ()", name_four_bit_format);
  library.def("_stop_routing() -> ()", [] { set_policy({}); });
}

}  // namespace tilegemm::detail
