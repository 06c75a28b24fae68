"""The elementwise work beside a product that could move into it.

A region grows forward from the product, and takes in how its other inputs are computed, back to
tensors that are stored anyway. It is worth having only if no kernel of Inductor's then reads its
results: such a kernel would have done that work for nothing.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch._prims_common import is_contiguous_or_false

from .four_bit import weight_of
from .nodes import CAST, RESHAPES, are_equal, example, is_reduction, leads_to, name_of
from .terms import PRODUCTS, terms_of

aten = torch.ops.aten

FILLS = ("full", "scalar_tensor")
_ALSO_FUSED = ("cat", "constant_pad_nd", "copy", "var_mean", "prepare_softmax_online", "index")


def is_view(node: fx.Node) -> bool:
    if name_of(node) == "getitem":
        return is_view(node.args[0])  # type: ignore[arg-type]
    return node.target in RESHAPES or getattr(node.target, "is_view", False)


def is_elementwise(node: fx.Node) -> bool:
    tags = getattr(node.target, "tags", ())
    return (node.target is CAST or torch.Tag.pointwise in tags) and isinstance(
        example(node), Tensor
    )


def is_read_by_inductor(user: fx.Node) -> bool:
    """Whether that user is, or leads through views to, a kernel that could take in more work."""
    if is_view(user):
        return any(map(is_read_by_inductor, user.users))
    return is_elementwise(user) or is_reduction(user) or name_of(user) in _ALSO_FUSED


def steps_before(graph: fx.Graph) -> dict[fx.Node, int]:
    """For each node, the place of the last kernel of its own that it must wait for."""
    steps: dict[fx.Node, int] = {}
    for place, node in enumerate(graph.nodes):
        is_light = is_view(node) or is_elementwise(node) or not node.all_input_nodes
        is_light = is_light or not isinstance(weight_of(node), fx.Node)
        waits = [steps[it] for it in node.all_input_nodes]
        is_size = not isinstance(example(node), (Tensor, tuple, list))
        steps[node] = -1 if is_size else max(waits, default=-1) if is_light else place
    return steps


class Region:
    def __init__(self, product: fx.Node, steps: Mapping[fx.Node, int]) -> None:
        self.products = [product]
        self.rows, self.columns = example(product).shape
        self._steps, self._step = steps, steps[product]
        self._grow()
        if twin := next((it for it in self.inputs if self._is_twin(it)), None):
            self.products.insert(0, twin)
            self._grow()
        self._adopt_siblings()

    def _grow(self) -> None:
        self.nodes = dict.fromkeys(self.products)
        """Those that the products reach. They leave the graph."""
        self.inputs: dict[fx.Node, tuple[Any, Any]] = {}
        """What is stored, and the matrix that it is to the program."""
        self.column_sums: list[fx.Node] = []
        for product in (it for it in self.products if it.target is aten.addmm.default):
            if (of_bias := self._inputs_of(product.args[0], product)) is None:
                return
            self.inputs |= of_bias
        reached = {user for product in self.products for user in product.users}
        while reached:
            node = min(reached)
            reached.remove(node)
            if self._sums_columns(node):
                self.column_sums.append(node)
            elif (inputs := self._new_inputs(node)) is not None:
                self.nodes[node] = None
                self.inputs |= inputs
                reached |= node.users.keys()

    def _adopt_siblings(self) -> None:
        """Operands of later products that follow from the inputs alone, as recomputed ones do."""
        matrices = [it for it in self.inputs if self._is_full(it)]
        known = [it for it in matrices if not is_elementwise(it)]
        for node in known:
            for user in (it for it in node.users if it not in known and it not in self.nodes):
                needed = self._new_inputs(user)
                if needed and needed.keys() <= self.inputs.keys():
                    known.append(user)
        for node in (it for it in known if is_elementwise(it) and it not in self.inputs):
            is_operand = node.users and not any(map(is_read_by_inductor, node.users))
            if is_operand and not leads_to(node, [*self.products, *self.inputs]):
                self.nodes[node] = None

    def results(self) -> list[fx.Node]:
        return [it for it in self.nodes if any(self._outside_users(it))]

    def saves_a_kernel(self) -> bool:
        users = [user for node in self.nodes for user in self._outside_users(node)]
        does_work = bool(self.column_sums) or any(map(is_elementwise, self.nodes))
        return does_work and not any(map(is_read_by_inductor, users))

    def _outside_users(self, node: fx.Node) -> Iterator[fx.Node]:
        return (it for it in node.users if it not in self.nodes and it not in self.column_sums)

    def _is_full(self, node: Any) -> bool:
        """Whether its elements, in order, are the product's."""
        x = example(node)
        return (
            isinstance(x, Tensor)
            and x.dim() > 1
            and are_equal(x.shape[-1], self.columns)
            and are_equal(math.prod(x.shape[:-1]), self.rows)
            and is_contiguous_or_false(x)
        )

    def _sums_columns(self, node: fx.Node) -> bool:
        if node.target is not aten.sum.dim_IntList or not example(node).is_floating_point():
            return False
        source, axes = example(node.args[0]), node.args[1]
        summed = {axis % source.dim() for axis in axes or ()}  # type: ignore[union-attr]
        return source.is_floating_point() and summed == set(range(source.dim() - 1))

    def _new_inputs(self, node: fx.Node) -> dict[fx.Node, Any] | None:
        """Those that the node adds by joining, or None if it can't."""
        if not self._is_full(node) or not (node.target in RESHAPES or is_elementwise(node)):
            return None
        inputs: dict[fx.Node, Any] = {}
        for argument in node.all_input_nodes[: 1 if node.target in RESHAPES else None]:
            found = {} if argument in self.nodes else self._inputs_of(argument, node)
            if found is None:
                return None
            inputs |= found
        return inputs

    def _inputs_of(self, node: Any, user: fx.Node) -> dict[fx.Node, Any] | None:
        x = example(node)
        if not isinstance(x, Tensor) or self._must_wait(node):
            return None
        if name_of(node) in FILLS and not node.all_input_nodes:
            return {}
        if self._is_full(node):
            is_stored = any(not is_read_by_inductor(it) for it in node.users)
            found = self._new_inputs(node) if node.target in RESHAPES or not is_stored else None
            return {node: (self.rows, self.columns)} if found is None else found
        if node.target is CAST and example(node.args[0]).dtype == torch.float32 and x.dim() < 2:
            return self._inputs_of(node.args[0], user)  # Autocast's, of a bias.
        if x.device != example(user).device:
            return None
        last = x.shape[-1] if x.dim() else 1
        for shape in ((1, 1), (1, self.columns), (self.rows, 1)):
            if are_equal(last, shape[1]) and are_equal(x.numel(), shape[0] * shape[1]):
                return {node: shape}
        return None

    def _must_wait(self, node: fx.Node) -> bool:
        """For a later kernel, which would delay the product, or for the products themselves."""
        step = self._steps.get(node, self._step)
        if step >= self._step or len(self.products) == 1:
            return step >= self._step
        first = self.products[0]
        return step >= self._steps[first] and (
            node is first or any(map(self._must_wait, node.all_input_nodes))
        )

    def _is_twin(self, node: fx.Node) -> bool:
        if node.target not in PRODUCTS or node.kwargs:
            return False
        (first, *tail), (own, *own_tail) = terms_of(node), terms_of(self.products[-1])
        if first.a is not own.a or first.scales[:1] != own.scales[:1]:
            return False
        # A float8 weight is quantised just before its product.
        if not own.scales and self._steps.get(own.b, self._step) >= self._steps[node]:
            return False
        shared = sum(
            1
            for _ in itertools.takewhile(
                lambda it: it[0].a is it[1].a, zip(tail, own_tail, strict=False)
            )
        )
        x, y = example(first.b), example(own.b)
        return (
            all(it.is_shallow for it in (*tail[shared:], *own_tail[shared:]))
            and not leads_to(node, [it for term in (own, *own_tail) for it in term[:2]])
            and all(map(are_equal, (*x.shape, *x.stride()), (*y.shape, *y.stride())))
        )
