"""Gives equal operands of products one node, and joins narrow operands side by side."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import fx
from torch._prims_common import is_contiguous_or_false

from . import edits
from .nodes import CAST, RESHAPES, example, have_one_shape
from .terms import ATEN_PRODUCTS, is_product

aten = torch.ops.aten

TURN = aten.permute.default
OUR_COPY = "tilegemm_copy"
"""In the `meta` of a contiguous copy that a product can do without."""


def tidy_operands(graph: fx.Graph) -> None:
    """Only products are rewired: two results of a graph must not become one tensor."""
    seen: dict[Hashable, fx.Node] = {}

    def first_equal(node: Any) -> Any:
        node = source_of(node)
        if node.target not in (*RESHAPES, TURN, CAST) or node.kwargs:
            return node
        kind = RESHAPES[0] if node.target in RESHAPES else node.target
        return seen.setdefault((kind, first_equal(node.args[0]), repr(node.args[1:])), node)

    for product in graph.nodes:
        if product.target in ATEN_PRODUCTS and is_product(product):
            product.args = (*product.args[:-2], *map(first_equal, product.args[-2:]))
    graph.eliminate_dead_code()


def source_of(node: Any) -> fx.Node:
    """The earliest node that it equals, back through reshapes, copies and lossless casts."""
    value, found = example(node), node
    while _keeps_values(node, value.dtype):
        node = node.args[0]
        if example(node).dtype == value.dtype and have_one_shape(example(node).shape, value.shape):
            found = node
    if is_turned(found) and is_turned(inner := source_of(found.args[0])):
        return source_of(inner.args[0])
    return found  # type: ignore[no-any-return]


def is_turned(node: Any) -> bool:
    return node.target is TURN and list(node.args[1]) == [1, 0]


def joined(before: fx.Node, matrices: Sequence[Any], axis: int) -> fx.Node:
    """`cat`, in the order in which they lie in memory, unless the graph has that already."""
    matrices = [*map(source_of, matrices)]
    if len(matrices) == 1:
        return matrices[0]  # type: ignore[no-any-return]
    if all(map(is_turned, matrices)):
        return edits.call(
            before, TURN, joined(before, [it.args[0] for it in matrices], 1 - axis), [1, 0]
        )
    for user in matrices[0].users:
        if user.target is aten.cat.default and user.args == (matrices, axis):
            return user  # type: ignore[no-any-return]
    return edits.call(before, aten.cat.default, matrices, axis)


def _keeps_values(node: Any, dtype: torch.dtype) -> bool:
    if node.target is aten.clone.default:
        return OUR_COPY in node.meta or is_contiguous_or_false(example(node.args[0]))
    if node.target is CAST:
        types = {example(node).dtype, example(node.args[0]).dtype}
        return types <= {dtype, torch.float32} and (dtype.itemsize < 4 or len(types) == 1)
    return node.target in RESHAPES or node.target is aten.alias.default
