// All that the torch binding sees of a kernel library.
//
// The two are separate shared objects, so a torch upgrade rebuilds only the binding, a new GPU
// only the kernels, and the tests can put an emulator behind the real binding.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "plan/problem.h"

namespace tilegemm::detail {

// Lends device memory, aligned to 64 bytes or more, until the call's kernels have run.
class ScratchSource {
 public:
  virtual void* allocate(int64_t bytes) = 0;
  // Null where `allocate` would throw for want of memory.
  virtual void* allocate_if_room(int64_t bytes) { return allocate(bytes); }

 protected:
  ~ScratchSource() = default;
};

struct Explanation {
  std::string plan;  // Such as "wgmma_128x256/swap/split=2". As Problem::forced, it runs this plan.
  std::string tile;
  std::string key;  // Equal for problems that share a tuning result.
  int64_t split_k = 1;
  int64_t slices = 1;
  int64_t scratch_bytes = 0;
  bool swapped = false;
  bool copies_a = false;
  bool copies_b = false;
  bool quantizes = false;
  std::string decodes;  // Where a 4-bit b is decoded: "main loop" or "pass".
  bool tuned = false;
  double predicted_microseconds = 0;
  bool keeps_up = false;       // With the vendor's main loop, as predicted for a fitted device.
  bool beats_vendor = false;   // As in Advice.
  std::string kernel_variant;  // Of a program.
};

struct TileSummary {
  std::string name;
  std::string family;
  std::vector<DType> types;  // Of the calls that it can run.
  int block_m = 0;
  int block_n = 0;
  int block_k = 0;
  bool decodes = false;
};

struct DeviceSummary {
  bool is_fitted = false;           // The cost model's constants were measured on such a card.
  bool has_float8 = false;          // The vendor's library multiplies our float8 types.
  bool flushes_subnormals = false;  // Of float16, in its matrix instructions.
};

// On routing a product away from the vendor's library.
struct Advice {
  bool beats_vendor = false;
  bool is_tuned = false;  // If not, it is a prediction, and holds for a fitted device only.
};

// Thread-safe. A call that can't run throws std::invalid_argument before any launch, and a failure
// of the GPU runtime throws std::runtime_error.
class Backend {
 public:
  virtual bool covers(int device) const = 0;
  virtual DeviceSummary summary(int device) const = 0;
  virtual std::vector<TileSummary> tiles(int device) const = 0;

  virtual void run(const Problem&, const Stream&, ScratchSource&) const = 0;
  virtual void quantize(const Quantize&, const Stream&) const = 0;
  virtual void decode(const Decode&, const Stream&) const = 0;
  virtual Explanation explain(const Problem&, int device) const = 0;
  virtual void move_tokens(const TokenMove&, const Stream&) const = 0;
  virtual void add_tokens(const TokenSum&, const Stream&) const = 0;

  // The plans worth timing: the cost model's choice, and then the predicted best.
  virtual std::vector<Explanation> candidates(const Problem&, int device) const = 0;
  // Overrides the cost model for `key`. An empty plan forgets the key, an empty key all of them.
  virtual void set_tuned(int device, const std::string& key, const std::string& plan,
                         bool beats_vendor) const = 0;
  virtual Advice advise(const Problem&, int device) const = 0;

 protected:
  ~Backend() = default;
};

}  // namespace tilegemm::detail

// The one symbol that a kernel library exports.
extern "C" __attribute__((visibility("default"))) const tilegemm::detail::Backend*
tilegemm_backend();
