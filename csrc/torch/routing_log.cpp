#include "torch/routing_log.h"

#include <torch/library.h>

#include <compare>
#include <map>
#include <mutex>

#include "torch/checks.h"
#include "torch/json.h"

namespace tilegemm::detail {
namespace {

// A product in the terms of the benchmark's shape lists.
struct LoggedShape {
  int64_t m, n, k, batch;
  DType type;
  bool tf32, a_transposed, b_transposed, has_bias, has_c;
  Route route;

  auto operator<=>(const LoggedShape&) const = default;
};

// Bounds the memory of a long run whose shapes keep changing.
constexpr size_t kMostLoggedShapes = 1 << 14;

std::mutex log_mutex;
std::map<LoggedShape, int64_t> logged_calls;

bool is_transposed(const Matrix& matrix) {
  return matrix.row_stride == 1 && matrix.column_stride != 1;
}

const char* reason_for(Route route) {
  switch (route) {
    case Route::kPredictedWin: return "faster, by prediction or tuning";
    case Route::kForced: return "always or batch_invariant is set";
    case Route::kNoWin: return "no win predicted or tuned";
    case Route::kNoTile: return "no tile built for it";
    case Route::kOverlap: return "the output overlaps an input";
  }
  return "";
}

void write_logged(std::ostream& out, const std::pair<const LoggedShape, int64_t>& entry) {
  const auto& [shape, calls] = entry;
  const char layout[] = {"nt"[shape.a_transposed], "nt"[shape.b_transposed], '\0'};
  const char* epilogue = shape.has_c ? "alpha_beta" : shape.has_bias ? "bias" : "none";
  const std::string type = shape.tf32 ? "tf32" : python_name(to_scalar_type(shape.type));
  out << R"({"dtype":)" << std::quoted(type) << R"(,"batch":)" << shape.batch << R"(,"m":)"
      << shape.m << R"(,"n":)" << shape.n << R"(,"k":)" << shape.k << R"(,"layout":)"
      << std::quoted(layout) << R"(,"epilogue":)" << std::quoted(epilogue) << R"(,"calls":)"
      << calls << R"(,"routed":)" << is_ours(shape.route) << R"(,"reason":)"
      << std::quoted(reason_for(shape.route)) << '}';
}

std::string read_log(bool clear) {
  const std::lock_guard lock(log_mutex);
  std::string json = json_list(logged_calls, write_logged);
  if (clear) logged_calls.clear();
  return json;
}

}  // namespace

void log_route(const Problem& problem, Route route) {
  const LoggedShape shape{.m = problem.m,
                          .n = problem.n,
                          .k = problem.k,
                          .batch = problem.batch.count(),
                          .type = problem.type,
                          .tf32 = problem.precision == Precision::kTf32,
                          .a_transposed = is_transposed(problem.a),
                          .b_transposed = is_transposed(problem.b),
                          .has_bias = problem.epilogue.bias.data != nullptr,
                          .has_c = problem.epilogue.c.data != nullptr,
                          .route = route};
  const std::lock_guard lock(log_mutex);
  if (logged_calls.size() < kMostLoggedShapes || logged_calls.contains(shape))
    ++logged_calls[shape];
}

TORCH_LIBRARY_FRAGMENT(tilegemm, library) {
  library.def("_routing_log(bool clear) -> str", read_log);
}

}  // namespace tilegemm::detail
