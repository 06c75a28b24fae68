// The kernel library's entry point: remembers plans and tuning results, and runs products.
#include <atomic>
#include <map>
#include <mutex>
#include <stdexcept>
#include <unordered_map>
#include <utility>

#include "passes/passes.h"
#include "plan/cost/vendor.h"
#include "plan/execute.h"
#include "plan/foresight.h"
#include "plan/planner.h"
#include "plan/program_passes.h"

namespace tilegemm::detail {
namespace {

static_assert(std::has_unique_object_representations_v<PlainKey>, "it is hashed as bytes");

struct Request {
  PlanKey key;
  int device;
  std::string forced;

  bool operator==(const Request&) const = default;
};

struct RequestHash {
  size_t operator()(const Request& request) const {
    const std::hash<std::string_view> hash;
    const PlainKey& plain = request.key;
    return hash({reinterpret_cast<const char*>(&plain), sizeof(plain)}) + hash(request.forced) +
           request.key.depth() + request.device;
  }
};

struct ChosenPlan {
  Plan plan;
  const Device* device;
  bool beats_vendor;
  bool has_run = false;
};

struct Tuned {
  std::string plan;
  bool beats_vendor;
};

Explanation explanation_of(const Plan& plan, const PlanKey& key) {
  const bool swap = plan.choice.swap;
  bool packs_a = plan.a.packed, packs_b = plan.b.packed;
  const char* decodes = !key.b.encoded ? "" : packs_b && !swap ? "pass" : "main loop";
  for (size_t i = 0; i < plan.tail.size(); ++i) {
    packs_a |= plan.tail[i].a.packed, packs_b |= plan.tail[i].b.packed;
    if (key.tail[i].b.encoded && plan.tail[i].b.packed) decodes = "pass";
  }
  return {.plan = to_string(plan.choice),
          .tile = plan.choice.tile->name,
          .key = text_of(key),
          .split_k = plan.choice.splits,
          .slices = plan.slices,
          .scratch_bytes = plan.scratch.bytes,
          .swapped = swap,
          .copies_a = swap ? packs_b : packs_a,
          .copies_b = swap ? packs_a : packs_b,
          .quantizes = plan.quantizes(),
          .decodes = decodes,
          .tuned = plan.tuned,
          .predicted_microseconds = plan.microseconds,
          .keeps_up = predicts_keeping_up(plan)};
}

TileSummary summary_of(const Tile& tile) {
  constexpr const char* kFamilies[] = {"fma",   "small", "mma",  "unaligned",
                                       "wgmma", "mfma",  "wmma", "decoding"};
  TileSummary summary{tile.name,
                      kFamilies[static_cast<int>(tile.family)],
                      {},
                      tile.block_m,
                      tile.block_n,
                      tile.block_k,
                      tile.decodes()};
  for (int bit = 0; tile.types >> bit; ++bit) {
    if (tile.types >> bit & 1) summary.types.push_back(DType(bit));
  }
  return summary;
}

// It passes the checks of a forced plan, so no file can bring in an invalid one.
std::optional<Plan> stored_plan(const PlanKey& key, const std::string& text, const Gpu& gpu) {
  try {
    Plan plan = choose_plan(key, text, gpu);
    plan.tuned = true;
    if (!key.batch_invariant) return plan;
    // Any other tile might sum in another order.
    for (const Plan& candidate : rank_plans(key, "", gpu)) {
      if (candidate.choice.tile == plan.choice.tile) return plan;
    }
  } catch (const std::invalid_argument&) {
  }
  return std::nullopt;
}

class KernelLibrary final : public Backend {
 public:
  bool covers(int device) const override { return !gpu_at(device).tiles.empty(); }

  DeviceSummary summary(int device) const override { return summary_of(gpu_at(device)); }

  std::vector<TileSummary> tiles(int device) const override {
    std::vector<TileSummary> summaries;
    for (const Tile& tile : gpu_at(device).tiles) summaries.push_back(summary_of(tile));
    return summaries;
  }

  void run(const Problem& problem, const Stream& stream, ScratchSource& scratch) const override {
    ChosenPlan& cached = decide(problem, stream.device);
    // A copy: allocating can run Python, and so another product, on this thread.
    const ChosenPlan chosen = cached;
    if (!std::exchange(cached.has_run, true))
      foresee_kernels(problem, gpu_at(stream.device), stream.device);
    execute(problem, chosen.plan, *chosen.device, stream, scratch);
  }

