"""Each token's loss, from three numbers per token. Backward computes the logits again."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._ops.operands import wide_type
from ..registration import (
    allocate_if,
    apply,
    only_needed,
    opaque,
    refuse_second_derivative,
    save,
    saved,
)
from .logits import OutputLayer, gradients_from_all, padded_count, row_length, sizes_of, through_cap


def token_losses(
    layer: tuple[Any, ...],
    counts: Tensor,
    shares: Tensor,
    class_weights: Tensor | None,
    smoothing: float,
    z_loss: float,
) -> Tensor:
    """`layer` holds the arguments of an `OutputLayer`."""
    label_logits, others, weighted = apply(_Statistics, *layer, class_weights, smoothing > 0)
    surprise = torch.logaddexp(others - label_logits, others.new_zeros(()))
    losses: Tensor = shares * (1 - smoothing) * surprise
    if smoothing or z_loss:
        logsumexp = torch.logaddexp(others, label_logits)
        losses = losses + counts * z_loss * logsumexp.square()
    if smoothing:
        words = layer[1].shape[0]
        total_weight = words if class_weights is None else class_weights.sum()
        losses = losses + counts * (smoothing / words) * (total_weight * logsumexp - weighted)
    return losses.masked_fill(counts == 0, 0)


class _Statistics(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
        *tensors, ctx.dtype, ctx.softcap, class_weights, ctx.smooths = arguments
        statistics = _logit_statistics(*arguments)
        save(ctx, *tensors, class_weights, statistics[1])
        return statistics

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("linear_cross_entropy")
        *tensors, class_weights, others = saved(ctx)
        needs = ctx.needs_input_grad[:3]
        arguments = (*tensors, ctx.dtype, ctx.softcap, class_weights, ctx.smooths)
        arguments += (others, gradients, needs)
        return *only_needed(_logit_statistics_backward(*arguments), needs), *[None] * 5


def _allocate(x: Tensor, weight: Tensor, bias: Any, labels: Any, dtype: Any, *rest: Any) -> Any:
    wanted = (True, True, rest[-1])
    return tuple(allocate_if(it, x, x.shape[:1], wide_type(dtype)) for it in wanted)


@opaque(_allocate, lambda x, weight, *_: x.shape[0] * weight.numel())
def _logit_statistics(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    dtype: torch.dtype,
    softcap: float | None,
    class_weights: Tensor | None,
    smooths: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The label's logit, the logsumexp of the others, and for smoothing the weighted sum of all."""

    def statistics(logits: Tensor, is_apart: Tensor, weights: Any) -> tuple[Tensor, ...]:
        others = logits.masked_fill(is_apart, -math.inf).logsumexp(-1)
        return (others, (logits * weights).sum(-1)) if smooths else (others,)

    layer = OutputLayer(x, weight, bias, labels, dtype, softcap, stores=False)
    _, others, weighted = _allocate(x, weight, bias, labels, dtype, smooths)
    outputs = [others, weighted] if smooths else [others]
    weights = 1.0 if class_weights is None else layer.padded(class_weights)
    if (
        layer.products.by_vendor
    ):  # In backward's chunks, so that both passes round the logits alike.
        for tokens, stored in layer.chunks():
            layer.store_product(stored, tokens)
            layer.run([it[tokens] for it in outputs], tokens, statistics, weights, product=stored)
    else:
        layer.run(outputs, slice(None), statistics, weights)
    return layer.label_logits(), others, weighted


def _allocate_backward(x: Tensor, weight: Tensor, *rest: Any) -> Any:
    needs, wide = rest[-1], wide_type(rest[2])
    of_x, of_weight = (allocate_if(needs[i], it, it.shape) for i, it in enumerate((x, weight)))
    return of_x, of_weight, allocate_if(needs[2], x, weight.shape[:1], wide)


def _count_backward(x: Tensor, weight: Tensor, *rest: Any) -> int:
    return int((1 + sum(rest[-1][:2])) * x.shape[0] * weight.numel())


@opaque(_allocate_backward, _count_backward)
def _logit_statistics_backward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    dtype: torch.dtype,
    softcap: float | None,
    class_weights: Tensor | None,
    smooths: bool,
    others: Tensor,
    gradients: Sequence[Tensor],
    needs: Sequence[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    def logits_gradient(
        logits: Tensor, is_apart: Tensor, weights: Any, others: Tensor, *seeds: Tensor
    ) -> Tensor:
        gradient = torch.where(is_apart, seeds[0], seeds[1] * torch.exp(logits - others))
        return through_cap(gradient + seeds[2] * weights if smooths else gradient, logits, softcap)

    layer = OutputLayer(x, weight, bias, labels, dtype, softcap, stores=True)
    *sum_sizes, logits_size = sizes_of(x, weight, dtype, needs)
    is_whole = needs[1] and logits_size < sum(sum_sizes)
    whole = layer.x.new_empty(len(x), row_length(len(weight))) if is_whole else None
    # Summing the chunks in 16 bits would show in a loss curve.
    padded_shape = padded_count(len(weight)), x.shape[1]
    of_x = allocate_if(needs[0] and not is_whole, x, x.shape)
    of_weight = allocate_if(needs[1] and not is_whole, x, padded_shape, layer.wide)
    of_bias = allocate_if(needs[2], x, weight.shape[:1], layer.wide)
    others = others.masked_fill(others == -math.inf, 0)  # Where only the label is possible.
    per_token = [others, *(gradients if smooths else gradients[:2])]
    weights = 1.0 if class_weights is None else layer.padded(class_weights)
    for tokens, stored in layer.chunks(whole):
        inputs = (it[tokens, None] for it in per_token)
        layer.run([stored], tokens, logits_gradient, weights, *inputs)
        layer.add_gradients((of_x, of_weight, of_bias), tokens, stored)
    del layer, stored, weights
    if whole is not None:
        return *gradients_from_all(whole, x, weight, None, needs), of_bias
    of_weight = (
        of_weight[: len(weight)].to(weight.dtype) if needs[1] else allocate_if(False, weight, ())
    )
    return of_x, of_weight, of_bias
