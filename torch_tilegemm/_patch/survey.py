"""Finds the parts of a model by its structure. No choice here changes what the model computes."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import nn

from .conditions import is_plain_linear
from .override import stock_type

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def repeated_layers(module: nn.Module, name: str = "") -> list[tuple[str, list[nn.Module]]]:
    """The outermost ones, in groups that can share their compiled code."""
    groups: dict[Any, list[nn.Module]] = defaultdict(list)
    for child in module.children() if isinstance(module, _CONTAINERS) else ():
        is_layer = any(child.children()) or not type(child).__module__.startswith("torch.")
        shapes = tuple(it.shape for it in child.parameters())
        if is_layer and shapes and not isinstance(child, _CONTAINERS[:2]):
            groups[stock_type(child), shapes].append(child)
    repeated = {kind for (kind, _), copies in groups.items() if len(copies) > 1}
    prefix = f"{name}." * bool(name)
    found = [(f"{prefix}*", copies) for (kind, _), copies in groups.items() if kind in repeated]
    taken = {layer for _, copies in found for layer in copies}
    for own_name, child in module.named_children():
        found += [] if child in taken else repeated_layers(child, prefix + own_name)
    return found


def output_layers(model: nn.Module) -> list[str]:
    """Where the model names none, its last linear layer, unless that is in a stack of layers."""
    names = {module: name for name, module in model.named_modules()}
    named = [names[it] for it in map(_named_output_layer, names) if it in names]
    if named:
        return list(dict.fromkeys(named))
    stacks: list[nn.Module] = [it for it in names if isinstance(it, nn.ModuleList)]
    stacks += [layer for _, copies in repeated_layers(model) for layer in copies]
    stacked = {model, *(part for stack in stacks for part in stack.modules())}
    last = [it for it in names if isinstance(it, nn.Linear)][-1:]
    return [names[it] for it in last if it not in stacked]


def copies_in(wrapper: nn.Module) -> list[nn.Module]:
    """Of one linear layer, if it holds nothing else, as for PEFT's `modules_to_save`."""
    owners = [it for it in wrapper.modules() if any(True for _ in it.parameters(recurse=False))]
    are_alike = all(map(is_plain_linear, owners)) and len({it.out_features for it in owners}) == 1
    return owners if are_alike and len(owners) > 1 else []


def _named_output_layer(module: nn.Module) -> Any:
    getter = getattr(module, "get_output_embeddings", None)
    return getter() if getter else getattr(module, "lm_head", None)


def linear_layers(model: nn.Module) -> Iterator[tuple[str, nn.Module, str | None]]:
    """Each with its name, and the reason, if any, why it must keep its precision."""
    outputs = {it for name in output_layers(model) for it in model.get_submodule(name).modules()}
    routers = set(_routers(model))
    for name, layer in model.named_modules():
        if not isinstance(layer, nn.Linear):
            continue
        kind = stock_type(layer)
        if layer in outputs:
            yield name, layer, "it is the output layer"
        elif layer in routers or "router" in name:
            yield name, layer, "it is a router"
        elif not is_plain_linear(layer):
            yield name, layer, f"it is a {kind.__module__}.{kind.__name__}"
        else:
            yield name, layer, "it has a forward of its own" if "forward" in vars(layer) else None


def _routers(model: nn.Module) -> Iterator[nn.Module]:
    """The layers beside a bank of experts that have one output for each."""
    for parent in model.modules():
        for bank in parent.children():
            counts = {len(it) for it in bank.parameters(recurse=False) if it.dim() == 3}
            counts |= {len(bank)} if isinstance(bank, nn.ModuleList) else set()
            for sibling in (it for it in parent.children() if counts and it is not bank):
                layers = (it for it in sibling.modules() if isinstance(it, nn.Linear))
                yield from (it for it in layers if it.out_features in counts)
