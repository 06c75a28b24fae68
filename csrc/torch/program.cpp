#include "torch/program.h"

#include "torch/python.h"
#include "torch/remembered.h"

namespace tilegemm::detail {

const Program& program_of(const std::string& text) {
  return remembered<std::unordered_map<std::string, Program>>(
      text, [&] { return python::describe_program(text); });
}

const Program& activation_backward(Transform activation, ScalarType type,
                                   std::optional<ScalarType> sums_type) {
  const std::tuple key(activation, type, sums_type);
  return *remembered<std::map<std::remove_const_t<decltype(key)>, const Program*>>(key, [&] {
    return &program_of(python::trace_activation_backward(activation, type, sums_type));
  });
}

}  // namespace tilegemm::detail
