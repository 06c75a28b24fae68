#include "torch/programs.h"

#include <torch/library.h>

#include <mutex>
#include <unordered_map>

namespace tilegemm::detail {
namespace {

// Past any mode that is tracing the call: these ops are no part of the user's computation.
Stack ask_python(const char* op, Stack stack) {
  c10::Dispatcher::singleton().findSchemaOrThrow(op, "").redispatchBoxed(
      c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  return stack;
}

Reducer reducer_named(std::string_view name) {
  using enum Reducer;
  if (name.empty()) return kNone;
  return name == "sum"    ? kSum
         : name == "mean" ? kMean
         : name == "amax" ? kAmax
         : name == "amin" ? kAmin
                          : kLogSumExp;
}

auto compiler_for(const std::string& text, at::DeviceType type) {
  return [text, type](const std::string& variant, int index) {
    const at::Device device(type, type == at::kCPU ? -1 : index);
    const Stack answer = ask_python("tilegemm::_compile_program", {text, variant, device});
    if (answer[0].isNone()) return KernelImage{};
    const Tensor& code = answer[0].toTensor();
    return KernelImage{{static_cast<const char*>(code.const_data_ptr()), code.nbytes()},
                       static_cast<int>(answer[1].toInt())};
  };
}

Program described(const std::string& text) {
  const Stack facts = ask_python("tilegemm::_describe_program", {text});
  Program program{.text = text,
                  .tensors = static_cast<size_t>(facts[1].toInt()),
                  .numbers = static_cast<size_t>(facts[2].toInt()),
                  .arithmetic = facts[4].toBool() ? at::kDouble : at::kFloat};
  ProgramHandle handle{.products = static_cast<int>(facts[0].toInt()),
                       .cost = static_cast<int>(facts[3].toInt())};
  const auto types = facts[5].toListRef(), reducers = facts[6].toListRef();
  const auto dimensions = facts[7].toListRef(), keeps = facts[8].toListRef();
  TORCH_CHECK(program.tensors <= kInputSlots && program.numbers <= kNumberSlots &&
                  types.size() <= kOutputSlots && handle.products <= 2,
              "tilegemm: the program needs more slots than a kernel has");
  for (size_t i = 0; i < types.size(); ++i) {
    const Reducer reducer = reducer_named(reducers[i].toStringView());
    handle.reductions[i] = {reducer, reducer != Reducer::kNone && dimensions[i].toInt() == -2};
    program.results.push_back({c10::getStringToDtypeMap().at(types[i].toStringRef()),
                               handle.reductions[i], keeps[i].toBool()});
  }
  program.on_gpu = program.in_emulator = handle;
  program.on_gpu.compile = compiler_for(text, at::kCUDA);
  program.in_emulator.compile = compiler_for(text, at::kCPU);
  return program;
}

}  // namespace

const Program& program_of(const std::string& text) {
  static auto& programs = *new std::unordered_map<std::string, Program>;
  static std::mutex mutex;

  std::unique_lock lock(mutex);
  if (const auto found = programs.find(text); found != programs.end()) return found->second;
  lock.unlock();  // Python's lock is next.
  Program program = described(text);
  lock.lock();
  return programs.try_emplace(text, std::move(program)).first->second;
}

// Both are implemented in Python.
TORCH_LIBRARY_FRAGMENT(tilegemm, library) {
  library.def(
      "_describe_program(str program) -> (int products, int tensors, int numbers, int cost, "
      "bool is_float64, str[] result_dtypes, str[] reducers, int[] dims, bool[] keepdims)");
  library.def(
      "_compile_program(str program, str variant, Device device) -> (Tensor? code, int "
      "shared_bytes)");
}

}  // namespace tilegemm::detail