  void add_tokens(const TokenSum& sum, const Stream& stream) const override {
    launch_token_sum(sum, stream);
  }

  void move_tokens(const TokenMove& move, const Stream& stream) const override {
    launch_token_move(move, stream);
  }

  void quantize(const Quantize& job, const Stream& stream) const override {
    launch_quantize(job, stream);
  }

  void decode(const Decode& job, const Stream& stream) const override {
    launch_decode(job, stream);
  }

  Explanation explain(const Problem& problem, int device) const override {
    const ChosenPlan& chosen = decide(problem, device);
    Explanation explanation = explanation_of(chosen.plan, plan_key(problem));
    explanation.beats_vendor = chosen.beats_vendor;
    if (problem.program)
      explanation.kernel_variant = kernel_variant(problem, chosen.plan).text(*chosen.device);
    return explanation;
  }

  std::vector<Explanation> candidates(const Problem& problem, int device) const override {
    const PlanKey key = plan_key(problem);
    std::vector<Explanation> explanations;
    for (const Plan& plan : rank_plans(key, problem.forced, gpu_at(device))) {
      explanations.push_back(explanation_of(plan, key));
    }
    return explanations;
  }

  void set_tuned(int device, const std::string& key, const std::string& plan,
                 bool beats_vendor) const override {
    const std::lock_guard lock(mutex_);
    if (key.empty()) {
      tuned_.erase(device);
    } else if (plan.empty()) {
      tuned_[device].erase(key);
    } else {
      tuned_[device][key] = {plan, beats_vendor};
    }
    ++tuning_version_;
  }

  Advice advise(const Problem& problem, int device) const override {
    const ChosenPlan& chosen = decide(problem, device);
    return {chosen.beats_vendor, chosen.plan.tuned};
  }

 private:
  const Gpu& gpu_at(int device) const {
    const std::lock_guard lock(mutex_);
    if (const auto found = gpus_.find(device); found != gpus_.end()) return found->second;
    return gpus_.emplace(device, query_device(device)).first->second;
  }

  // Each thread has its own cache, so a repeated call takes no lock.
  ChosenPlan& decide(const Problem& problem, int device) const {
    constexpr size_t kMostCached = 1 << 14;
    thread_local std::unordered_map<Request, ChosenPlan, RequestHash> cache;
    thread_local uint64_t cached_version = 0;
    const uint64_t version = tuning_version_;
    if (version != cached_version || cache.size() > kMostCached) {
      cache.clear();
      cached_version = version;
    }
    const Request request{plan_key(problem), device, std::string(problem.forced)};
    auto found = cache.find(request);
    if (found == cache.end()) found = cache.emplace(request, decide_anew(request)).first;
    return found->second;
  }

  ChosenPlan decide_anew(const Request& request) const {
    const Gpu& gpu = gpu_at(request.device);
    if (const auto tuned = request.forced.empty() ? find_tuned(request) : std::nullopt) {
      if (const auto plan = stored_plan(request.key, tuned->plan, gpu)) {
        return {*plan, &gpu.device, tuned->beats_vendor};
      }
    }
    const Plan plan = choose_plan(request.key, request.forced, gpu);
    return {plan, &gpu.device, predicts_win(plan)};
  }

  std::optional<Tuned> find_tuned(const Request& request) const {
    const std::lock_guard lock(mutex_);
    const auto& results = tuned_[request.device];
    const auto found = results.empty() ? results.end() : results.find(text_of(request.key));
    return found == results.end() ? std::nullopt : std::optional(found->second);
  }

  mutable std::mutex mutex_;
  mutable std::map<int, Gpu> gpus_;
  mutable std::map<int, std::map<std::string, Tuned>> tuned_;
  mutable std::atomic<uint64_t> tuning_version_ = 0;
};

}  // namespace
}  // namespace tilegemm::detail

const tilegemm::detail::Backend* tilegemm_backend() {
  // Never destroyed, as other threads may still multiply while the process exits.
  static const auto* library = new tilegemm::detail::KernelLibrary;
  return library;
}
