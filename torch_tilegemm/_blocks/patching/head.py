"""Fuses a model's output layer with its loss, while the model's own `forward` runs unchanged.

During a training call with labels, the output layer returns `DeferredLogits`. If those reach
`cross_entropy`, it becomes `linear_cross_entropy`.
"""

import inspect
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn import functional
from torch.utils import _pytree

from . import override
from .conditions import (
    LINEAR_TYPES,
    Unfit,
    can_multiply,
    check_weight,
    interference,
    is_from,
    is_ordinary_call,
    is_plain,
)
from .deferred import DeferredLogits, defer
from .override import Method, Override

Path = tuple[str, ...]

# Some libraries put their own kernel in its place, before or after this import.
_CROSS_ENTROPY = functional.cross_entropy if is_from(functional.cross_entropy, "torch.") else None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.deferring: nn.Module | None = None  # The output layer of the model being called.


_thread = _Thread()


def find(model: nn.Module) -> Iterator[tuple[str, nn.Module, Path]]:
    """Each output layer's name, the innermost module round it that takes labels, and its path."""
    owners = {}
    for name, module in model.named_modules():
        if "labels" in _parameters(module):
            layer = output_layer(module)
            for path, part in module.named_modules():
                if path and part is layer:
                    owners[f"{name}.{path}".lstrip(".")] = module, tuple(path.split("."))
    return ((name, owner, path) for name, (owner, path) in owners.items())


def output_layer(module: nn.Module) -> object:
    getter = getattr(module, "get_output_embeddings", None)
    return getter() if getter else getattr(module, "lm_head", None)


def fuse(owner: nn.Module, path: Path, keep_logits: bool) -> None:
    layer = owner.get_submodule(".".join(path))
    kind = override.stock_type(layer)
    if kind not in LINEAR_TYPES or not isinstance(layer, nn.Linear):
        raise Unfit(f"it is a {kind.__module__}.{kind.__name__}")
    check_weight("its weight", layer.weight)
    if "forward" in vars(owner):
        raise Unfit("the model has a forward of its own")
    if reason := _obstacle(owner, path):
        raise Unfit(reason)
    override.install(layer, OutputLayer())
    override.install(owner, Owner(path, _parameters(owner).index("labels"), keep_logits))


@dataclass(frozen=True)
class Owner(Override):
    path: Path
    labels_position: int
    keep_logits: bool

    def forward(self, module: nn.Module, stock: Method, /, *args: Any, **kwargs: Any) -> Any:
        at = self.labels_position
        labels = args[at] if at < len(args) else kwargs.get("labels")
        is_training = module.training and labels is not None
        if not is_training or not is_ordinary_call() or _obstacle(module, self.path):
            return stock(module, *args, **kwargs)
        outer, _thread.deferring = _thread.deferring, _along(module, self.path)[-1]
        try:
            output = stock(module, *args, **kwargs)
        finally:
            _thread.deferring = outer
        return _pytree.tree_map(self._settle, output)

    def _settle(self, leaf: Any) -> Any:
        if not isinstance(leaf, DeferredLogits):
            return leaf
        return None if leaf.only_fed_a_loss() and not self.keep_logits else leaf.compute()


class OutputLayer(Override):
    def call(self, module: nn.Module, stock: Method, /, *args: Any, **kwargs: Any) -> Any:
        if _thread.deferring is not module or len(args) != 1 or kwargs or not is_plain(args[0]):
            return stock(module, *args, **kwargs)
        result = stock(module, *args, _hand_over_operands=True)
        return defer(*result) if isinstance(result, tuple) else result

    def forward(self, module: Any, stock: Method, /, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.pop("_hand_over_operands", False):
            return stock(module, *args, **kwargs)
        weights: list[Tensor] = [it for it in (module.weight, module.bias) if it is not None]
        if not can_multiply(args[0], weights):
            return stock(module, *args)
        if module._forward_hooks:  # They are FSDP's, and may free the weights when this call ends.
            weights = [it.clone() for it in weights]
        return (*args, *weights)


def _obstacle(owner: nn.Module, path: Path) -> str | None:
    """What might see the deferred logits, and not take them for a tensor."""
    modules = _along(owner, path)
    if len(modules) < len(path):
        return "it has moved"
    for module in modules:
        if reason := interference(module, allow_fsdp=module is modules[-1]):
            return f"it {reason}"
    if "_loss_function" in owner.__dict__ or functional.cross_entropy is not _CROSS_ENTROPY:
        return "the loss function has been replaced"
    return None


def _along(module: nn.Module, path: Path) -> list[nn.Module]:
    """Unlike `getattr`, this does not see through wrappers, and stops at the first."""
    modules = []
    for name in path:
        child = module._modules.get(name)
        if child is None:
            break
        modules.append(module := child)
    return modules


def _parameters(module: nn.Module) -> list[str]:
    return list(inspect.signature(type(module).forward).parameters)[1:]
