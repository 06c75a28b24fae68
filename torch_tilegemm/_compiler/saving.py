"""Steers what forward keeps for backward."""

from collections.abc import Callable
from typing import Any

from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from .nodes import name_of
from .region import is_elementwise, is_view
from .terms import PRODUCTS


def recompute_functions(module: fx.GraphModule, is_inside: bool = False) -> None:
    """In Dynamo's graph. Torch 2.11's checkpoints keep all that an `autograd.Function` computes."""
    for node in module.graph.nodes:
        if is_inside and node.op.startswith("call"):
            node.meta.setdefault("recompute", CheckpointPolicy.PREFER_RECOMPUTE)
        is_checkpoint = name_of(node) == "tag_activation_checkpoint"
        if is_checkpoint or (is_inside and name_of(node) == "autograd_function_apply"):
            body: Any = module.get_submodule(node.args[0].target)
            if "_checkpoint_context_fn" not in body.meta:  # A selective one has a policy for that.
                recompute_functions(body, is_inside=True)


def recompute_gated_values(graph: fx.Graph, is_fused: Callable[[fx.Node], bool]) -> None:
    """In the joint graph. A gated MLP would keep its gate, its up and what it makes of them.

    Backward's program reads the first two anyway, so it can store the third again.
    """
    backward: set[fx.Node] = set()
    for node in graph.nodes:
        if is_tangent(node) or not backward.isdisjoint(node.all_input_nodes):
            backward.add(node)
    for product in (it for it in backward if it.target in PRODUCTS):
        for operand in (it for it in product.all_input_nodes if it not in backward):
            steps, sources = _traced_back(operand)
            is_pair = len(sources) == 2 and all(it.target in PRODUCTS for it in sources)
            readers = {user for step in steps for user in step.users} & backward
            if is_pair and any(map(is_elementwise, readers)) and all(map(is_fused, sources)):
                for step in steps:
                    step.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)


def is_tangent(node: fx.Node) -> bool:
    return node.op == "placeholder" and node.name.startswith("tangents")


def _traced_back(value: fx.Node) -> tuple[list[fx.Node], set[fx.Node]]:
    """The elementwise steps and views that lead to it, and the tensors that they start from."""
    steps, sources, waiting = [], set(), [value]
    for node in waiting:
        if is_view(node) or is_elementwise(node):
            steps.append(node)
            read = node.all_input_nodes[: 1 if is_view(node) else None]
            waiting += [it for it in read if it not in waiting]
        else:
            sources.add(node)
    return steps, sources
