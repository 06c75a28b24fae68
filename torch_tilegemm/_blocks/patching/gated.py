"""Recognises gated MLPs and banks of experts, and runs the blocks in their place."""

import inspect
import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..experts import mixture_of_experts
from ..mlp import gated_mlp
from . import probe
from .conditions import (
    LINEAR_TYPES,
    Unfit,
    can_multiply,
    check_weight,
    interference,
    is_ordinary_call,
    is_plain,
)
from .override import Method, Override, stock_type

_BOOKKEEPING = frozenset(vars(nn.Module()))


def recognise(module: nn.Module, precision: str | None) -> Override | None:
    """None for what does not even look like a block; raises Unfit for what only looks like one."""
    if roles := _roles_of_projections(module):
        return _recognise_mlp(module, roles, precision)
    if any(it.dim() == 3 for it in module.parameters(recurse=False)) and _arity(module) == 3:
        return _recognise_experts(module, precision)
    return None


class Snapshot:
    """A module's code, attributes and children at the time of its trial."""

    def __init__(self, module: nn.Module) -> None:
        self.kind = stock_type(module)
        self.forward = self.kind.forward
        self.settings = [
            (name, value)
            for name, value in vars(module).items()
            if name not in _BOOKKEEPING
            and (isinstance(value, int | float | str | None) or callable(value))
        ]
        self.children = [
            (name, type(child), Snapshot(child)) for name, child in module.named_children()
        ]

    def matches(self, module: nn.Module) -> bool:
        if self.kind.forward is not self.forward:
            return False
        for name, value in self.settings:
            if getattr(module, name, None) != value:
                return False
        for name, kind, snapshot in self.children:
            child = getattr(module, name, None)
            if type(child) is not kind or interference(child) or not snapshot.matches(child):
                return False
        return True


@dataclass(frozen=True)
class FusedMlp(Override):
    projections: tuple[str, ...]  # Gate, up and down; or gate and up as one, and down.
    activation: str
    precision: str | None
    snapshot: Snapshot

    def forward(self, module: nn.Module, stock: Method, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and is_ordinary_call() and self.snapshot.matches(module):
            layers = [getattr(module, name) for name in self.projections]
            weights = [layer.weight for layer in layers]
            if all(layer.bias is None for layer in layers) and can_multiply(args[0], weights):
                gate, up = weights[:2] if len(weights) == 3 else weights[0].chunk(2)
                return gated_mlp(
                    args[0],
                    gate,
                    up,
                    weights[-1],
                    activation=self.activation,
                    precision=self.precision,
                )
        return stock(module, *args, **kwargs)

    def __str__(self) -> str:
        return f"gated_mlp with {self.activation}"


@dataclass(frozen=True)
class FusedExperts(Override):
    weights: tuple[str, ...]  # Gate and up as one, and down.
    activation: str
    precision: str | None
    snapshot: Snapshot

    def forward(self, module: nn.Module, stock: Method, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 3 and not kwargs and is_ordinary_call() and self.snapshot.matches(module):
            input, index, shares = args
            gate_up, down = (getattr(module, name) for name in self.weights)
            is_routed = is_plain(index) and is_plain(shares) and index.dim() == 2
            if is_routed and can_multiply(input, [gate_up, down]) and input.dim() == 2:
                output = mixture_of_experts(
                    input,
                    gate_up,
                    down,
                    index,
                    shares,
                    activation=self.activation,
                    precision=self.precision,
                )
                return output.to(input.dtype)  # As transformers' experts do under autocast.
        return stock(module, *args, **kwargs)

    def __str__(self) -> str:
        return f"mixture_of_experts with {self.activation}"


def _roles_of_projections(module: nn.Module) -> list[tuple[str, ...]]:
    """Each order of the module's linear layers, wrapped or not, whose sizes fit a gated MLP."""
    sizes: dict[str, Any] = {
        name: (child.in_features, getattr(child, "out_features", None))
        for name, child in module.named_children()
        if isinstance(getattr(child, "in_features", None), int)
    }
    if len(sizes) not in (2, 3) or _arity(module) != 1:
        return []

    def fits(*order: str) -> bool:
        *first, (inner, _) = (sizes[name] for name in order)
        return all(size == (first[0][0], 2 * inner // len(first)) for size in first)

    return [order for order in itertools.permutations(sizes) if fits(*order)]


def _recognise_mlp(
    module: nn.Module, roles: list[tuple[str, ...]], precision: str | None
) -> FusedMlp:
    for name in roles[0]:
        layer = getattr(module, name)
        if type(layer) not in LINEAR_TYPES:
            raise Unfit(f"{name} is a {type(layer).__module__}.{type(layer).__name__}")
        if layer.bias is not None:
            raise Unfit(f"{name} has a bias")
    _check_parts(module, [f"{name}.weight" for name in roles[0]])
    reasons = []
    for order in roles:
        try:
            activation = probe.activation_of_mlp(module, [f"{name}.weight" for name in order])
            return FusedMlp(order, activation, precision, Snapshot(module))
        except Unfit as reason:
            reasons.append(reason)
    raise reasons[0]


def _recognise_experts(module: nn.Module, precision: str | None) -> FusedExperts:
    shapes = {
        name: it.shape for name, it in module.named_parameters(recurse=False) if it.dim() == 3
    }
    for order in itertools.permutations(shapes, 2):
        experts, width, inner = shapes[order[1]]
        if shapes[order[0]] == (experts, 2 * inner, width):
            _check_parts(module, list(order))
            activation = probe.activation_of_experts(module, order, experts)
            return FusedExperts(order, activation, precision, Snapshot(module))
    raise Unfit("its weights are not (E, 2I, H) and (E, H, I)")


def _check_parts(module: nn.Module, weight_names: list[str]) -> None:
    if "forward" in vars(module):
        raise Unfit("it has a forward of its own")
    tensors: dict[str, Tensor] = {**dict(module.named_parameters()), **dict(module.named_buffers())}
    for path, part in module.named_modules():
        if path and (reason := interference(part)):
            raise Unfit(f"{path} {reason}")
        tensors.update((name, it) for name, it in vars(part).items() if torch.is_tensor(it))
    for name, tensor in tensors.items():
        if name not in weight_names:
            raise Unfit(f"it also holds {name}")
        check_weight(name, tensor)


def _arity(module: nn.Module) -> int:
    """How many arguments its `forward` requires."""
    parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
    return sum(it.default is it.empty and it.kind <= it.POSITIONAL_OR_KEYWORD for it in parameters)
