#include "torch/routing/log.h"

#include <cmath>
#include <map>
#include <mutex>

namespace tilegemm::detail {
namespace {

// Further shapes are counted by their rounded sizes, which bounds the memory of a long run.
constexpr size_t kMostExactShapes = 1 << 14;

struct RouteLog {
  std::mutex mutex;
  std::map<std::tuple<LoggedShape, Route, std::string>, int64_t> calls;
};

RouteLog& route_log = *new RouteLog;  // Other threads may multiply while the process exits.

const char* phrase_for(Route route) {
  switch (route) {
    case Route::kPredictedWin: return "faster, by prediction or tuning";
    case Route::kMeasuredWin: return "faster, as measured";
    case Route::kForced: return "always or batch_invariant is set";
    case Route::kNoWin: return "no win predicted or tuned";
    case Route::kMeasuredLoss: return "no faster, as measured";
    case Route::kUnmeasured: return "not measured yet";
    case Route::kVendorSetting: return "PyTorch is set not to split K, or to spare multiprocessors";
    case Route::kOverlap: return "the output overlaps an input";
    case Route::kNoKernels: return "no kernels for this GPU";
    case Route::kNoTile: return "no tile built for it";
    case Route::kNoRoom: return "no room for scratch memory";
    case Route::kFailed: return "our kernel failed to launch";
    case Route::kWrong: return "our kernel gave a wrong result when it was checked";
    case Route::kSubnormals: return "our kernel would flush subnormal float16 gradients to zero";
  }
  return "";
}

char layout_letter(const Tensor& operand) {
  return operand.dim() > 1 && operand.stride(-2) == 1 && operand.stride(-1) != 1 ? 't' : 'n';
}

const char* epilogue_name(const Call& call, const Outline& outline) {
  if (call.a.scales.defined())
    return call.b[0].scales.numel() == 1 ? "tensor_scales" : "row_scales";
  if (call.activation == Transform::kRelu) return "bias_relu";
  if (call.activation != Transform::kNone) return "bias_gelu";
  if (!call.c.defined()) return call.bias.defined() ? "bias" : "none";
  return outline.result_type == outline.operand_type ? "alpha_beta" : "accumulate_fp32";
}

// With each size at the nearest power of two.
LoggedShape rounded(LoggedShape shape) {
  for (int64_t* size : {&shape.batch, &shape.m, &shape.n, &shape.k}) {
    *size = int64_t{1} << std::lround(std::log2(*size));
  }
  shape.rounded = true;
  return shape;
}

}  // namespace

std::string reason_for(Route route, const std::string& detail) {
  return phrase_for(route) + (detail.empty() ? "" : ": " + detail);
}

LoggedShape shape_of(const AtenCall& product) {
  const Call& call = product.call;
  const Tensor &a = call.left(), &b = call.right();
  if (call.b[0].weight) {
    return {1,
            a.numel() / a.size(-1),
            b.size(1),
            b.size(0),
            "4bit",
            "nt",
            epilogue_name(call, product.outline),
            false};
  }
  return {.batch = call.grouped() ? call.offsets.numel()
                   : a.dim() == 3 ? a.size(0)
                                  : 1,
          .m = a.dim() > 1 ? a.size(-2) : 1,
          .n = b.dim() > 1 ? b.size(-1) : 1,
          .k = a.size(-1),
          .dtype = python_name(a.scalar_type()),
          .layout = {layout_letter(a), layout_letter(b)},
          .epilogue = epilogue_name(call, product.outline),
          .grouped = call.grouped()};
}

Record record_of(const LoggedShape& shape) {
  return record_of({{"dtype", shape.dtype},
                    {"batch", shape.batch},
                    {"m", shape.m},
                    {"n", shape.n},
                    {"k", shape.k},
                    {"layout", shape.layout},
                    {"epilogue", shape.epilogue},
                    {"grouped", shape.grouped},
                    {"rounded", shape.rounded}});
}

void log_calls(const LoggedShape& shape, Route route, const std::string& detail, int64_t calls) {
  const std::lock_guard lock(route_log.mutex);
  std::tuple key(shape, route, detail);
  if (route_log.calls.size() >= kMostExactShapes && !route_log.calls.contains(key)) {
    std::get<LoggedShape>(key) = rounded(shape);
  }
  route_log.calls[key] += calls;
}

c10::IValue read_log(bool clear) {
  const std::lock_guard lock(route_log.mutex);
  auto records = new_list();
  for (const auto& [key, calls] : route_log.calls) {
    const auto& [shape, route, detail] = key;
    records.push_back(with_fields(
        record_of(shape),
        {{"calls", calls}, {"routed", is_ours(route)}, {"reason", reason_for(route, detail)}}));
  }
  if (clear) route_log.calls.clear();
  return records;
}

}  // namespace tilegemm::detail
