"""When something of ours may stand in for a module's own code. All of it is cheap."""

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.nn import functional
from torch.nn.modules import module as global_hooks
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from .._blocks.arguments import FLOATING_TYPES
from .._ops.operands import PLAIN_CLASSES, autocast_type
from .._program.trace.isolation import is_exporting
from ..nn import Linear
from .override import stock_type

_LINEAR_FORWARDS = (nn.Linear.forward, Linear.forward)


def watcher(allows_dispatch: bool = False) -> str | None:
    """What is following this call op by op, and so must see the model's own."""
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "torch.func or forward mode is active"
    if is_exporting():
        return "it is being exported"
    modes = _get_current_function_mode_stack() if torch._C._is_torch_function_mode_enabled() else ()
    if not all(isinstance(it, DeviceContext) for it in modes):
        return "a TorchFunctionMode is active"
    if torch.compiler.is_dynamo_compiling():
        return None
    if torch._C._len_torch_dispatch_stack() and not allows_dispatch:
        return "a TorchDispatchMode is active, as under selective checkpointing"
    if torch._C._is_tracing() or is_fx_symbolic_tracing():
        return "it is being traced"
    return None


def has_global_hooks() -> bool:
    return bool(
        global_hooks._global_forward_pre_hooks
        or global_hooks._global_forward_hooks
        or global_hooks._global_backward_pre_hooks
        or global_hooks._global_backward_hooks
    )


def hooks_of(module: nn.Module) -> list[object]:
    forward = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    return [*forward, *module._backward_pre_hooks.values(), *module._backward_hooks.values()]


def is_plain_linear(module: nn.Module) -> bool:
    """Whether its class declares that it computes `linear(input, weight, bias)`."""
    is_stock = functional.linear is torch._C._nn.linear
    is_known = is_stock or functional.linear.__module__.startswith("deepspeed.")
    return is_known and stock_type(module).forward in _LINEAR_FORWARDS


def can_multiply(input: object, *weights: Tensor | None) -> bool:
    """Whether our ops take these. If not, the model's own code runs, or raises its own error."""
    operands = [input, *[it for it in weights if it is not None]]
    if not isinstance(input, Tensor) or not all(map(_is_plain, operands)):
        return False
    dtype, device = autocast_type(input), input.device
    return (
        dtype in FLOATING_TYPES
        and device.type in ("cuda", "cpu")
        and all(autocast_type(it) == dtype and it.device == device for it in operands[1:])  # type: ignore[arg-type,attr-defined]
    )


def fits_linear(input: object, weight: Tensor, bias: Tensor | None) -> bool:
    return (
        can_multiply(input, weight, bias)
        and weight.dim() == 2
        and input.shape[-1:] == weight.shape[1:]  # type: ignore[attr-defined]
        and (bias is None or bias.shape == weight.shape[:1])
    )


def _is_plain(tensor: object) -> bool:
    """Subclasses, such as DTensor and quantised weights, know PyTorch's ops but not ours."""
    return (
        isinstance(tensor, Tensor)
        and type(tensor) in PLAIN_CLASSES
        and tensor.layout == torch.strided
        and not tensor.is_nested
    )
