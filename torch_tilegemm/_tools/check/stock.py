"""What each block stands for, in stock PyTorch, for any type and size."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...reference import TRANSFORMS


def gated_mlp(
    input: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    activation: str | Callable[[Tensor], Tensor] = "silu",
) -> Tensor:
    function = TRANSFORMS[activation] if isinstance(activation, str) else activation
    gate, up = functional.linear(input, gate_weight), functional.linear(input, up_weight)
    return functional.linear(function(gate) * up, down_weight)


def mixture_of_experts(
    input: Tensor,
    gate_up_weight: Tensor,
    down_weight: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    **options: Any,
) -> Tensor:
    parts = []
    for expert, (gate_up, down) in enumerate(zip(gate_up_weight, down_weight, strict=True)):
        shares = (top_k_weights * (top_k_index == expert)).sum(-1, keepdim=True)
        gate, up = gate_up.tensor_split(2)
        output = gated_mlp(input, gate, up, down, **options)
        parts.append((output * shares).to(output.dtype))
    return torch.stack(parts).sum(0, dtype=parts[0].dtype)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    linear_bias: Tensor | None = None,
    softcap: float | None = None,
    z_loss: float = 0,
    **options: Any,
) -> Tensor:
    logits = functional.linear(input, linear_weight, linear_bias)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    logits, labels = logits.unsqueeze(0).flatten(0, -2), target.flatten().long()
    if (weight := options.get("weight")) is not None:
        options["weight"] = weight.to(logits.dtype)
    loss = functional.cross_entropy(logits, labels, **options)
    counted = labels != options.get("ignore_index", -100)
    extra: Tensor = z_loss * logits.logsumexp(-1).square() * counted if z_loss else counted * 0
    reduction = options.get("reduction", "mean")
    if reduction == "none":
        return (loss + extra).view(target.shape)
    divisor = counted.sum() if weight is None else options["weight"][labels[counted]].sum()
    return loss + extra.sum() / (divisor.clamp(min=1e-30) if reduction == "mean" else 1)
