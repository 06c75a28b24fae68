"""A gated MLP in products and nothing else. Only gate and up are kept for backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._ops import float8
from .._ops.operands import PLAIN_CLASSES, as_rows, autocast, with_batch_of
from .._ops.terms import Right
from .._routing import is_batch_invariant
from . import gating
from .arguments import FLOATING_TYPES, check_operands, check_shape
from .mlp_float8 import Float8Mlp
from .products import Products, products_for
from .registration import (
    allocate_if,
    apply,
    composite,
    only_needed,
    opaque,
    refuse_second_derivative,
    save,
    saved,
)


def gated_mlp(
    input: Tensor,
    gate_weight: Right,
    up_weight: Right,
    down_weight: Right,
    *,
    activation: gating.Activation = "silu",
    precision: str | None = None,
) -> Tensor:
    """`linear(activation(linear(input, gate_weight)) * linear(input, up_weight), down_weight)`.

    Args:
        input: `(..., H)`.
        gate_weight: `(I, H)`. Any of the three may be a `QuantizedWeight`.
        up_weight: `(I, H)`.
        down_weight: `(O, I)`. The result is `(..., O)`.
        activation: One of `gemm`'s names, or an elementwise function of one tensor.
        precision: As in `gemm`.
    """
    if not _are_usual(input, gate_weight, up_weight, down_weight):
        weights = {"gate_weight": gate_weight, "up_weight": up_weight, "down_weight": down_weight}
        check_operands(input, **weights)
        check_shape("gate_weight", gate_weight, "I", input.shape[-1])
        check_shape("up_weight", up_weight, *gate_weight.shape)
        check_shape("down_weight", down_weight, "O", gate_weight.shape[0])
    operands: Any = as_rows(input), gate_weight, up_weight, down_weight
    x, gate, up, down = map(autocast, operands)
    output = _gated_mlp(x, gate, up, down, gating.describe(activation), precision)
    return with_batch_of(input, output)


def _are_usual(x: Any, gate: Any, up: Any, down: Any) -> bool:
    """Such operands pass the checks, which would cost the host as much as a product."""
    if not (type(x) is Tensor and type(gate) is type(up) is type(down) in PLAIN_CLASSES):
        return False
    return bool(
        x.dtype == gate.dtype == up.dtype == down.dtype in FLOATING_TYPES
        and x.device == gate.device == up.device == down.device
        and x.layout == gate.layout == up.layout == down.layout == torch.strided
        and not x.is_nested
        and down.ndim == 2 <= x.ndim
        and gate.shape == up.shape == (down.shape[1], x.shape[-1])
    )


@composite
def _gated_mlp(
    x: Tensor, gate: Tensor, up: Tensor, down: Tensor, activation: str, precision: str | None
) -> Tensor:
    trains = x.requires_grad or gate.requires_grad or up.requires_grad or down.requires_grad
    keeps = trains and torch.is_grad_enabled()
    output: Tensor = apply(_GatedMlp, x, gate, up, down, activation, precision, keeps)
    return output


class _GatedMlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *operands, ctx.activation, ctx.precision, _ = arguments
        output, kept = _gated_mlp_forward(*arguments)
        save(ctx, kept, *operands)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("gated_mlp")
        needs = ctx.needs_input_grad[:4]
        arguments = (*saved(ctx), ctx.activation, ctx.precision, needs)
        gradients = _gated_mlp_backward(gradient, *arguments)
        return *only_needed(gradients, needs), None, None, None


def _narrow_type(
    precision: str | None, products: Products, x: Tensor, gate: Tensor, *weights: Tensor
) -> torch.dtype | None:
    """The float8 type, if that was asked for and pays."""
    are_tensors = all(isinstance(it, Tensor) for it in (gate, *weights))
    if precision != "float8" or not products.are_right or not are_tensors:
        return None
    return float8.planned_float8(len(x), *gate.shape, x.dtype, x.device, is_batch_invariant())


def _allocate_forward(x: Tensor, gate: Tensor, up: Tensor, down: Tensor, *rest: Any) -> Any:
    tokens, keeps = x.shape[0], rest[-1]
    return x.new_empty(tokens, down.shape[0]), allocate_if(keeps, x, (2, tokens, gate.shape[0]))


def _count_forward(x: Tensor, gate: Tensor, up: Tensor, down: Tensor, *_: Any) -> int:
    return x.shape[0] * (gate.numel() + up.numel() + down.numel())


@opaque(_allocate_forward, _count_forward)
def _gated_mlp_forward(
    x: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    activation: str,
    precision: str | None,
    keeps: bool,
) -> tuple[Tensor, Tensor]:
    """Returns the result, and gate's and up's values."""
    tokens, (inner, width) = x.shape[0], gate.shape
    products = products_for(x.device, x.dtype, tokens, inner, width, precision)
    kept = allocate_if(keeps, x, (2, tokens, inner))
    if precision and (narrow := _narrow_type(precision, products, x, gate, up, down)):
        return Float8Mlp(x, gate, up, down, activation, narrow).forward(kept), kept

    hidden = x.new_empty(tokens, inner)
    outputs = (hidden, kept[0], kept[1]) if keeps else (hidden,)
    products.run_into(outputs, x, (gate.T, up.T), gating.forward(activation, keeps), 1.0)
    return products.multiply(hidden, down.T), kept


def _allocate_backward(gradient: Tensor, kept: Tensor, *rest: Any) -> Any:
    operands, needs = rest[:4], rest[-1]
    pairs = zip(operands, needs, strict=True)
    return tuple(allocate_if(need, operands[0], it.shape) for it, need in pairs)


def _count_backward(gradient: Tensor, kept: Tensor, x: Tensor, gate: Tensor, *rest: Any) -> int:
    down, needs = rest[1], rest[-1]
    return int(
        x.shape[0] * ((needs[0] + sum(needs[:3])) * gate.numel() + (1 + needs[3]) * down.numel())
    )


@opaque(_allocate_backward, _count_backward)
def _gated_mlp_backward(
    gradient: Tensor,
    kept: Tensor,
    x: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    activation: str,
    precision: str | None,
    needs: Sequence[bool],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    inner, width = gate.shape
    products = products_for(x.device, x.dtype, x.shape[0], inner, width, precision)
    if precision and (narrow := _narrow_type(precision, products, x, gate, up, down)):
        return Float8Mlp(x, gate, up, down, activation, narrow).backward(gradient, kept, needs)

    needs_x, needs_gate, needs_up, needs_down = needs

    def product_if(is_needed: bool, a: Tensor, b: Tensor) -> Tensor:
        return products.multiply(a.T, b, True) if is_needed else x.new_empty(0)

    epilogue = gating.backward(activation, (True, True, False, needs_down))
    of_gate, of_up = kept[0], kept[1]
    outputs = [torch.empty_like(of_gate) for _ in range(2 + needs_down)]
    products.run_into(outputs, gradient, down, epilogue, of_gate, of_up, 1.0)
    d_gate, d_up = outputs[:2]
    down_gradient = product_if(needs_down, gradient, outputs.pop())
    return (
        products.add_two(d_gate, gate, d_up, up) if needs_x else x.new_empty(0),
        product_if(needs_gate, d_gate, x),
        product_if(needs_up, d_up, x),
        down_gradient,
    )
