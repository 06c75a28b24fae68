// GPUs as the planner sees them, with no kernels. For testing and fitting plans without a GPU.
#include <stdexcept>

#include "passes/passes.h"
#include "plan/plan.h"

namespace tilegemm::detail {
namespace {

[[noreturn]] void refuse() { throw std::runtime_error("this library only plans"); }

}  // namespace

// offline.py defines CARDS.
Device query_device(int index) {
  const struct {
    ReportedRates rates;
    int shared_bytes, resident_threads, l2_mebibytes;
  } cards[] = {CARDS};
  const auto& [rates, shared_bytes, resident_threads, l2_mebibytes] = cards[index];
  Device device{.architecture = std::string(rates.architecture),
                .multiprocessors = rates.multiprocessors,
                .shared_bytes = shared_bytes,
                .reserved_shared_bytes = rates.architecture.starts_with("sm_") ? 1024 : 0,
                .resident_threads = resident_threads,
                .l2_bytes = int64_t{l2_mebibytes} << 20,
                .gigahertz = rates.gigahertz(),
                .gigabytes_per_second = rates.gigabytes_per_second(),
                .arithmetic = rates.arithmetic()};
  // As an H100 reports them, and in proportion for the other Hopper cards.
  constexpr int kClusters[] = {0, 0, 66, 39, 30, 22, 17, 15, 15};
  for (int size = 2; size <= kLargestCluster && device.architecture == "sm_90"; ++size) {
    device.resident_clusters[size] = kClusters[size] * device.multiprocessors / 132;
  }
  return device;
}

extern "C" __attribute__((visibility("default"))) int resident_blocks(int card, const char* name) {
  for (const Tile& tile : Gpu(query_device(card)).tiles) {
    if (std::string_view(name) == tile.name) return tile.blocks_per_sm;
  }
  return 0;
}

void launch_packs(std::span<const PackJob>, const Stream&) { refuse(); }
void launch_quantize(Quantize, const Stream&) { refuse(); }
void launch_decode(const Decode&, const Stream&) { refuse(); }
void launch_group_index(const Launch&, int, const Device&, const Stream&) { refuse(); }
void launch_reduce(const Reduce&, const Stream&) { refuse(); }
void launch_mirror(const Mirror&, const Stream&) { refuse(); }
void launch_repair(Repair, const Device&, const Stream&) { refuse(); }
void launch_combine(const Combine&, const Stream&) { refuse(); }
void launch_token_sum(const TokenSum&, const Stream&) { refuse(); }
void launch_token_move(const TokenMove&, const Stream&) { refuse(); }
void start(const KernelHandle&, const Grid&, const Stream&, const void*) { refuse(); }
const void* load_entry(const std::string&, int) { refuse(); }

}  // namespace tilegemm::detail
