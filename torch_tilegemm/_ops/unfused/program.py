"""A program, op by op after our products."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._program.evaluate import evaluate
from ..._program.graph import Graph, Node, Result, dtype_of
from ..binding import choices, ops
from ..scales import times_block_scales
from ..terms import in_terms

_NEUTRAL = {"sum": 0, "mean": math.nan, "amax": -math.inf, "amin": math.inf, "logsumexp": -math.inf}


class Groups:
    """The rows of each group, worked out on the device."""

    def __init__(self, offsets: Tensor, rows: int) -> None:
        ends = offsets.long().clamp(0, rows).cummax(0).values
        # The rows past the last end make one more group.
        self._bounds = torch.cat([ends.new_zeros(1), ends, ends.new_full((1,), rows)])
        self._of_row = torch.searchsorted(ends, torch.arange(rows, device=ends.device), right=True)
        self.is_blank = (self._of_row == ends.shape[0])[:, None]
        self.sizes = self._bounds.diff()[:-1, None]

    def spread(self, per_group: Tensor) -> Tensor:
        """From `(G, 1, N)` to `(T, N)`."""
        rows = per_group[:, 0].expand(self.sizes.shape[0], -1)
        return torch.cat([rows, rows.new_zeros(1, rows.shape[1])]).index_select(0, self._of_row)

    def reduce(self, reducer: str, x: Tensor) -> Tensor:
        """From `(T, N)` to `(G, N)`."""
        if reducer == "mean":
            return self.reduce("sum", x) / self.sizes
        if reducer == "logsumexp":
            shift = self.reduce("amax", x.detach()).nan_to_num(0, 0, 0)
            return shift + self.reduce("sum", (x - self.spread(shift[:, None])).exp()).log()
        neutral = _NEUTRAL[reducer]
        if x.numel() == 0:
            return x.new_full((self.sizes.shape[0], x.shape[1]), neutral)
        name = reducer.removeprefix("a")
        return torch.segment_reduce(x, name, offsets=self._bounds, unsafe=True, initial=neutral)[
            :-1
        ]


def run_program(
    graph: Graph,
    operands: Sequence[Tensor],
    block_scales: Sequence[Tensor | None],
    inputs: Sequence[Tensor],
    numbers: Sequence[float],
    offsets: Tensor | None,
    precision: str | None,
    batch_invariant: bool,
) -> list[Tensor]:
    """`operands` are `a` and each `b`, term by term. Its results can be differentiated."""
    scales, terms = [*block_scales, None, None, None], in_terms(operands, graph.products)
    deepest = max(range(len(terms)), key=lambda it: terms[it].a.shape[-1], default=0)

    def product(index: int, slot: int) -> Any:
        a, b = terms[index].a, terms[index].b[slot]
        a_scale, b_scale = (None, None) if index else (scales[0], scales[1 + slot])
        stays_wide = precision == "float8" and index != deepest
        options = choices(None if stays_wide else precision, batch_invariant)
        options["out_dtype"] = dtype_of(graph.arithmetic)
        if offsets is None:
            return ops.gemm(a, b, a_scale=a_scale, b_scale=b_scale, **options)
        if a_scale is not None or b_scale is not None:  # `grouped_gemm` takes none.
            a, b = times_block_scales(a.float(), a_scale), times_block_scales(b.float(), b_scale)
        return ops.grouped_gemm(a, b, offsets, **options)

    products = [
        functools.reduce(operator.add, [product(index, slot) for index in range(len(terms))])
        for slot in range(graph.products)
    ]
    shaped = products or [x for x in inputs if offsets is None or x.dim() < 3]
    like = torch.broadcast_tensors(*shaped)[0]
    groups = None if offsets is None else Groups(offsets, like.shape[0])

    def argument(node: Node) -> Tensor:
        if node.operation == "number":
            number = numbers[node.slot]
            wide = torch.float64 if isinstance(number, float) else torch.int64
            return torch.full((), number, dtype=wide, device=like.device)
        x = (products if node.operation == "product" else inputs)[node.slot]
        return groups.spread(x.to(dtype_of(node.dtype))) if groups and x.dim() == 3 else x

    values = evaluate(graph, argument, like.device)
    return [
        _finished(result, value.expand(like.shape), groups)
        for result, value in zip(graph.results, values, strict=True)
    ]


def _finished(result: Result, x: Tensor, groups: Groups | None) -> Tensor:
    if groups and result.dim == -2:
        x = groups.reduce(result.reducer, x).unsqueeze(1)
    else:
        if result.reducer and x.shape[result.dim] == 0:
            x = x.sum(result.dim, keepdim=True) + _NEUTRAL[result.reducer]
        elif result.reducer:
            x = getattr(x.contiguous(), result.reducer)(result.dim, keepdim=True)
        x = x.masked_fill(groups.is_blank, 0) if groups else x
    if result.reducer and not result.keepdim:
        x = x.squeeze(result.dim)
    return x.to(dtype_of(result.dtype), copy=True, memory_format=torch.contiguous_format)
