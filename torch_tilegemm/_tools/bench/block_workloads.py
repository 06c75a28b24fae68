"""For each block: its inputs, the same in eager PyTorch, and its bare products."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, grouped_mm, linear, silu

from ..._blocks import gated_mlp, linear_cross_entropy, mixture_of_experts

Step = Callable[[], None]


class Workload(NamedTuple):
    sizes: tuple[str, ...]
    ours: Callable[..., Tensor]
    eager: Callable[..., Tensor]
    arguments: Callable[..., list[Tensor]]
    """Takes the sizes, and gives float32."""
    floor: Callable[..., Step]
    """Takes the arguments."""


def _weight(*shape: int) -> Tensor:
    return torch.randn(shape).mul_(shape[-1] ** -0.5)


def _random(like: Tensor, *shape: int) -> Tensor:
    """Never zeros: a card multiplies those faster, as they draw less power."""
    return like.new_empty(shape).normal_()


def _linear_products(x: Tensor, weight: Tensor, gradient: Tensor) -> None:
    torch.mm(x, weight.T)
    torch.mm(gradient, weight)
    torch.mm(gradient.T, x)


def _mlp_arguments(tokens: int, width: int, inner: int) -> list[Tensor]:
    gate, up, down = _weight(inner, width), _weight(inner, width), _weight(width, inner)
    return [torch.randn(tokens, width), gate, up, down]


def _eager_mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return linear(silu(linear(x, gate)) * linear(x, up), down)


def _mlp_floor(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Step:
    hidden = _random(x, len(x), len(gate))

    def step() -> None:
        _linear_products(x, gate, hidden)
        _linear_products(x, up, hidden)
        _linear_products(hidden, down, x)

    return step


def _loss_arguments(tokens: int, width: int, words: int) -> list[Tensor]:
    return [torch.randn(tokens, width), _weight(words, width), torch.randint(words, (tokens,))]


def _eager_loss(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return cross_entropy(linear(x, weight).float(), target)


def _loss_floor(x: Tensor, weight: Tensor, _: Tensor) -> Step:
    """With a padded vocabulary, since the vendor is several times slower on an odd one."""
    padded = _random(x, len(weight) + -len(weight) % 64, weight.shape[1])
    gradient = _random(x, len(x), len(padded))
    return lambda: _linear_products(x, padded, gradient)


def _experts_arguments(tokens: int, width: int, inner: int, experts: int, k: int) -> list[Tensor]:
    shares, index = torch.randn(tokens, experts).topk(k)
    weights = _weight(experts, 2 * inner, width), _weight(experts, width, inner)
    return [torch.randn(tokens, width), *weights, index, shares.softmax(-1)]


def _sorted(index: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    keys, order = index.flatten().sort()
    numbers = torch.arange(experts, device=index.device)
    return order, torch.searchsorted(keys, numbers, right=True, out_int32=True)


def _eager_experts(
    x: Tensor, gate_up: Tensor, down: Tensor, index: Tensor, shares: Tensor
) -> Tensor:
    order, ends = _sorted(index, len(down))
    gate, up = grouped_mm(x[order // index.shape[1]], gate_up.mT, offs=ends).chunk(2, -1)
    results = grouped_mm(silu(gate) * up, down.mT, offs=ends)[order.argsort()]
    return torch.sum(results.unflatten(0, index.shape) * shares[..., None], 1)


def _experts_floor(x: Tensor, gate_up: Tensor, down: Tensor, index: Tensor, _: Any) -> Step:
    ends = _sorted(index, len(down))[1]
    widths = x.shape[1], gate_up.shape[1], down.shape[2]
    rows, both, hidden = (_random(x, index.numel(), width) for width in widths)

    def step() -> None:
        for input, weight, gradient in ((rows, gate_up, both), (hidden, down, rows)):
            grouped_mm(input, weight.mT, offs=ends)
            grouped_mm(gradient, weight, offs=ends)
            grouped_mm(gradient.T, input, offs=ends)

    return step


WORKLOADS = {
    "mlp": Workload(("T", "H", "I"), gated_mlp, _eager_mlp, _mlp_arguments, _mlp_floor),
    "loss": Workload(
        ("T", "H", "V"), linear_cross_entropy, _eager_loss, _loss_arguments, _loss_floor
    ),
    "experts": Workload(
        ("T", "H", "I", "E", "k"),
        mixture_of_experts,
        _eager_experts,
        _experts_arguments,
        _experts_floor,
    ),
}
