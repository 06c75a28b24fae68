// Prints the byte offsets that the device headers compute for a tile in shared memory. Each line is
// a label, the bytes of one access, a thread, and that thread's offsets.
#pragma once

#include <cstdio>
#include <vector>

#include "kernels/operands.h"
#include "tile/tiling.h"

tilegemm::emulator::Place tilegemm::emulator::place;

namespace tilegemm::detail {

using Addresses = std::vector<const void*>;

inline void print(const char* label, const char* kind, int bytes, const void* base,
                  const Addresses& addresses) {
  std::printf("%s/%s %d %d", label, kind, bytes, emulator::place.thread);
  for (const void* address : addresses) {
    std::printf(" %td", static_cast<const char*>(address) - static_cast<const char*>(base));
  }
  std::printf("\n");
}

// Adds the accesses that load() and store() make, and returns their width.
template <class Distribution, class View>
int add_vectors(Addresses& addresses, const View& view) {
  constexpr int kVector = vector_size<Distribution, View>();
  const auto mine = partition<Distribution>(view, this_thread());
  for (int first = 0; first < Distribution::kRegisters; first += kVector) {
    addresses.push_back(&mine(first));
  }
  return kVector * sizeof(typename View::Element);
}

// `Read` is one step of K, indexed (m or n, k).
template <class Config, class T, Major kMajor, class StoredCopy, class Read, class Swizzle>
void probe(const char* label) {
  static SharedTile<T, StoredLayout<kMajor, Read::kRows, Config::kBlockK>, Swizzle> shared;
  for (int thread = 0; thread < Config::kThreads; ++thread) {
    emulator::place.thread = thread;
    Addresses writes, reads;
    int bytes = add_vectors<Oriented<kMajor, StoredCopy>>(writes, shared.view());
    print(label, "write", bytes, &shared, writes);

    for (int step = 0; step < Config::kBlockK / Read::kColumns; ++step) {
      const auto source = tile<Read::kRows, Read::kColumns>(shared.view(), 0, step);
#if !defined(TILEGEMM_HIP)
      RegisterTile<T, Read> fragment;
      load_operand(fragment, source);
      if (!arch::ldmatrix_rows.empty()) continue;
#endif
      bytes = add_vectors<Read>(reads, source);
    }
#if !defined(TILEGEMM_HIP)
    if (reads.empty()) reads.swap(arch::ldmatrix_rows), bytes = 16;
#endif
    print(label, "read", bytes, &shared, reads);
  }
}

template <class Config, class T, class Order>
void probe_amd(const char* label) {
  probe<Config, T, Order::kMajor, typename Order::Copy,
        Oriented<Order::kMajor, typename Order::Read>, typename Order::Swizzle>(label);
}

template <class Config, char kOperand, Major kMajor, class Copy>
void probe_mma(const char* label) {
  using T = typename Config::Element;
  using Tiled = Tiling<typename Config::template Atom<T>, Config::kBlockM, Config::kBlockN,
                       Config::kWavesM, Config::kWavesN>;
  using Read = std::conditional_t<kOperand == 'a', typename Tiled::DistributionA,
                                  typename Tiled::DistributionB>;
  constexpr int kRowBytes = Copy::kColumns * sizeof(T);
  probe<Config, T, kMajor, Copy, Read, typename Config::template Swizzle<kRowBytes>>(label);
}

}  // namespace tilegemm::detail
