// Kernels that each do one thing wrong, for test_emulator.py.
#include "tile/tile.h"

using namespace tilegemm;

namespace {

enum Fault {
  kNone,
  kNoWait,
  kNoBarrier,
  kUnwritten,
  kSkippedBarrier,
  kPastSharedMemory,
  kPastRegisters,
  kMisalignedCopy,
  kMisalignedLoad,
  kOverflow
};

constexpr int kThreads = 128;

// Without a fault, this reverses `values`.
void reverse(int64_t fault, float* values) {
  const int thread = arch::thread_index();
  float* shared = reinterpret_cast<float*>(arch::shared_memory());
  if (fault == kMisalignedCopy) arch::copy_async<16>(shared, values + 1);
  if (fault != kUnwritten) arch::copy_async<4>(shared + thread, values + thread);
  arch::commit_copies();
  if (fault != kNoWait) arch::wait_for_copies<0>();
  if (fault != kNoBarrier && (fault != kSkippedBarrier || thread != 5)) arch::sync_block();

  Registers<float, 2> registers = {};
  const auto mine = reshape<2>(registers);
  mine(0) = shared[kThreads - 1 - thread + (fault == kPastSharedMemory)];
  if (fault == kMisalignedLoad) mine(0) = load_vector<2>(shared + 1)[0];
  if (fault == kOverflow) mine(0) = INT32_MAX - 100 + thread;
  values[thread] = mine(fault == kPastRegisters ? 2 : 0);
}

}  // namespace

extern "C" const char* run(int64_t fault, float* values, void* stream) {
  return launch(reverse, 1, kThreads, kThreads * sizeof(float), stream, fault, values);
}
