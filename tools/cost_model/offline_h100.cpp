// An H100 as the planner sees it, with no kernels. For testing and fitting plans without a GPU.
#include <stdexcept>

#include "passes/passes.h"

namespace tilegemm::detail {
namespace {

[[noreturn]] void refuse() { throw std::runtime_error("this library only plans"); }

}  // namespace

Device query_device(int) {
  return {.architecture = "sm_90",
          .multiprocessors = 132,
          .shared_bytes = 232448,
          .l2_bytes = 50 << 20,
          .gigahertz = 1.98,
          .gigabytes_per_second = 3352,
          .resident_clusters = {0, 0, 66, 39, 30, 22, 17, 15, 15}};
}

void launch_packs(std::span<const PackJob>, const Stream&) { refuse(); }
void launch_clear(void*, int64_t, const Stream&) { refuse(); }
void launch_reduce(const Reduce&, const Stream&) { refuse(); }
void launch_repair(Repair, const Device&, const Stream&) { refuse(); }
void launch_combine(const Combine&, const Stream&) { refuse(); }
const KernelHandle& activation_gradient_kernel(const Epilogue&, int64_t) { refuse(); }
void start(const KernelHandle&, const Grid&, const Stream&, const void*) { refuse(); }
const void* load_entry(const std::string&, int, int) { refuse(); }

}  // namespace tilegemm::detail
