#include "plan/foresight.h"

#include <bit>
#include <map>
#include <mutex>
#include <set>
#include <stdexcept>
#include <tuple>
#include <utility>

#include "plan/planner.h"
#include "plan/program_passes.h"

namespace tilegemm::detail {
namespace {

constexpr int kLengthsInOctave = 16;
constexpr size_t kMostCalls = 1 << 14;

// Bit i stands for the lengths from 2^i up to 2^(i + 1). Each is returned once for a call.
uint64_t new_octaves(const ProgramHandle* program, PlanKey key, int device) {
  struct Seen {
    int64_t first_rows;
    uint64_t octaves = 0;
  };
  // Never destroyed, as other threads may still multiply while the process exits.
  static auto& calls = *new std::map<std::tuple<const ProgramHandle*, int, std::string>, Seen>;
  static std::mutex mutex;

  const int64_t rows = std::exchange(key.m, 0);
  const std::lock_guard lock(mutex);
  if (calls.size() > kMostCalls) calls.clear();
  Seen& seen = calls.try_emplace({program, device, text_of(key)}, Seen{rows}).first->second;
  if (rows == seen.first_rows) return 0;
  const uint64_t own = std::bit_floor(uint64_t(rows)), near = own / 2 | own | own * 2;
  return near & ~std::exchange(seen.octaves, seen.octaves | near);
}

}  // namespace

void foresee_kernels(const Problem& problem, const Gpu& gpu, int device) {
  if (!problem.program || problem.program->products == 0 || !problem.forced.empty()) return;
  PlanKey key = plan_key(problem);
  if (key.gram != Gram::kNo) return;
  std::set<std::string> variants;
  for (uint64_t left = new_octaves(problem.program, key, device); left; left &= left - 1) {
    const int64_t shortest = int64_t{1} << std::countr_zero(left);
    const int64_t step = ceil_div(shortest, kLengthsInOctave);
    for (key.m = shortest; key.m < 2 * shortest; key.m += step) {
      try {
        const Plan plan = choose_plan(key, "", gpu);
        variants.insert(kernel_variant(problem, plan).text(gpu.device));
        if (const auto storing = storing_variant(plan)) variants.insert(storing->text(gpu.device));
      } catch (const std::invalid_argument&) {  // That is for a call of this length to report.
      }
    }
  }
  for (const std::string& variant : variants) problem.program->foresee(variant, device);
}

}  // namespace tilegemm::detail
