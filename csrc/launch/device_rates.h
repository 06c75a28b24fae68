// A GPU's speeds, as the planner needs them, from what its runtime reports.
#pragma once

#include <string_view>

namespace tilegemm::detail {

// Peak multiply-adds for each clock and multiprocessor. The defaults are an H100's.
struct Arithmetic {
  double float32 = 128;
  double float64 = 64;
  double matrix = 1325;  // 16-bit, summed in float32, on mma.sync, MFMA or WMMA.
  double float64_matrix = 128;
  double warpgroup_matrix = 2048;  // On wgmma.

  bool operator==(const Arithmetic&) const = default;
};

// Any of the clocks and the width may be zero: Jetson Thor's driver, for one, knows no memory
// clock.
struct ReportedRates {
  std::string_view architecture;  // "sm_90", "gfx942"
  int multiprocessors;
  int kilohertz;
  int memory_kilohertz;
  int memory_bus_bits;
  std::string_view name;  // "NVIDIA H20-3e"

  double gigahertz() const { return kilohertz > 0 ? kilohertz * 1e-6 : kUsualGigahertz; }

  double gigabytes_per_second() const {
    if (memory_kilohertz <= 0 || memory_bus_bits <= 0) {
      return kUsualBytesPerClock * multiprocessors * gigahertz();
    }
    return memory_kilohertz * 1e-6 * transfers_per_memory_clock() * memory_bus_bits / 8;
  }

  // No runtime reports these. They follow from the data sheets, and only its name tells a card
  // whose units are throttled from the others of its architecture.
  Arithmetic arithmetic() const {
    if (is_named("H20")) return {128, 2, 512, 2, 512};
    if (is_named("H800")) return {.float64 = 1, .float64_matrix = 2};
    if (architecture == "sm_90") return {};
    if (architecture == "sm_80") return {64, 32, 1024, 64};
    // Blackwell's data sheets are for tcgen05. For mma.sync, we take it to match an A100.
    if (architecture == "sm_100") return {128, 64, 1024, 64};
    for (const char* each : {"sm_87", "sm_103", "sm_110"}) {
      if (architecture == each) return {128, 2, 1024, 2};
    }
    if (architecture.starts_with("sm_")) return {128, 2, is_named("GeForce") ? 256.0 : 512.0, 2};
    if (architecture == "gfx90a") return {128, 64, 512, 128};
    if (architecture == "gfx950") return {128, 64, 2048, 64};
    if (architecture.starts_with("gfx9")) return {128, 64, 1024, 128};
    // On Radeon, HIP counts a pair of compute units as one multiprocessor.
    return {256, 4, architecture.starts_with("gfx11") ? 512.0 : 1024.0, 4};
  }

 private:
  static constexpr double kUsualGigahertz = 1.5;
  // For each multiprocessor. An RTX 4090 has 3, Jetson Thor 9 and an H100 13.
  static constexpr double kUsualBytesPerClock = 8;

  // An H200 is no H20.
  bool is_named(std::string_view word) const {
    const size_t at = name.find(word);
    return at != name.npos && name.substr(at + word.size()).find_first_of("0123456789") != 0;
  }

  // CUDA reports half the data rate for every kind of memory. HIP reports the controller's clock.
  int transfers_per_memory_clock() const {
    if (architecture.starts_with("gfx1")) return 16;                                       // GDDR6
    if (architecture.starts_with("gfx94") || architecture.starts_with("gfx95")) return 4;  // HBM3
    return 2;
  }
};

}  // namespace tilegemm::detail
