#include "launch/program.h"

#include <map>
#include <mutex>
#include <tuple>

namespace tilegemm::detail {
namespace {

const char* form_of(const Matrix& matrix, int64_t n, bool is_output) {
  if (!is_output && matrix.column_stride == 0) return matrix.row_stride ? "PerRow" : "Uniform";
  if (!is_output && matrix.row_stride == 0) return "PerColumn";
  return whole_run(matrix, n) == 8 ? "Aligned" : "Any";
}

}  // namespace

const char* name_of(DType type) {
#define TILEGEMM_NAME(enumerator, T, name, bytes) #name,
  constexpr const char* kNames[] = {TILEGEMM_TYPES(TILEGEMM_NAME)};
#undef TILEGEMM_NAME
  return kNames[static_cast<int>(type)];
}

std::string describe_slots(const Epilogue& epilogue, int64_t n) {
  std::string text;
  const auto list = [&](const auto& matrices, bool are_outputs) {
    text += are_outputs ? " out" : " in";
    for (const Matrix& matrix : matrices) {
      if (!matrix.data) break;
      text.append(" ").append(name_of(matrix.type)).append(":");
      text += form_of(matrix, n, are_outputs);
    }
  };
  list(epilogue.inputs, false);
  list(epilogue.outputs, true);
  return text;
}

const KernelHandle& compiled_kernel(const ProgramHandle& program, const std::string& variant,
                                    int threads, int device) {
  using Key = std::tuple<const ProgramHandle*, int, std::string>;
  // Never destroyed, as other threads may still multiply while the process exits.
  static auto& kernels = *new std::map<Key, const KernelHandle*, std::less<>>;
  static std::mutex mutex;

  std::unique_lock lock(mutex);
  auto found = kernels.find(std::tuple(&program, device, std::string_view(variant)));
  if (found == kernels.end()) {
    lock.unlock();  // Compiling takes seconds, and Python's lock.
    const KernelImage image = program.compile(variant, device);
    const void* entry =
        image.code.empty() ? nullptr : load_entry(image.code, image.shared_bytes, device);
    lock.lock();
    found = kernels.try_emplace({&program, device, variant}).first;
    if (entry && !found->second) {
      found->second = new KernelHandle{entry, threads, image.shared_bytes, true};
    }
  }
  if (!found->second) throw NoKernel();
  return *found->second;
}

}  // namespace tilegemm::detail
