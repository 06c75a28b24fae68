"""Changes what one module does, by moving it to a subclass of the same name.

A `forward` stored on the instance would stay bound to it, so that `DataParallel`'s replicas would
run on the original's weights. Hooks would be skipped by PEFT, which calls `forward` directly.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

from torch import nn

Method = Callable[..., Any]


class Override:
    """Stands in for a module's methods. Each is handed the module, and the method it replaces."""

    def call(self, module: nn.Module, stock: Method, /, *args: Any, **kwargs: Any) -> Any:
        """Runs outside the module's hooks."""
        return stock(module, *args, **kwargs)

    def forward(self, module: nn.Module, stock: Method, /, *args: Any, **kwargs: Any) -> Any:
        """Runs inside them."""
        return stock(module, *args, **kwargs)


_NO_OVERRIDE = Override()


def install(module: nn.Module, override: Override) -> None:
    if not hasattr(type(module), "_tilegemm_stock"):
        stock: Any = type(module)
        module.__class__ = _subclass(stock)
    vars(module)["_tilegemm_override"] = override


def remove(module: nn.Module) -> None:
    """If FSDP has since derived its own class from ours, ours stays there, and does nothing."""
    vars(module).pop("_tilegemm_override", None)
    if stock := vars(type(module)).get("_tilegemm_stock"):
        module.__class__ = stock


def stock_type(module: nn.Module) -> type[nn.Module]:
    """Its class, less the subclasses that FSDP and we put in front."""
    wrappers = ("torch.distributed.fsdp.", "torch.distributed._composable.")
    kinds = (it for it in type(module).__mro__ if not it.__module__.startswith(wrappers))
    return next(
        it for it in kinds if issubclass(it, nn.Module) and not vars(it).get("_tilegemm_stock")
    )


def _override_of(module: nn.Module) -> Override:
    """Our `forward` can outlive `remove`, as inside accelerate's wrapper for mixed precision."""
    return getattr(module, "_tilegemm_override", _NO_OVERRIDE)


@functools.cache
def _subclass(stock: Any) -> type[nn.Module]:
    def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return _override_of(self).call(self, stock.__call__, *args, **kwargs)

    @functools.wraps(stock.forward)  # Trainer and generate() read the signature.
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return _override_of(self).forward(self, stock.forward, *args, **kwargs)

    members = {
        "__module__": stock.__module__,
        "__qualname__": stock.__qualname__,
        "__doc__": stock.__doc__,
        "__call__": call,
        "forward": forward,
        "__deepcopy__": getattr(stock, "__deepcopy__", _copy_with_override),
        "__reduce_ex__": _pickle_without_override,
        "_tilegemm_stock": stock,
    }
    return type(stock.__name__, (stock,), members)


def _copy_with_override(module: nn.Module, memo: dict[int, Any]) -> nn.Module:
    twin = memo[id(module)] = object.__new__(type(module))
    twin.__setstate__(copy.deepcopy(module.__getstate__(), memo))
    return twin


def _pickle_without_override(module: Any, protocol: int) -> tuple[Any, ...]:
    """What was found about the model's code may not hold for the release that loads it."""
    state = dict(module.__getstate__())
    state.pop("_tilegemm_override", None)
    return object.__new__, (module._tilegemm_stock,), state
