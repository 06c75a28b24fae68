#include "launch/program.h"

#include <array>
#include <bit>
#include <map>
#include <mutex>
#include <span>
#include <tuple>

#include "launch/tile.h"

namespace tilegemm::detail {
namespace {

static_assert(std::has_unique_object_representations_v<Variant>);

Form form_of(const Matrix& matrix, int64_t n, bool is_output) {
  if (!is_output && matrix.column_stride == 0)
    return matrix.row_stride ? Form::kPerRow : Form::kUniform;
  if (!is_output && matrix.row_stride == 0) return Form::kPerColumn;
  return whole_run(matrix, n) == 8 ? Form::kAligned : Form::kAny;
}

std::string text_of(std::span<const Variant::Slot> slots) {
  constexpr const char* kForms[] = {"",        "Uniform", "PerRow", "PerColumn", "",
                                    "Aligned", "",        "",       "Any"};
  static_assert(std::size(kForms) == size_t(Form::kAny) + 1);
  std::string text;
  for (const auto& [type, form] : slots) {
    if (form != Form::kAbsent)
      text += std::string(" ") + name_of(type) + ":" + kForms[size_t(form)];
  }
  return text;
}

}  // namespace

void Variant::describe_slots(const Epilogue& epilogue, int64_t n) {
  for (int i = 0; i < kInputSlots && epilogue.inputs[i].data; ++i) {
    inputs[i] = {epilogue.inputs[i].type, form_of(epilogue.inputs[i], n, false)};
  }
  for (int i = 0; i < kOutputSlots && epilogue.outputs[i].data; ++i) {
    outputs[i] = {epilogue.outputs[i].type, form_of(epilogue.outputs[i], n, true)};
  }
}

std::string Variant::text(const Device& device) const {
  std::string text = device.architecture + " " + tile->name + (is_grouped ? " grouped" : " dense");
  text += std::string(" ") + (is_sum ? name_of(tail_type) : "alone");
  for (const int i : {0, 1}) {
    text += std::string(" ") + name_of(operand_types[i]) + (majors[i] == Major::kK ? ":K" : ":MN");
  }
  return text + " in" + text_of(inputs) + " out" + text_of(outputs);
}

const KernelHandle& compiled_kernel(const ProgramHandle& program, const Variant& variant,
                                    const Device& device, int index) {
  const std::tuple key(&program, index,
                       std::bit_cast<std::array<uint64_t, sizeof(Variant) / 8>>(variant));
  // Never destroyed, as other threads may still multiply while the process exits.
  static auto& kernels = *new std::map<std::remove_const_t<decltype(key)>, const KernelHandle*>;
  static std::mutex mutex;

  std::unique_lock lock(mutex);
  auto found = kernels.find(key);
  if (found == kernels.end()) {
    lock.unlock();  // Compiling takes seconds, and Python's lock.
    const KernelImage image = program.compile(variant.text(device), index);
    const void* entry = image.code.empty() ? nullptr : load_entry(image.code, index);
    lock.lock();
    found = kernels.try_emplace(key).first;
    if (entry && !found->second) {
      found->second = new KernelHandle{entry, variant.tile->threads, image.shared_bytes, true};
    }
  }
  if (!found->second) throw NoKernel();
  return *found->second;
}

}  // namespace tilegemm::detail
