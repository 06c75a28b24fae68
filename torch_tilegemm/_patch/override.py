"""Changes what one module does, by moving it to a subclass of the same name.

A `forward` stored on the instance would stay bound to it, so that `DataParallel`'s replicas would
run on the original's weights. Hooks would be skipped by PEFT, which calls `forward` directly.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

Method = Callable[..., Any]

_CHECKPOINT = "_gradient_checkpointing_func"
# Where its value is meanwhile. To torch 2.11's Dynamo, a property hides the entry of its own name.
_KEPT_CHECKPOINT = "_tilegemm_checkpoint"


class Override:
    """Stands in for a module's methods. Each is handed the method that it replaces."""

    def call(self, stock: Method, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Runs outside the module's hooks."""
        return stock(module, *args, **kwargs)

    def forward(self, stock: Method, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Runs inside them."""
        return stock(module, *args, **kwargs)

    def checkpoint(self, stock: Method, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        """For the function through which a layer of transformers' checkpoints itself."""
        return stock(*args, **kwargs)


def install(module: nn.Module, override: Override) -> None:
    """It goes round those of other kinds that the module has, and replaces one of its own."""
    if not hasattr(type(module), "_tilegemm_stock"):
        stock: Any = type(module)
        module.__class__ = _subclass(stock)
        _rename(vars(module), _CHECKPOINT, _KEPT_CHECKPOINT)
    others = (it for it in overrides_of(module) if type(it) is not type(override))
    vars(module)["_tilegemm_overrides"] = (*others, override)


def remove(module: nn.Module) -> None:
    """If FSDP has since derived its own class from ours, ours stays there, and does nothing."""
    vars(module).pop("_tilegemm_overrides", None)
    if stock := vars(type(module)).get("_tilegemm_stock"):
        module.__class__ = stock
        _rename(vars(module), _KEPT_CHECKPOINT, _CHECKPOINT)


def overrides_of(module: nn.Module) -> tuple[Override, ...]:
    """Our `forward` can outlive `remove`, as inside accelerate's wrapper for mixed precision."""
    return module.__dict__.get("_tilegemm_overrides", ())  # type: ignore[no-any-return]


def stock_type(module: nn.Module) -> type[nn.Module]:
    """Its class, less the subclasses that FSDP and we put in front."""
    wrappers = ("torch.distributed.fsdp.", "torch.distributed._composable.")
    kinds = (it for it in type(module).__mro__ if not it.__module__.startswith(wrappers))
    return next(
        it for it in kinds if issubclass(it, nn.Module) and not vars(it).get("_tilegemm_stock")
    )


@functools.cache
def _subclass(stock: Any) -> type[nn.Module]:
    def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        method = stock.__call__
        for override in overrides_of(self):
            method = functools.partial(override.call, method)
        return method(self, *args, **kwargs)

    @functools.wraps(stock.forward)  # Trainer and generate() read the signature.
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        method = stock.forward
        for override in overrides_of(self):
            method = functools.partial(override.forward, method)
        return method(self, *args, **kwargs)

    members = {
        "__module__": stock.__module__,
        "__qualname__": stock.__qualname__,
        "__doc__": stock.__doc__,
        "__call__": call,
        "forward": forward,
        "__reduce_ex__": _pickle_without_override,
        _CHECKPOINT: property(_checkpoint_of, _set_checkpoint),
        "_tilegemm_stock": stock,
    }
    subclass = type(stock.__name__, (stock,), members)
    if not hasattr(stock, "__deepcopy__"):
        # Not as that method: a wrapper such as PEFT's would forward it, and lose itself.
        copy._deepcopy_dispatch[subclass] = _copy_with_override  # type: ignore[attr-defined]
    return subclass


def _checkpoint_of(module: nn.Module) -> Method:
    if _KEPT_CHECKPOINT not in module.__dict__:
        raise AttributeError(_CHECKPOINT)
    method: Method = module.__dict__[_KEPT_CHECKPOINT]
    for override in () if torch.compiler.is_compiling() else overrides_of(module):
        if type(override).checkpoint is not Override.checkpoint:
            method = functools.partial(override.checkpoint, method, module)
    return method


def _set_checkpoint(module: nn.Module, method: Method) -> None:
    vars(module)[_KEPT_CHECKPOINT] = method


def _rename(state: dict[str, Any], old: str, new: str) -> None:
    if old in state:
        state[new] = state.pop(old)


def _copy_with_override(module: nn.Module, memo: dict[int, Any]) -> nn.Module:
    twin = memo[id(module)] = object.__new__(type(module))
    twin.__setstate__(copy.deepcopy(module.__getstate__(), memo))
    return twin


def _pickle_without_override(module: Any, protocol: int) -> tuple[Any, ...]:
    """So that it loads without this package."""
    state = dict(module.__getstate__())
    state.pop("_tilegemm_overrides", None)
    _rename(state, _KEPT_CHECKPOINT, _CHECKPOINT)
    return object.__new__, (module._tilegemm_stock,), state
