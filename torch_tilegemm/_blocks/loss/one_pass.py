"""The summed loss and its gradients in three products.

The first product stores `exp(logit - reference)`, and sums its rows. The softmax is that times a
scale for each row, which the other two products take on their small sides. The reference is the
label's logit, which is known beforehand. Rows that overflow are done again, from their maximum.
The label's own term is a row's largest. It stays out of the products, and is added unrounded.

Backward is left the smaller of two things: those float32 gradients, or for few tokens the logits'
own gradient, from which it takes the two products. A pass over the stored values makes that.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._ops.binding import ops
from ..._ops.call import run_into
from ..._ops.operands import wide_type
from ..._routing import is_batch_invariant
from ..registration import allocate_if, only_needed, opaque, refuse_second_derivative, save, saved
from .logits import OutputLayer, gradients_from_all, row_length, scaled, sizes_of, through_cap

# Leaves half of float32's exponents for the operands that a sum, or its inverse, will multiply.
_LARGEST_SUM = 2.0**60


class SummedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        x, weight, _, _, ctx.dtype = arguments[:5]
        arguments += (ctx.needs_input_grad[:3],)
        _, kept, bias_sum, total = _loss_and_gradients(*arguments)
        if _defers(x, weight, ctx.dtype, arguments[-1]) is False:  # Only shapes and types count.
            x, weight = (allocate_if(True, it, ()).expand(it.shape) for it in (x, weight))
        save(ctx, kept, x, weight, bias_sum)
        return total

    @staticmethod
    def backward(ctx: Any, seed: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("linear_cross_entropy")
        (kept, x, weight, bias_sum), needs = saved(ctx), ctx.needs_input_grad[:3]
        gradients = _seeded_gradients(x, weight, kept, seed, ctx.dtype, needs)
        return (
            *only_needed(gradients, needs[:2]),
            bias_sum * seed if needs[2] else None,
            *[None] * 6,
        )


def _defers(x: Tensor, weight: Tensor, dtype: torch.dtype, needs: Sequence[bool]) -> bool:
    x_size, weight_size, logits_size = sizes_of(x, weight, dtype, needs)
    return logits_size < x_size + weight_size


def _allocate(x: Tensor, weight: Tensor, bias: Any, labels: Any, dtype: Any, *rest: Any) -> Any:
    """What is kept is flat, so that a compiled graph needs no guard on which of the two it is."""
    wide, needs = wide_type(dtype), rest[-1]
    x_size, weight_size, logits_size = sizes_of(x, weight, dtype, needs)
    return (
        x.new_empty(x.shape[0], dtype=wide),
        x.new_empty(torch.sym_min(x_size + weight_size, logits_size), dtype=wide),
        allocate_if(needs[2], x, weight.shape[:1], wide),
        x.new_empty((), dtype=wide),
    )


def _as_logits(kept: Tensor, x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    return kept.view(dtype).view(len(x), row_length(len(weight)))


def _as_sums(kept: Tensor, x: Tensor, needs: Sequence[bool]) -> tuple[Tensor, Tensor]:
    x_sum, weight_sum = kept.tensor_split([x.numel() if needs[0] else 0])
    width = x.shape[1]
    return x_sum.view(len(x) * needs[0], width), weight_sum.view(
        len(weight_sum) // (width or 1), width
    )


def _count(x: Tensor, weight: Tensor, dtype: torch.dtype, needs: Sequence[bool], late: bool) -> int:
    """The two products of the gradients count for the pass that runs them."""
    defers = _defers(x, weight, dtype, needs)
    if not isinstance(defers, bool):  # Asking would add a guard.
        defers = False
    return int(((not late) + sum(needs[:2]) * (defers == late)) * x.shape[0] * weight.numel())


@opaque(_allocate, lambda x, weight, *rest: _count(x, weight, rest[2], rest[-1], late=False))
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
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each token's loss, what is kept for x and the weight, the bias's gradient, and the sum."""
    layer = OutputLayer(x, weight, bias, labels, dtype, softcap, stores=True)
    is_ignored = counts == 0
    # The row of a token that does not count is then zero, and never needs the repair.
    label_logits = layer.label_logits().masked_fill_(is_ignored, math.inf)
    losses, kept, bias_sum, total = _allocate(x, weight, bias, labels, dtype, needs)
    scales, label_terms = torch.empty_like(losses), torch.empty_like(losses)
    defers = _defers(x, weight, dtype, needs)
    # Under batch invariance, few tokens and many must round alike.
    completes = defers or is_batch_invariant()
    if defers:
        x_sum = weight_sum = kept[:0]
        whole = _as_logits(kept, x, weight, dtype)[:, : len(layer.weight)]
    else:
        x_sum, weight_sum = _as_sums(kept, x, needs)
    finish_rows = _row_epilogue(softcap, z_loss > 0)
    chunks = [(slice(0, None), whole)] if defers else layer.chunks(is_frozen=not needs[1])
    for tokens, stored in chunks:
        others, reference = _store_exponentials(layer, tokens, stored, label_logits[tokens])
        # As columns, they have one form whatever their length, and so one kernel.
        outputs = [it[tokens, None] for it in (losses, scales, label_terms)]
        inputs = others, reference, label_logits[tokens], counts[tokens], shares[tokens]
        run_into(outputs, None, None, finish_rows, *(it[:, None] for it in inputs), float(z_loss))
        if completes:
            _complete_gradient(layer, tokens, stored, *outputs[1:])
        sums = x_sum, weight_sum, bias_sum
        layer.add_gradients(sums, tokens, stored, None if completes else outputs[1])
    del stored

    if not completes:
        keys = labels.int().masked_fill_(is_ignored, -1)
        if x_sum.numel():
            terms = x_sum, scales[:, None], layer.label_words(), label_terms[:, None]
            run_into([x_sum], None, None, lambda a, b, c, d: a * b + c * d, *terms)
        if weight_sum.numel():
            ops._add_tokens(weight_sum, keys, layer.x, label_terms)
        if bias_sum.numel():
            ops._add_tokens(bias_sum[:, None], keys, torch.ones_like(losses)[:, None], label_terms)
    return losses, kept, bias_sum, torch.sum(losses, 0, out=total)


