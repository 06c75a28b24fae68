// What each vendor's runtime provides: facts about a GPU, and a way to start kernels on it.
// Failures throw std::runtime_error.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>

#include "launch/device_rates.h"

namespace tilegemm::detail {

inline constexpr int kLargestCluster = 8;

struct Device {
  std::string architecture;  // "sm_90", "gfx942"
  int multiprocessors = 0;
  int shared_bytes = 0;           // The most that one block can have.
  int reserved_shared_bytes = 0;  // What each block takes beyond its own.
  int resident_threads = 2048;    // On one multiprocessor.
  int64_t l2_bytes = 0;
  double gigahertz = 0;
  double gigabytes_per_second = 0;
  Arithmetic arithmetic;
  // How many clusters of each size run at once, at one block to a multiprocessor. A cluster stays
  // within a group of multiprocessors, so the larger sizes leave some idle.
  int resident_clusters[kLargestCluster + 1] = {};

  // MI300 and MI350 have an L2 cache on each die, and hip/block_order.h deals out the tiles by die.
  int multiprocessors_per_cache() const {
    const int on_a_die = architecture == "gfx942" ? 38 : architecture == "gfx950" ? 32 : 0;
    return on_a_die && on_a_die < multiprocessors ? on_a_die : multiprocessors;
  }
};

Device query_device(int device);

struct Stream {
  int device = 0;  // The caller has made it current.
  void* handle = nullptr;
};

struct KernelHandle {
  const void* entry;
  int threads;
  int shared_bytes;
  bool is_loaded = false;  // By load_entry(), for one device. Otherwise it is part of the library.
  // A bit for each device on which it has been made ready to start.
  mutable std::atomic<uint64_t> prepared = 0;
  // With more blocks, a multiprocessor's share is all that fits on it anyway.
  mutable std::atomic<int> largest_crowding_grid = 0;
};

struct Grid {
  int64_t blocks;
  int cluster = 1;
  bool placed = false;
  // Blocks that start early crowd onto the first multiprocessors to be free. So they then ask for
  // at least this much shared memory, which leaves each room for only its share of them.
  int spreading_bytes = 0;
};

// From sm_90 on, a kernel that is not placed may start while the stream's previous one still runs,
// so it must call arch::wait_for_prior_kernel() before it touches global memory.
void start(const KernelHandle&, const Grid&, const Stream&, const void* params);

// Loads what a run-time compiler made, for good, and finds its kernel, `tilegemm_program`.
const void* load_entry(const std::string& image, int device);

}  // namespace tilegemm::detail
