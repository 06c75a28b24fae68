"""Finds graphs whose side effects would notice that autograd sees them as one step.

A hook may keep an activation, and ask for its gradient later. In a compiled graph it is one more
result, through which no other result's gradient flows.
"""

import functools
from collections.abc import Iterable
from typing import Any

from torch import fx
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import TensorVariable, VariableTracker
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting

from .._compiler.nodes import example
from . import kv_cache


def needs_each_step(graph: fx.Graph) -> bool:
    """For the graph that Dynamo is compiling."""
    stored, results = names(), [*filter(_trains, graph.output_node().all_input_nodes)]
    escaping = {it for it in results if it.name in stored}
    if escaping & _sources(results):
        return True
    # Should backward never reach them, such inputs would get zeros in place of no gradient.
    only_theirs = _sources(escaping) - _sources(it for it in results if it not in escaping)
    return any(it.op == "placeholder" for it in only_theirs)


def names() -> set[str]:
    """Of the tensors that it stores, however deeply, in objects that were there before."""
    effects: Any = InstructionTranslator.current_tx().output.side_effects
    changed = [
        it
        for it in effects._get_modified_vars()
        if isinstance(it.mutation_type, (AttributeMutationExisting, ValueMutationExisting))
        and type(getattr(it, "value", None)).__module__ != kv_cache.MODULE
    ]
    found: list[Any] = []
    visit = functools.partial(VariableTracker.visit, found.append, cache={})
    visit(changed)
    for variable in found:
        visit(effects.store_attr_mutations.get(variable))
    return {it.proxy.node.name for it in found if TensorVariable in type(it).__mro__}


def _sources(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """All that their gradients flow to."""
    found: set[fx.Node] = set()
    waiting = list(nodes)
    for node in waiting:
        new = {*filter(_trains, node.all_input_nodes)} - found
        found |= new
        waiting += new
    return found


def _trains(node: fx.Node) -> bool:
    value = example(node)
    parts = value if isinstance(value, (tuple, list)) else [value]
    return any(getattr(it, "requires_grad", False) for it in parts)
