"""Products with a narrow result, such as an adapter's first. Memory is their limit.

So the large operand is read as it is stored, and only once for all siblings that share it.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import fx

from . import edits
from .nodes import RESHAPES, example, hint, leads_to, scaling_of
from .operands import OUR_COPY, TURN, is_turned, joined, source_of, tidy_operands
from .sums import may_move
from .terms import WIDEST_NARROW, is_narrow, is_product, sum_of_products, waits_for_wide_product

aten = torch.ops.aten

_WIDEST_JOINED = 2 * WIDEST_NARROW


def scale_results(graph: fx.Graph) -> None:
    """A factor of the large operand moves to the result."""
    for product in list(graph.find_nodes(op="call_function", target=aten.mm.default)):
        if (side := _large_side(product)) is None:
            continue
        views: list[Any] = [product.args[side]]
        while views[-1].target in (*RESHAPES, TURN):
            views.append(views[-1].args[0])
        scaling = scaling_of(views.pop())
        if not scaling or not may_move(scaling[1:], product):
            continue
        large = scaling[0]
        for view in reversed(views):
            target = TURN if view.target is TURN else aten.reshape.default
            large = edits.call(product, target, large, *view.args[1:])
        operands = [large if place == side else it for place, it in enumerate(product.args)]
        unscaled = edits.call(product, product.target, *operands)
        product.replace_all_uses_with(edits.times(product, unscaled, scaling[1:]))
    tidy_operands(graph)


def siblings(graph: fx.Graph) -> list[list[fx.Node]]:
    sharing: dict[tuple[Any, int], list[list[fx.Node]]] = defaultdict(list)
    for product in graph.nodes:
        if (side := _large_side(product)) is None:
            continue
        groups = sharing[product.args[side], side]
        width = sum(example(it).shape[1 - side] for it in (*(groups or [[]])[-1], product))
        own: Any = product.args[1 - side]
        is_free = groups and not waits_for_wide_product(own, groups[-1][0])
        if (
            is_free
            and width <= _WIDEST_JOINED
            and not any(leads_to(it, [own]) for it in groups[-1])
        ):
            groups[-1].append(product)
        else:
            groups.append([product])
    return [it for groups in sharing.values() for it in groups if len(it) > 1]


def join_siblings(graph: fx.Graph) -> list[str]:
    notes = []
    while groups := siblings(graph):
        _join(groups[0])
        edits.settle(graph)
        notes.append(f"{len(groups[0])} narrow products read their input once")
    for node in graph.nodes:
        for operand in node.all_input_nodes if _takes_strides(node) else ():
            if OUR_COPY in operand.meta:
                node.replace_input_with(operand, source_of(operand))
    tidy_operands(graph)
    return notes


def _takes_strides(node: fx.Node) -> bool:
    return node.target is sum_of_products or node.target is torch.ops.tilegemm._fused_gemm.default


def _join(group: list[fx.Node]) -> None:
    first, side = group[0], _large_side(group[0])
    assert side is not None
    axis = 1 - side
    small = joined(first, [it.args[axis] for it in group], axis)
    whole = edits.call(
        first, first.target, *((small, first.args[1]) if side else (first.args[0], small))
    )
    # What joins these results again can have the whole.
    for user in list(first.users):
        if (
            user.target is aten.cat.default
            and user.args == (group, axis)
            and not _is_returned(user)
        ):
            user.replace_all_uses_with(whole)
    begin = 0
    for product in group:
        end = begin + example(product).shape[axis]
        part = edits.call(product, aten.slice.Tensor, whole, axis, begin, end)
        copy = edits.call(product, aten.clone.default, part, memory_format=torch.contiguous_format)
        copy.meta[OUR_COPY], begin = True, end
        product.replace_all_uses_with(copy)


def _is_returned(node: fx.Node) -> bool:
    views = (it for it in node.users if it.target in RESHAPES or is_turned(it))
    return any(it.op == "output" for it in node.users) or any(map(_is_returned, views))


def _large_side(product: fx.Node) -> int | None:
    """0 for `a` and 1 for `b`, if the result is narrow."""
    if product.target is not aten.mm.default or not is_product(product):
        return None
    (rows, columns), depth = example(product).shape, hint(example(product.args[1]).shape[0]) or 0
    widths = [
        (it, side) for side, it in enumerate((columns, rows)) if is_narrow(it) and 2 * it <= depth
    ]
    return min(widths)[1] if widths else None
