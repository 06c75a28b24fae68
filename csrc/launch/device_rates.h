// A GPU's speeds, as the planner needs them, from the clocks that its runtime reports.
#pragma once

#include <string_view>

namespace tilegemm::detail {

// Any of the clocks and the width may be zero: Jetson Thor's driver, for one, knows no memory
// clock.
struct ReportedRates {
  std::string_view architecture;  // "sm_90", "gfx942"
  int multiprocessors;
  int kilohertz;
  int memory_kilohertz;
  int memory_bus_bits;

  double gigahertz() const { return kilohertz > 0 ? kilohertz * 1e-6 : kUsualGigahertz; }

  double gigabytes_per_second() const {
    if (memory_kilohertz <= 0 || memory_bus_bits <= 0) {
      return kUsualBytesPerClock * multiprocessors * gigahertz();
    }
    return memory_kilohertz * 1e-6 * transfers_per_memory_clock() * memory_bus_bits / 8;
  }

 private:
  static constexpr double kUsualGigahertz = 1.5;
  // For each multiprocessor. An RTX 4090 has 3, Jetson Thor 9 and an H100 13.
  static constexpr double kUsualBytesPerClock = 8;

  // CUDA reports half the data rate for every kind of memory. HIP reports the controller's clock.
  int transfers_per_memory_clock() const {
    if (architecture.starts_with("gfx1")) return 16;                                       // GDDR6
    if (architecture.starts_with("gfx94") || architecture.starts_with("gfx95")) return 4;  // HBM3
    return 2;
  }
};

}  // namespace tilegemm::detail
