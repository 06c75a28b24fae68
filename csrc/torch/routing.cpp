// Takes over ATen's matrix products for one device type.
//
// The kernels here sit below autograd, autocast and every tensor subclass, so ATen's rules for
// those still apply. Whatever is not plainly a valid product goes on to the kernel that was there
// before, which makes the errors ATen's own.
#include <ATen/ExpandUtils.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <mutex>

#include "torch/backends.h"
#include "torch/lowering.h"
#include "torch/overlap.h"
#include "torch/routing_log.h"

namespace tilegemm::detail {
namespace {

enum class Destination { kNew, kOut, kSelf };

struct AtenProduct {
  const char* name;
  int rank;
  bool adds;  // The arguments are (self, a, b, beta, alpha), not (a, b). Then comes any `out`.
  Destination destination;

  int argument_count() const { return (adds ? 5 : 2) + (destination == Destination::kOut); }
};

// Inductor calls the `out` forms.
constexpr AtenProduct kAtenProducts[] = {
    {"mm", 2, false, Destination::kNew},         {"mm.out", 2, false, Destination::kOut},
    {"addmm", 2, true, Destination::kNew},       {"addmm.out", 2, true, Destination::kOut},
    {"addmm_", 2, true, Destination::kSelf},     {"bmm", 3, false, Destination::kNew},
    {"bmm.out", 3, false, Destination::kOut},    {"baddbmm", 3, true, Destination::kNew},
    {"baddbmm.out", 3, true, Destination::kOut}, {"baddbmm_", 3, true, Destination::kSelf}};

struct Policy {
  bool always = false;
  bool batch_invariant = false;
};

// What was there before, in the order of kAtenProducts.
struct Routing {
  Policy policy;
  std::vector<c10::SafeKernelFunction> stock_kernels;
};

// Calls in flight share the state, so that routing can be switched under them.
std::mutex routing_mutex;
std::shared_ptr<const Routing> current_routing;

std::shared_ptr<const Routing> routing_now() {
  const std::lock_guard lock(routing_mutex);
  return current_routing;
}

// Named tensors are gone from the newer releases.
bool is_named(const auto& tensor) {
  if constexpr (requires { tensor.has_names(); }) return tensor.has_names();
  return false;
}

bool is_routable_type(ScalarType type) {
  return to_dtype(type) && c10::elementSize(type) > 1 && type != at::kInt;
}

// The result's sizes, if ATen accepts the call and there is something to multiply.
std::optional<at::DimVector> routable_sizes(const AtenProduct& product, const Call& call,
                                            const Tensor& out) {
  const Tensor &a = call.a, &b = call.b;
  if (!a.defined() || !b.defined() || (product.adds && !call.c.defined())) return std::nullopt;
  for (const Tensor* tensor : {&a, &b, &call.c, &out}) {
    if (tensor->defined() && (tensor->scalar_type() != a.scalar_type() ||
                              tensor->device() != a.device() || is_named(*tensor))) {
      return std::nullopt;
    }
  }
  const bool multiplies = is_routable_type(a.scalar_type()) && a.dim() == product.rank &&
                          b.dim() == product.rank && a.size(-1) == b.size(-2) &&
                          (product.rank == 2 || a.size(0) == b.size(0)) && a.numel() > 0 &&
                          b.numel() > 0 && !equals(call.alpha, 0);
  if (!multiplies || (!a.is_complex() && (call.alpha.isComplex() || call.beta.isComplex()))) {
    return std::nullopt;
  }
  at::DimVector sizes(a.sizes());
  sizes.back() = b.size(-1);
  if (product.adds && !at::is_expandable_to(call.c.sizes(), sizes)) return std::nullopt;
  if (product.destination == Destination::kSelf && out.sizes() != sizes) return std::nullopt;
  return sizes;
}

bool is_same_view(const Tensor& x, const Tensor& y) {
  return x.const_data_ptr() == y.const_data_ptr() && x.sizes() == y.sizes() &&
         x.strides() == y.strides();
}

bool is_unsafe_destination(const Tensor& out, const Call& call) {
  return overlaps_itself(out) || overlap(out, call.a) || overlap(out, call.b) ||
         (call.bias.defined() && overlap(out, call.bias)) ||
         (call.c.defined() && !is_same_view(out, call.c) && overlap(out, call.c));
}

// A linear layer's bias arrives as addmm's `self`, which Inductor expands first.
void recognise_bias(Call& call, int64_t n) {
  const Tensor& c = call.c;
  if (!c.defined() || !equals(call.beta, 1) || c.dim() == 0 || c.size(-1) != n) return;
  for (int64_t axis = 0; axis < c.dim() - 1; ++axis) {
    if (c.size(axis) != 1 && c.stride(axis) != 0) return;
  }
  call.bias = c.dim() == 1 ? c : c.as_strided({n}, {c.stride(-1)});
  call.c = Tensor();
}

Route choose_route(const Policy& policy, const Target& target, const Problem& problem) {
  try {
    const bool wins = target.backend->beats_vendor(problem, target.index);
    if (policy.always || policy.batch_invariant) return Route::kForced;
    return wins ? Route::kPredictedWin : Route::kNoWin;
  } catch (const std::invalid_argument&) {
    return Route::kNoTile;
  }
}

// The result, or an undefined tensor if the product is left to the stock kernel.
Tensor try_product(const AtenProduct& product, const Policy& policy, const c10::IValue* arguments) {
  Call call{.a = arguments[product.adds].toTensor(),
            .b = arguments[product.adds + 1].toTensor(),
            .batch_invariant = policy.batch_invariant};
  if (product.adds) {
    call.c = arguments[0].toTensor();
    call.beta = arguments[3].toScalar();
    call.alpha = arguments[4].toScalar();
  }
  const bool is_new = product.destination == Destination::kNew;
  Tensor d = product.destination == Destination::kSelf ? call.c : Tensor();
  if (product.destination == Destination::kOut) {
    d = arguments[product.argument_count() - 1].toTensor();
  }
  const std::optional<at::DimVector> sizes = routable_sizes(product, call, d);
  if (!sizes || (!is_new && !d.defined())) return {};
  const Target target = target_of(call.a.device());
  if (!target.backend) return {};

  if (is_new) {
    d = at::empty(*sizes, call.a.options());
  } else {
    // Resizing an `out` that shares memory with an input would change that input.
    const auto aliases = [&](const Tensor& input) {
      return input.defined() && d.is_alias_of(input);
    };
    if (d.sizes() != *sizes && (aliases(call.a) || aliases(call.b) || aliases(call.c))) return {};
    at::native::resize_output(d, *sizes);
    d.mutable_data_ptr();  // A lazily cloned tensor gets memory of its own.
  }
  if (!d.is_same(call.c)) recognise_bias(call, sizes->back());

  const Signature signature{.operand_type = d.scalar_type(), .result_type = d.scalar_type()};
  const LoweredCall lowered(call, signature, {d});
  const Route route = !is_new && is_unsafe_destination(d, call)
                          ? Route::kOverlap
                          : choose_route(policy, target, lowered.problem());
  log_route(lowered.problem(), route);
  if (!is_ours(route)) return {};
  lowered.run(*target.backend, d.device(), target.index);
  return d;
}

template <size_t kIndex>
void routing_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const AtenProduct& product = kAtenProducts[kIndex];
  const std::shared_ptr<const Routing> routing = routing_now();
  const c10::IValue* arguments = stack->data() + stack->size() - product.argument_count();
  Tensor d = try_product(product, routing->policy, arguments);
  if (!d.defined()) return routing->stock_kernels[kIndex].callBoxed(op, keys, stack);
  torch::jit::drop(stack, product.argument_count());
  stack->emplace_back(std::move(d));
}

c10::OperatorHandle aten_operator(const AtenProduct& product) {
  const c10::OperatorName name = torch::jit::parseName(std::string("aten::") + product.name);
  return c10::Dispatcher::singleton().findSchemaOrThrow(name.name.c_str(),
                                                        name.overload_name.c_str());
}

// Overriding a kernel warns, and here it is what the user asked for.
struct IgnoreWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

// Destroying the library brings the stock kernels back. Python's lock serialises the switches.
// Never destroyed at exit, when the dispatcher may be gone.
std::optional<torch::Library>& overrides() {
  static auto* library = new std::optional<torch::Library>;
  return *library;
}

void stop_routing() { overrides().reset(); }

void start_routing(at::Device device, bool always, bool batch_invariant) {
  stop_routing();
  const c10::DispatchKey key = c10::computeDispatchKey(std::nullopt, std::nullopt, device);
  Routing routing{{always, batch_invariant}, {}};
  for (const AtenProduct& product : kAtenProducts) {
    routing.stock_kernels.push_back(aten_operator(product).getComputedKernelForDispatchKey(key));
  }
  {
    const std::lock_guard lock(routing_mutex);
    current_routing = std::make_shared<const Routing>(std::move(routing));
  }

  IgnoreWarnings ignore;
  const c10::WarningUtils::WarningHandlerGuard quiet(&ignore);
  torch::Library& library =
      overrides().emplace(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
  [&]<size_t... kIndices>(std::index_sequence<kIndices...>) {
    (library.impl(kAtenProducts[kIndices].name,
                  torch::CppFunction::makeFromBoxedFunction<routing_kernel<kIndices>>()),
     ...);
  }(std::make_index_sequence<std::size(kAtenProducts)>());
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tilegemm, library) {
  library.def("_start_routing(Device device, bool always, bool batch_invariant) -> ()",
              start_routing);
  library.def("_stop_routing() -> ()", stop_routing);
}

}  // namespace tilegemm::detail