def _complete_gradient(layer: OutputLayer, tokens: slice, stored: Tensor, *per_row: Tensor) -> None:
    """Turns what is stored into the logits' gradient, with each row's scale and label's term."""

    def complete(
        values: Tensor, word: Tensor, label: Tensor, scale: Tensor, term: Tensor
    ) -> Tensor:
        return torch.where(word == label, term, values * scale)

    inputs = stored, layer.numbers, layer.narrow_labels[tokens], *per_row
    run_into([stored], None, None, complete, *inputs)


def _store_exponentials(
    layer: OutputLayer, tokens: slice, stored: Tensor, label_logits: Tensor
) -> tuple[Tensor, Tensor]:
    """Leaves the labels out. Returns each row's sum, and its reference."""
    softcap = layer.softcap

    def exponentials(logits: Tensor, is_apart: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
        values = torch.exp(logits - reference).masked_fill(is_apart, 0.0)
        return through_cap(values, logits, softcap), values.sum(-1)

    def maximum(logits: Tensor, is_apart: Tensor) -> Tensor:
        return logits.masked_fill(is_apart, -math.inf).amax(-1)

    others, largest = torch.empty_like(label_logits), torch.empty_like(label_logits)
    if layer.products.by_vendor:  # It stores the logits, so the maximum needs no second product.
        layer.store_product(stored, tokens)
        layer.run([largest], tokens, maximum, product=stored)
        reference = torch.maximum(largest, label_logits)
        layer.run([stored, others], tokens, exponentials, reference[:, None], product=stored)
        return others, reference
    layer.run([stored, others], tokens, exponentials, label_logits[:, None])
    fits = others < _LARGEST_SUM
    end = fits.all().logical_not_() * len(stored)
    layer.run([largest], tokens, maximum, end=end)
    reference = torch.where(fits, label_logits, largest)
    layer.run([stored, others], tokens, exponentials, reference[:, None], end=end)
    return others, reference


def _row_epilogue(softcap: float | None, has_z_loss: bool) -> Callable[..., Any]:
    def finish_rows(
        others: Tensor,
        reference: Tensor,
        label_logit: Tensor,
        count: Tensor,
        share: Tensor,
        z_loss: float,
    ) -> tuple[Tensor, ...]:
        """Returns the loss, the row's scale, and the gradient of the label's logit."""
        own = torch.exp(label_logit - reference)
        total, log_total = others + own, torch.log1p(others + (own - 1))
        loss = share * (reference - label_logit + log_total)
        scale, label_term = share / total, -share * (others / total)
        if has_z_loss:
            logsumexp = reference + log_total
            pull = count * (2 * z_loss) * logsumexp / total
            loss = loss + count * z_loss * logsumexp.square()
            scale, label_term = scale + pull, label_term + pull * own
        results = loss, scale, through_cap(label_term, label_logit, softcap)
        return tuple(it.masked_fill(count == 0, 0.0) for it in results)

    return finish_rows


def _allocate_gradients(x: Tensor, weight: Tensor, *rest: Any) -> Any:
    return tuple(allocate_if(rest[-1][i], it, it.shape) for i, it in enumerate((x, weight)))


@opaque(
    _allocate_gradients, lambda x, weight, *rest: _count(x, weight, rest[2], rest[3], late=True)
)
def _seeded_gradients(
    x: Tensor, weight: Tensor, kept: Tensor, seed: Tensor, dtype: torch.dtype, needs: Sequence[bool]
) -> tuple[Tensor, Tensor]:
    if _defers(x, weight, dtype, needs):
        return gradients_from_all(_as_logits(kept, x, weight, dtype), x, weight, seed, needs)
    of_x, of_weight = (
        scaled(sums[: len(it)], seed, it.dtype)
        if need and it.numel()
        else allocate_if(need, it, it.shape)
        for sums, it, need in zip(_as_sums(kept, x, needs), (x, weight), needs, strict=False)
    )
    return of_x, of_weight
