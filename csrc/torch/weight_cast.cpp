// Autocast remembers its casts of parameters, but not of their views. So a layer casts its weight
// here before it transposes it, and a region holds one copy however often the layer is called.
#include <ATen/autocast_mode.h>
#include <torch/library.h>

namespace tilegemm::detail {
namespace {

at::Tensor cast_weight(const at::Tensor& weight) {
  const at::DeviceType device = weight.device().type();
  return at::autocast::cached_cast(at::autocast::get_autocast_dtype(device), weight, device);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tilegemm, library) {
  library.def("_cast_weight(Tensor(a) weight) -> Tensor(a)", cast_weight);
}

}  // namespace tilegemm::detail
