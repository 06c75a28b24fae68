// A kernel library that wraps another one, with a fault of the test's choice.
#include <dlfcn.h>

#include <stdexcept>
#include <string>

#include "plan/backend.h"

namespace tilegemm::detail {
namespace {

struct LittleRoom final : ScratchSource {
  ScratchSource& real;
  explicit LittleRoom(ScratchSource& real) : real(real) {}

  static int64_t inflated(int64_t bytes) { return bytes > 12'000 ? int64_t{1} << 50 : bytes; }
  void* allocate(int64_t bytes) override { return real.allocate(inflated(bytes)); }
  void* allocate_if_room(int64_t bytes) override {
    return inflated(bytes) == bytes ? allocate(bytes) : nullptr;
  }
};

struct PlantedBackend final : Backend {
  const Backend* real = nullptr;
  std::string fault;

  void run(const Problem& problem, const Stream& stream, ScratchSource& scratch) const override {
    if (fault == "no room") scratch.allocate(int64_t{1} << 50);
    if (fault == "no launch") throw std::runtime_error("no kernel image is available");
    if (LittleRoom little(scratch); fault == "little room")
      return real->run(problem, stream, little);
    Problem planted = problem;
    planted.k -= fault == "wrong" ? 8 : 0;
    const bool repeats = fault == "slow" && problem.k > 0;  // A lone program may work in place.
    for (int i = 0; i < (repeats ? 8 : 1); ++i) real->run(planted, stream, scratch);
  }

  DeviceSummary summary(int device) const override {
    DeviceSummary summary = real->summary(device);
    summary.is_fitted &= fault.empty();
    summary.flushes_subnormals |= fault == "flushes";
    return summary;
  }

  void quantize(const Quantize& job, const Stream& stream) const override {
    real->quantize(job, stream);
  }
  void decode(const Decode& job, const Stream& stream) const override { real->decode(job, stream); }
  void move_tokens(const TokenMove& move, const Stream& stream) const override {
    real->move_tokens(move, stream);
  }
  void add_tokens(const TokenSum& sum, const Stream& stream) const override {
    real->add_tokens(sum, stream);
  }
  bool covers(int device) const override { return real->covers(device); }
  std::vector<TileSummary> tiles(int device) const override { return real->tiles(device); }
  Explanation explain(const Problem& problem, int device) const override {
    return real->explain(problem, device);
  }
  std::vector<Explanation> candidates(const Problem& problem, int device) const override {
    return real->candidates(problem, device);
  }
  void set_tuned(int device, const std::string& key, const std::string& plan,
                 bool beats_vendor) const override {
    real->set_tuned(device, key, plan, beats_vendor);
  }
  Advice advise(const Problem& problem, int device) const override {
    return real->advise(problem, device);
  }
} planted;

}  // namespace

// With any fault, even "none", the device also counts as one that the cost model has not seen.
extern "C" void plant(const char* library, const char* fault) {
  void* entry = dlsym(dlopen(library, RTLD_NOW | RTLD_LOCAL), "tilegemm_backend");
  planted.real = reinterpret_cast<decltype(&tilegemm_backend)>(entry)();
  planted.fault = fault;
}

}  // namespace tilegemm::detail

const tilegemm::detail::Backend* tilegemm_backend() { return &tilegemm::detail::planted; }
