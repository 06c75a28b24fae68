"""A bank of gated MLPs on grouped products. Only gate and up are kept for backward."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._ops.operands import autocast, wide_type
from .._ops.quantized_weight import on_lines
from .._ops.terms import Right
from . import gating
from .arguments import FLOATING_TYPES, INDEX_TYPES, check_operands, check_shape, check_tensor
from .products import products_for
from .registration import (
    allocate_if,
    apply,
    composite,
    needed,
    only_needed,
    opaque,
    refuse_second_derivative,
    save,
    saved,
)
from .tokens import Routes, route


def mixture_of_experts(
    input: Tensor,
    gate_up_weight: Right,
    down_weight: Right,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    *,
    activation: gating.Activation = "silu",
    precision: str | None = None,
) -> Tensor:
    """For each token, the weighted sum of its experts' gated MLPs.

    Args:
        input: `(T, H)`.
        gate_up_weight: `(E, 2 * I, H)`, gate first. Either weight may be a `QuantizedWeight`.
        down_weight: `(E, H, I)`.
        top_k_index: `(T, k)`, int32 or int64. An index outside `range(E)` contributes nothing.
        top_k_weights: `(T, k)`, of any floating type.
        activation: One of `gemm`'s names, or an elementwise function of one tensor.
        precision: As in `gemm`.
    """
    dtype = check_operands(input, gate_up_weight=gate_up_weight, down_weight=down_weight)
    check_tensor("top_k_index", top_k_index, INDEX_TYPES, input)
    check_tensor("top_k_weights", top_k_weights, FLOATING_TYPES, input)
    check_shape("input", input, "T", "H")
    check_shape("down_weight", down_weight, "E", input.shape[1], "I")
    experts, width, inner = down_weight.shape
    check_shape("gate_up_weight", gate_up_weight, experts, 2 * inner, width)
    check_shape("top_k_index", top_k_index, input.shape[0], "k")
    check_shape("top_k_weights", top_k_weights, *top_k_index.shape)
    operands: Any = input, gate_up_weight, down_weight
    x, gate_up, down = map(autocast, operands)
    shares = top_k_weights.to(wide_type(dtype))
    return _experts(x, gate_up, down, shares, top_k_index, gating.describe(activation), precision)


@composite
def _experts(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    shares: Tensor,
    index: Tensor,
    activation: str,
    precision: str | None,
) -> Tensor:
    keeps = any(needed(x, gate_up, down, shares))
    output: Tensor = apply(_Experts, x, gate_up, down, shares, index, activation, precision, keeps)
    return output


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *operands, _, ctx.activation, ctx.precision, _ = arguments
        output, kept, *routes = _experts_forward(*arguments)
        save(ctx, kept, *operands, *routes)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("mixture_of_experts")
        kept, x, gate_up, down, shares, *routes = saved(ctx)
        needs = ctx.needs_input_grad[:4]
        d_kept, *late = _experts_down_backward(
            gradient, kept, down, shares, routes, ctx.activation, ctx.precision, needs[2:]
        )
        del kept
        ctx.maybe_clear_saved_tensors()  # Memory peaks in the second half.
        early = _experts_up_backward(d_kept, x, gate_up, routes, ctx.precision, needs[:2])
        return *only_needed([*early, *late], needs), None, None, None, None


def _allocate_forward(x: Tensor, gate_up: Tensor, down: Tensor, shares: Tensor, *rest: Any) -> Any:
    rows, keeps = shares.numel(), rest[-1]
    return (
        x.new_empty(x.shape),
        allocate_if(keeps, x, (rows, gate_up.shape[1])),
        x.new_empty(rows, dtype=torch.int64),
        x.new_empty(shares.shape, dtype=torch.int64),
        x.new_empty(down.shape[0], dtype=torch.int32),
    )


def _count_forward(x: Tensor, gate_up: Tensor, down: Tensor, shares: Tensor, *_: Any) -> int:
    return 3 * shares.numel() * down.shape[1] * down.shape[2]


@opaque(_allocate_forward, _count_forward)
def _experts_forward(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    shares: Tensor,
    index: Tensor,
    activation: str,
    precision: str | None,
    keeps: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns the result, gate's and up's values side by side, and the routes."""
    experts, width, inner = down.shape
    products = products_for(x.device, x.dtype, index.numel(), inner, width, precision, experts)
    routes = route(index, experts)
    hidden = x.new_empty(index.numel(), inner)
    kept = allocate_if(keeps, x, (index.numel(), 2 * inner))
    products.run_into(
        [hidden, *kept.tensor_split(2, -1)] if keeps else [hidden],
        routes.spread(x),
        [
            on_lines(gate_up, lambda it: it[:, :inner]).mT,
            on_lines(gate_up, lambda it: it[:, inner:]).mT,
        ],
        gating.forward(activation, keeps),
        shares.take(routes.choices)[:, None],
        ends=routes.ends,
    )
    results = products.grouped(hidden, down.mT, routes.ends)
    return routes.collect(results, products.by_vendor), kept, *routes


