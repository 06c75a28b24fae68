"""The summed loss and its gradients together, in three products and no pass over the logits.

The first product stores `exp(logit - reference)`, and sums its rows. The softmax is that times a
scale for each row, which the other two products take on their small sides. The reference is the
label's logit, which is known beforehand. Rows that overflow are done again, from their maximum.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._program import run_into
from ..arguments import wide_type
from ..registration import opaque, refuse_second_derivative
from .logits import OutputLayer, allocate_sums, through_cap

# Leaves half of float32's exponents for the operands that a sum, or its inverse, will multiply.
_LARGEST_SUM = 2.0**60


class SummedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        ctx.dtypes = [None if it is None else it.dtype for it in arguments[:3]]
        arguments += (ctx.needs_input_grad[:3],)
        losses, *saved = _loss_and_gradients(*arguments)
        ctx.save_for_backward(*saved)
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, seed: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("linear_cross_entropy")
        scales, x_sum, weight_sum, bias_sum = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        return (
            _scale_and_round(x_sum, scales[:, None] * seed, ctx.dtypes[0]) if needs_x else None,
            _scale_and_round(weight_sum, seed, ctx.dtypes[1]) if needs_weight else None,
            bias_sum * seed if needs_bias else None,
            *[None] * 6,
        )


def _allocate(x: Tensor, weight: Tensor, bias: Any, labels: Any, dtype: Any, *rest: Any) -> Any:
    losses, scales = (x.new_empty(x.shape[0], dtype=wide_type(dtype)) for _ in range(2))
    return losses, scales, *allocate_sums(x, weight, wide_type(dtype), rest[-1])


def _count(x: Tensor, weight: Tensor, *rest: Any) -> int:
    return int((1 + sum(rest[-1][:2])) * x.shape[0] * weight.numel())


@opaque(_allocate, _count)
def _loss_and_gradients(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    dtype: torch.dtype,
    softcap: float | None,
    counts: Tensor,
    shares: Tensor,
    z_loss: float,
    needs: Sequence[bool],
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns each token's loss and scale, and the sums of `OutputLayer.add_gradients`."""
    layer = OutputLayer(x, weight, bias, labels, dtype, softcap, stores=True)
    # The row of a token that does not count is then zero, and never needs the repair.
    label_logits = layer.label_logits().masked_fill_(counts == 0, math.inf)
    losses, scales, *sums = _allocate(x, weight, bias, labels, dtype, needs)
    finish_rows = _row_epilogue(dtype, softcap, z_loss)
    for tokens, stored in layer.chunks():
        others, reference = _store_exponentials(layer, tokens, stored, label_logits[tokens])
        label_entries = stored.new_empty(1, len(stored))
        outputs = [losses[None, tokens], scales[None, tokens], label_entries]
        inputs = (it[None, tokens] for it in (label_logits, counts, shares))
        run_into(outputs, None, None, finish_rows, others[None], reference[None], *inputs)
        stored.scatter_(1, labels[tokens, None], label_entries.T)
        layer.add_gradients(sums, tokens, stored, scales[tokens, None])
    return losses, scales, sums[0], sums[1], sums[2]


def _store_exponentials(
    layer: OutputLayer, tokens: slice, stored: Tensor, label_logits: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns each row's sum, which leaves the label out, and its reference."""
    softcap = layer.softcap

    def exponentials(logits: Tensor, is_label: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
        values = torch.exp(logits - reference).masked_fill(is_label, 0.0)
        return through_cap(values, logits, softcap), values.sum(-1)

    others, largest = torch.empty_like(label_logits), torch.empty_like(label_logits)
    layer.run([stored, others], tokens, exponentials, label_logits[:, None])
    fits = others < _LARGEST_SUM
    any_overflowed = ~fits.all()
    layer.run([largest], tokens, lambda logits, _: logits.amax(-1), only_if=any_overflowed)
    reference = torch.where(fits, label_logits, largest)
    layer.run([stored, others], tokens, exponentials, reference[:, None], only_if=any_overflowed)
    return others, reference


def _row_epilogue(dtype: torch.dtype, softcap: float | None, z_loss: float) -> Callable[..., Any]:
    def finish_rows(
        others: Tensor, reference: Tensor, label_logit: Tensor, count: Tensor, share: Tensor
    ) -> tuple[Tensor, ...]:
        """Returns the loss, the row's scale, and what the label's column must hold before it."""
        own = torch.exp(label_logit - reference)
        total, log_total = others + own, torch.log1p(others + (own - 1))
        loss = share * (reference - label_logit + log_total)
        mass, entry = share, -others  # The logits' gradient is mass * softmax - share * is_label.
        if z_loss:
            logsumexp = reference + log_total
            loss = loss + count * z_loss * logsumexp.square()
            pull = count * (2 * z_loss) * logsumexp
            mass = torch.where(share + pull == 0, share * 2.0**-50, share + pull)
            entry = entry + torch.where(mass == 0, 0.0, total * pull / mass)
        entry = through_cap(entry, label_logit, softcap)
        # The label's term is the row's largest, so the scale makes up for its rounding.
        rounded = entry.to(dtype).to(entry.dtype)
        scale = mass / total * torch.where(rounded == 0, 1.0, entry / rounded)
        return tuple(it.masked_fill(count == 0, 0.0) for it in (loss, scale, rounded))

    return finish_rows


@opaque(lambda sums, _, dtype: sums.new_empty(sums.shape, dtype=dtype), lambda *_: 0)
def _scale_and_round(sums: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    result = sums.new_empty(sums.shape, dtype=dtype)
    run_into([result], None, None, lambda a, b: a * b, sums, scale)
    return result
