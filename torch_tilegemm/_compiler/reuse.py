"""The last passes, which spare memory or a trip through it."""

import operator
from typing import Any

import torch
from torch import fx

from .._ops.binding import ops
from . import edits
from .nodes import RESHAPES, example, have_one_shape

_OURS = (ops._fused_gemm.default, ops.gemm.default, ops._encoded_gemm.default)


def quantize_once(graph: fx.Graph) -> None:
    """Under a checkpoint, backward needs a float8 weight in both orders. One read gives both."""
    for by_rows in graph.find_nodes(op="call_function", target=ops._quantize.default):
        x, rows, columns, dtype = by_rows.args
        twins = (it for it in x.users if it.target is by_rows.target and it > by_rows)
        twin = next((it for it in twins if (it.args[1], it.args[3]) == (0, dtype)), None)
        if twin and not columns:
            both = edits.call(by_rows, by_rows.target, x, rows, twin.args[2], dtype)
            for part in list(twin.users):
                part.args = both, part.args[1] + 2
            by_rows.replace_all_uses_with(both)
    graph.eliminate_dead_code()


def overwrite_inputs(graph: fx.Graph) -> None:
    """A program's result takes the place of an input that our kernel made for that program alone.

    Then the graph is no longer functional, so no pass of ours may follow.
    """
    for call in graph.find_nodes(op="call_function", target=ops._fused_gemm.default):
        operands = [*call.args[:2], call.kwargs]
        spare = [it for it in call.args[3] if _is_spare(it) and it not in _nodes_in(operands)]
        places = []
        for value in example(call):
            place = next((it for it in spare if _is_like(example(it), value)), None)
            places.append(place)
            spare = [it for it in spare if it is not place]
        # A residual would qualify in every layer, and cost the host more for little.
        if sum(it is not None for it in places) < 2:
            continue
        like = next(filter(None, places))
        if not all(have_one_shape(it.shape, example(like).shape) for it in example(call)):
            continue
        outputs = [
            place or edits.call(call, torch.ops.aten.empty_like.default, like, dtype=value.dtype)
            for place, value in zip(places, example(call), strict=True)
        ]
        edits.call(call, ops._fused_gemm_into.default, outputs, *call.args, **call.kwargs)
        for result in list(call.users):
            result.replace_all_uses_with(outputs[result.args[1]])
            graph.erase_node(result)
        graph.erase_node(call)


def _is_spare(node: Any) -> bool:
    if len(node.users) > 1:
        return False
    if node.target is operator.getitem:
        source = node.args[0]
        return source.target in _OURS and [it.args for it in source.users].count(node.args) == 1
    return _is_spare(node.args[0]) if node.target in RESHAPES else node.target in _OURS


def _is_like(x: torch.Tensor, y: torch.Tensor) -> bool:
    return x.dtype == y.dtype and have_one_shape(x.shape, y.shape)


def _nodes_in(arguments: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg(arguments, found.append)
    return found
