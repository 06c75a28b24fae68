"""The passes over the graphs of forward and backward.

Products that are added become one. Each goes to our kernels where that is faster on this card, with
its region if it has one.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import fx
from torch._dynamo.utils import counters
from torch._inductor.custom_graph_pass import CustomGraphPass

from .._build.recipes import digest
from .._paths import PACKAGE
from . import calls, edits, four_bit, narrow, reuse, sums
from .operands import tidy_operands
from .region import Region, steps_before
from .saving import is_tangent, recompute_gated_values
from .terms import is_product, standing_of, sum_of_products, terms_of

NOTE = "tilegemm: "
"""Starts what the pass leaves in Inductor's counters, which its caches store and give back."""


class Pass(CustomGraphPass):
    def __init__(self, run: Callable[[fx.Graph], None], facts: object, earlier: Any) -> None:
        """`facts` are all that the choices depend on. `earlier` are the user's passes."""
        self._run, self._facts = run, facts
        self._earlier = earlier if isinstance(earlier, (list, tuple)) else [earlier] * bool(earlier)

    def uuid(self) -> str | None:
        others = [it.uuid() if isinstance(it, CustomGraphPass) else None for it in self._earlier]
        return None if None in others else digest(_sources(), self._facts, others)

    def __call__(self, graph: fx.Graph) -> None:
        for run in (*self._earlier, self._run):
            run(graph)


def before_partition(graph: fx.Graph) -> None:
    recompute_gated_values(graph, lambda it: is_product(it) and _keeps_up(it))


def after_partition(graph: fx.Graph) -> None:
    direction = "backward" if any(map(is_tangent, graph.nodes)) else "forward"
    counters["inductor"].update(f"{NOTE}{direction}: {it}" for it in _rewrite(graph))


@functools.cache
def _sources() -> str:
    """An op's Python decides what AOTAutograd traces, so its cache must see all of it."""
    return digest([path.read_bytes() for path in sorted(PACKAGE.rglob("*.py"))])


def _rewrite(graph: fx.Graph) -> list[str]:
    four_bit.expose_weights(graph)
    tidy_operands(graph)
    narrow.scale_results(graph)
    sums.add_up_products(graph)
    edits.settle(graph)
    # A recomputed activation is free to move only once backward's own region has let go of it.
    notes = [*_fuse_regions(graph), *_fuse_regions(graph), *narrow.join_siblings(graph)]
    notes += [calls.call_alone(it) for it in list(graph.nodes) if is_product(it)]
    edits.settle(graph)
    reuse.quantize_once(graph)
    reuse.overwrite_inputs(graph)
    return notes


def _fuse_regions(graph: fx.Graph) -> list[str]:
    notes, steps = [], steps_before(graph)
    spared = {it for group in narrow.siblings(graph) for it in group}
    for node in [it for it in graph.nodes if is_product(it)]:
        region = Region(node, steps)
        if region.products == [node] and node in spared:
            continue
        if region.saves_a_kernel() and _keeps_up(node):
            notes.append(calls.call_with_region(region))
            edits.settle(graph)
            steps = steps_before(graph)
    return [it for it in notes if it]


def _keeps_up(product: fx.Node) -> bool:
    return product.target is sum_of_products or standing_of(terms_of(product)[0]).keeps_up
