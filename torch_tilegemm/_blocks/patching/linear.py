"""Runs the linear layers outside the blocks at another precision."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from ...nn import _linear
from .conditions import LINEAR_TYPES, can_multiply, is_ordinary_call
from .head import output_layer
from .override import Method, Override, stock_type


@dataclass(frozen=True)
class Rounded(Override):
    precision: str

    def forward(self, module: Any, stock: Method, /, *args: Any, **kwargs: Any) -> Any:
        weight, bias = module.weight, module.bias
        if len(args) == 1 and not kwargs and is_ordinary_call() and can_multiply(args[0], [weight]):
            return _linear(args[0], weight, bias, None, self.precision)
        return stock(module, *args, **kwargs)


def find(
    model: nn.Module, in_blocks: Collection[nn.Module]
) -> Iterator[tuple[str, nn.Module, str | None]]:
    """Each linear layer with its name, and the reason, if any, why it must stay as it is."""
    outputs, routers = _output_layers(model), set(_routers(model))
    for name, layer in model.named_modules():
        if not isinstance(layer, nn.Linear) or layer in in_blocks:
            continue
        kind = stock_type(layer)
        if layer in outputs:
            yield name, layer, "it is the output layer"
        elif layer in routers or "router" in name:
            yield name, layer, "it is a router"
        elif kind not in LINEAR_TYPES:
            yield name, layer, f"it is a {kind.__module__}.{kind.__name__}"
        else:
            yield name, layer, "it has a forward of its own" if "forward" in vars(layer) else None


def _output_layers(model: nn.Module) -> set[nn.Module]:
    """Where the model names none, its last linear layer, unless that is in a stack of layers."""
    named = [it for it in map(output_layer, model.modules()) if isinstance(it, nn.Module)]
    if named:
        return {part for layer in named for part in layer.modules()}
    layers: list[nn.Module] = [it for it in model.modules() if isinstance(it, nn.Linear)]
    stacks = [it for it in model.modules() if isinstance(it, nn.ModuleList)]
    return set(layers[-1:]) - {model} - {part for stack in stacks for part in stack.modules()}


def _routers(model: nn.Module) -> Iterator[nn.Module]:
    """The layers beside a bank of experts that have one output for each."""
    for parent in model.modules():
        for bank in parent.children():
            counts = {len(it) for it in bank.parameters(recurse=False) if it.dim() == 3}
            counts |= {len(bank)} if isinstance(bank, nn.ModuleList) else set()
            for sibling in (it for it in parent.children() if counts and it is not bank):
                layers = (it for it in sibling.modules() if isinstance(it, nn.Linear))
                yield from (it for it in layers if it.out_features in counts)
