"""Small changes to a graph of ATen's ops. Each new node gets its fake value."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._guards import detect_fake_mode
from torch._inductor.pattern_matcher import stable_topological_sort

from .nodes import CAST, are_equal, example, have_one_shape

aten = torch.ops.aten


def call(before: fx.Node, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    fake_args, fake_kwargs = fx.map_arg((args, kwargs), example)
    with detect_fake_mode(fake_args):  # type: ignore[union-attr]
        node.meta["val"] = target(*fake_args, **fake_kwargs)
    return node


def reshaped(before: fx.Node, node: fx.Node, shape: Sequence[Any]) -> fx.Node:
    if have_one_shape(example(node).shape, shape):
        return node
    return call(before, aten.reshape.default, node, _sizes(before, shape))


def cast(before: fx.Node, node: fx.Node, dtype: torch.dtype) -> fx.Node:
    return node if example(node).dtype == dtype else call(before, CAST, node, dtype)


def times(before: fx.Node, node: fx.Node, factors: Sequence[Any]) -> fx.Node:
    """They are numbers, or nodes with no dimension."""
    for factor in factors:
        node = call(before, aten.mul.Tensor, node, factor)
    return node


def settle(graph: fx.Graph) -> None:
    stable_topological_sort(graph)
    graph.eliminate_dead_code()


def _sizes(node: fx.Node, shape: Sequence[Any]) -> list[Any]:
    """As arguments. One symbolic size can be left out, and a reshape has the nodes for more."""
    symbolic = [isinstance(size, torch.SymInt) for size in shape]
    if sum(symbolic) < 2:
        return [
            -1 if is_symbolic else size for size, is_symbolic in zip(shape, symbolic, strict=True)
        ]
    return [_size_node(node, size) if isinstance(size, torch.SymInt) else size for size in shape]


def _size_node(before: fx.Node, size: torch.SymInt) -> Any:
    """From a value that is there before any product has run."""
    for node in before.graph.nodes:
        value = example(node)
        if isinstance(value, torch.SymInt) and are_equal(value, size):
            return node
        for axis, own in enumerate(value.shape if isinstance(value, Tensor) else ()):
            if are_equal(own, size):
                return call(before, aten.sym_size.int, node, axis)
    raise AssertionError(f"no node has the size {size}")
