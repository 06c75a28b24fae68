// Both vendors' arch/launch.h, on the emulator.
#pragma once

#include <stdexcept>
#include <string>
#include <type_traits>

#include "emulator/block.h"

#define TILEGEMM_KERNEL(threads)

namespace tilegemm {

template <class... Parameters>
[[nodiscard]] const char* launch(void (*kernel)(Parameters...), int blocks, int threads,
                                 int shared_bytes, void*,
                                 std::common_type_t<Parameters>... arguments) {
  if (blocks == 0) return nullptr;
  const auto call = [&] { kernel(arguments...); };
  try {
    emulator::launch(
        {blocks, threads, arch::kWaveSize, shared_bytes},
        [](const void* closure) { (*static_cast<decltype(&call)>(closure))(); }, &call);
    return nullptr;
  } catch (const std::runtime_error& error) {
    static thread_local std::string message;
    return (message = error.what()).c_str();
  }
}

}  // namespace tilegemm