def _allocate_down(gradient: Tensor, kept: Tensor, down: Tensor, shares: Tensor, *rest: Any) -> Any:
    needs_down, needs_shares = rest[-1]
    return (
        kept.new_empty(kept.shape),
        allocate_if(needs_down, kept, down.shape),
        allocate_if(needs_shares, shares, shares.shape),
    )


def _count_down(gradient: Tensor, kept: Tensor, down: Tensor, *rest: Any) -> int:
    return int((1 + rest[-1][0]) * kept.shape[0] * down.shape[1] * down.shape[2])


@opaque(_allocate_down, _count_down)
def _experts_down_backward(
    gradient: Tensor,
    kept: Tensor,
    down: Tensor,
    shares: Tensor,
    route_tensors: Sequence[Tensor],
    activation: str,
    precision: str | None,
    needs: Sequence[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of `kept`, `down` and `shares`."""
    routes = Routes(*route_tensors)
    needs_down, needs_shares = needs
    experts, width, inner = down.shape
    products = products_for(kept.device, kept.dtype, len(kept), inner, width, precision, experts)
    spread = routes.spread(gradient)
    d_kept = kept.new_empty(kept.shape)
    d_shares = shares.new_zeros(kept.shape[0])
    hidden = allocate_if(needs_down, kept, (kept.shape[0], inner))
    wanted = (True, True, needs_shares, needs_down)
    products.run_into(
        list(itertools.compress([*d_kept.tensor_split(2, -1), d_shares, hidden], wanted)),
        spread,
        down,
        gating.backward(activation, wanted),
        *kept.tensor_split(2, -1),
        shares.take(routes.choices)[:, None],
        ends=routes.ends,
    )
    if needs_shares and products.by_vendor:  # For the choices of no expert.
        d_shares.masked_fill_(torch.arange(len(kept), device=kept.device) >= routes.ends[-1], 0)
    return (
        d_kept,
        products.grouped(spread.T, hidden, routes.ends) if needs_down else kept.new_empty(0),
        d_shares.take(routes.rows) if needs_shares else shares.new_empty(0),
    )


def _allocate_up(d_kept: Tensor, x: Tensor, gate_up: Tensor, *rest: Any) -> Any:
    needs_x, needs_gate_up = rest[-1]
    return allocate_if(needs_x, x, x.shape), allocate_if(needs_gate_up, x, gate_up.shape)


def _count_up(d_kept: Tensor, x: Tensor, *rest: Any) -> int:
    return int(sum(rest[-1]) * d_kept.numel() * x.shape[1])


@opaque(_allocate_up, _count_up)
def _experts_up_backward(
    d_kept: Tensor,
    x: Tensor,
    gate_up: Tensor,
    route_tensors: Sequence[Tensor],
    precision: str | None,
    needs: Sequence[bool],
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of `x` and `gate_up`. Spreading `x` again saves keeping it k times."""
    routes = Routes(*route_tensors)
    needs_x, needs_gate_up = needs
    experts, both, width = gate_up.shape
    products = products_for(x.device, x.dtype, len(d_kept), both // 2, width, precision, experts)
    x_gradient, gate_up_gradient = x.new_empty(0), x.new_empty(0)
    if needs_x:
        x_gradient = routes.collect(
            products.grouped(d_kept, gate_up, routes.ends), products.by_vendor
        )
    if needs_gate_up:
        gate_up_gradient = products.grouped(d_kept.T, routes.spread(x), routes.ends)
    return x_gradient, gate_up_gradient
