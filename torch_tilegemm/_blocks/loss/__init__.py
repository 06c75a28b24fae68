"""The output layer and cross-entropy as one block.

    one_pass.py  three products: the logits' gradient is taken in forward, where that is safe
    two_pass.py  four products: backward computes the logits again
    logits.py    what they share

Both treat the label's logit apart from the others. For a confident token its gradient, softmax - 1,
is then the sum of the others' probabilities, and nothing cancels.
"""

import math

import torch
from torch import Tensor

from ..._ops.operands import as_rows, wide_type
from ..._ops.terms import Right
from ..arguments import FLOATING_TYPES, INDEX_TYPES, check_operands, check_shape, check_tensor
from ..registration import apply, composite, needed
from . import one_pass, two_pass

_REDUCTIONS = ("mean", "sum", "none")


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Right,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    """`cross_entropy(linear(input, linear_weight, linear_bias), target)`, without all the logits.

    The result is float32, or float64 for float64 operands.

    Args:
        input: `(..., H)`.
        linear_weight: `(V, H)`. It may be a `QuantizedWeight`.
        target: `(...)` class indices, int32 or int64. One that is out of range gives NaN.
        linear_bias: `(V,)`, of any floating type.
        weight: `(V,)` class weights, of any floating type. They get no gradient.
        reduction: "mean", "sum" or "none", as in `torch.nn.functional.cross_entropy`.
        ignore_index: Tokens with this target do not count.
        label_smoothing: From 0 to 1.
        softcap: If given, the logits first become `softcap * tanh(logits / softcap)`.
        z_loss: This times the squared logsumexp is added to each counted token's loss.
    """
    dtype = check_operands(input, linear_weight=linear_weight)
    check_shape("linear_weight", linear_weight, "V", input.shape[-1])
    if linear_weight.shape[0] == 0:
        raise ValueError("linear_weight has no rows, but must have one for each class")
    check_tensor("target", target, INDEX_TYPES, input)
    check_shape("target", target, *input.shape[:-1])
    for name, vector in (("linear_bias", linear_bias), ("weight", weight)):
        if vector is not None:
            check_tensor(name, vector, FLOATING_TYPES, input)
            check_shape(name, vector, linear_weight.shape[0])
    if needed(weight)[0]:
        raise ValueError("weight requires a gradient, but class weights get none: detach it")
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduction is {reduction!r}, but must be one of {_REDUCTIONS}")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing is {label_smoothing}, but must be from 0 to 1")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap is {softcap}, but must be None, or positive and finite")
    if not 0 <= z_loss < math.inf:
        raise ValueError(f"z_loss is {z_loss}, but must be finite and not negative")
    loss = _linear_cross_entropy(
        as_rows(input),
        linear_weight,  # type: ignore[arg-type]
        None if linear_bias is None else linear_bias.to(wide_type(dtype)),
        target.flatten().long(),
        None if weight is None else weight.to(wide_type(dtype)),
        dtype,
        reduction,
        ignore_index,
        label_smoothing,
        softcap,
        z_loss,
    )
    return loss.view(target.shape) if reduction == "none" else loss


@composite
def _linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    class_weights: Tensor | None,
    dtype: torch.dtype,
    reduction: str,
    ignore_index: int,
    smoothing: float,
    softcap: float | None,
    z_loss: float,
) -> Tensor:
    labels = target.clamp(0, weight.shape[0] - 1)
    # 1 for a token that counts, 0 for one that does not, and NaN for a target out of range.
    counts = torch.where(labels == target, 1.0, math.nan).to(wide_type(dtype))
    counts = counts.masked_fill(target == ignore_index, 0)
    shares = counts if class_weights is None else counts * class_weights[labels]
    layer = (x, weight, bias, labels, dtype, softcap)

    # One pass needs one seed for all tokens, and a gradient that is a multiple of the softmax. It
    # also needs float32's range, since it knows neither the sums nor the loss scale in time.
    suits_one_pass = reduction != "none" and smoothing == 0 and dtype != torch.float16
    if suits_one_pass and any(needed(x, weight, bias)):
        total: Tensor = apply(one_pass.SummedLoss, *layer, counts, shares, z_loss)
    else:
        losses = two_pass.token_losses(layer, counts, shares, class_weights, smoothing, z_loss)
        if reduction == "none":
            return losses
        total = losses.sum()
    if reduction == "sum":
        return total
    # As in PyTorch, the mean of no tokens is NaN, but its gradients are zero.
    divisor = shares.sum()
    is_empty = divisor == 0
    return (total / divisor.masked_fill(is_empty, 1)).masked_fill(is_empty, math.nan)
