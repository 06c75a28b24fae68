"""Follows logits through casts, scales, a soft cap, slices and reshapes, into `cross_entropy`.

Each step is undone onto the tokens, which are far smaller. These rules serve eager code, where the
tokens are a tensor, and graphs, where they are a proxy.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..._blocks.arguments import FLOATING_TYPES, HALF_TYPES
from ..._blocks.loss import linear_cross_entropy
from ..._blocks.registration import composite

aten = torch.ops.aten

_CASTS = ("to", "type", "float", "double", "contiguous", "clone")
# Fewer logits cost less than the fused loss's launches. That also spares `generate`.
_LEAST_TOKENS, _LEAST_LOGITS = 256, 1 << 24


def is_worth_fusing(tokens: int, words: int, device: torch.device) -> bool:
    return device.type == "cpu" or (tokens >= _LEAST_TOKENS and tokens * words >= _LEAST_LOGITS)


@dataclass(frozen=True)
class Form:
    """`scale * linear(tokens)`, or with a cap, `cap * tanh(scale * linear(tokens))`."""

    tokens: Any
    weight: Any
    bias: Any
    product_dtype: torch.dtype
    axis: int = -1
    """Where the words are, counted from the end."""
    scale: float = 1.0
    cap: float | None = None

    def after(
        self, name: str, arguments: Sequence[Any], before: Tensor, result: Tensor
    ) -> "Form | None":
        """For `before.name(*arguments)`, or None if the loss can't follow that step."""
        form = self._moved(name.strip("_"), arguments, before, result)
        return form.detached() if form and result.is_leaf and not before.is_leaf else form

    def detached(self) -> "Form":
        """For logits from a step under `no_grad`. The loss itself may be outside it."""
        bias = None if self.bias is None else self.bias.detach()
        return replace(self, tokens=self.tokens.detach(), weight=self.weight.detach(), bias=bias)

    def _moved(
        self, name: str, arguments: Sequence[Any], before: Tensor, result: Tensor
    ) -> "Form | None":
        if result.device != before.device or result.dtype not in (
            before.dtype,
            *FLOATING_TYPES[2:],
        ):
            return None
        if name in _CASTS:
            return self
        if name == "tanh":
            return replace(self, cap=1.0) if self.cap is None else None
        if name in ("mul", "rmul", "div", "truediv"):
            return self._scaled(arguments, divides="div" in name)
        if self.axis != -1 or result.dim() < 2 or result.dtype != before.dtype:
            return None
        if name in ("transpose", "permute"):
            order = _order(name, arguments, result.dim())
            axis = order.index(len(order) - 1) - len(order)
            return replace(self, tokens=aten.permute.default(self.tokens, order), axis=axis)
        if result.shape[-1] != before.shape[-1]:
            return None
        if name == "getitem" and _spares_words(arguments[0], before.dim()):
            return replace(self, tokens=operator.getitem(self.tokens, arguments[0]))
        if name == "flatten" and len(arguments) == 2 and result.dim() < before.dim():
            joins_words = arguments[1] % before.dim() == before.dim() - 1
            flat = None if joins_words else aten.flatten.using_ints(self.tokens, *arguments)
            return None if flat is None else replace(self, tokens=flat)
        if name in ("view", "reshape") and arguments:
            shape = arguments[0] if isinstance(arguments[0], (tuple, list)) else arguments
            if len(shape) == result.dim():
                width = aten.sym_size.int(self.tokens, -1)
                return replace(self, tokens=aten.reshape.default(self.tokens, [*shape[:-1], width]))
        return None

    def loss(
        self, run: Callable[..., Any], target: Any, options: dict[str, Any], dtype: torch.dtype
    ) -> Any:
        """`run` is `loss_of_logits` or its op. `options` are `cross_entropy`'s keywords."""
        layer = self.tokens, self.weight, self.bias, self.product_dtype, self.axis
        weight, reduction = options.get("weight"), options.get("reduction", "mean")
        rest = options.get("ignore_index", -100), float(options.get("label_smoothing", 0.0))
        return run(*layer, self.scale, self.cap, target, weight, reduction, *rest, dtype)

    def takes(self, logits: Tensor, target: Any, options: dict[str, Any]) -> bool:
        """Whether `cross_entropy(logits, target, **options)` is a loss that we can fuse."""
        weight = options.get("weight")
        return (
            logits.dim() + self.axis == 1
            and isinstance(target, Tensor)
            and (target.dtype, target.device) == (torch.int64, logits.device)
            and target.shape == (logits.shape[0], *logits.shape[2:])
            and (weight is None or not weight.requires_grad)
            and options.get("size_average") is options.get("reduce") is None
            and type(options.get("label_smoothing", 0.0)) in (int, float)
        )

    def _scaled(self, arguments: Sequence[Any], divides: bool) -> "Form | None":
        if len(arguments) != 1 or type(arguments[0]) not in (int, float):
            return None
        if not 0 < arguments[0] < math.inf:
            return None
        factor = 1 / arguments[0] if divides else arguments[0]
        if self.cap is None:
            return replace(self, scale=self.scale * factor)
        return replace(self, cap=self.cap * factor)


def _order(name: str, arguments: Sequence[Any], rank: int) -> list[int]:
    if name == "permute":
        given = arguments[0] if isinstance(arguments[0], (tuple, list)) else arguments
        return [axis % rank for axis in given]
    order, (first, second) = list(range(rank)), arguments
    order[first], order[second] = order[second], order[first]
    return order


def _spares_words(index: Any, rank: int) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    if not all(it is ... or isinstance(it, slice) or type(it) is int for it in parts):
        return False
    reaches_words = len(parts) >= rank or any(it is ... for it in parts)
    last = parts[-1] if parts else ...
    is_whole = isinstance(last, slice) and last.start is last.stop is last.step is None
    return not reaches_words or last is ... or is_whole


def _loss_of_logits(
    tokens: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    product_dtype: torch.dtype,
    axis: int,
    scale: float,
    cap: float | None,
    target: Tensor,
    class_weights: Tensor | None,
    reduction: str,
    ignore_index: int,
    smoothing: float,
    dtype: torch.dtype,
) -> Tensor:
    factor = scale * (cap or 1.0)
    if not math.isclose(factor, 1, rel_tol=1e-12):  # Dividing by the cap may leave an ulp.
        tokens, bias = tokens * factor, None if bias is None else bias * factor
    with torch.autocast(tokens.device.type, product_dtype, enabled=product_dtype in HALF_TYPES):
        loss = linear_cross_entropy(
            tokens.movedim(axis, -1),
            weight,
            target,
            linear_bias=bias,
            weight=class_weights,
            reduction=reduction,
            ignore_index=ignore_index,
            label_smoothing=smoothing,
            softcap=cap,
        )
    return loss.to(dtype)


loss_of_logits = composite(_loss_of_logits)
