"""What counts as a product in a graph: ATen's two, and the sums that we make of them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from .._ops.operands import AUTOCAST_DTYPES
from .._program.trace.isolation import isolated
from .._routing.standing import Standing, standing
from .nodes import example, hinted, is_plain

aten = torch.ops.aten

WIDEST_NARROW = 128


class Term(NamedTuple):
    a: fx.Node
    b: fx.Node
    scales: tuple[fx.Node, ...] = ()
    """The block scales of both, if they are float8."""

    @property
    def is_shallow(self) -> bool:
        """As an adapter's second product is."""
        return is_narrow(example(self.b).shape[0]) and not self.scales


def sum_of_products(terms: Sequence[Term], dtype: torch.dtype) -> Tensor:
    """Stands in a graph until the sum becomes a call of our op, and so is only ever faked."""
    a, b = map(example, terms[0][:2])
    return a.new_empty(a.shape[0], b.shape[1], dtype=dtype)  # type: ignore[no-any-return]


ATEN_PRODUCTS = (aten.mm.default, aten.addmm.default)
PRODUCTS = (*ATEN_PRODUCTS, sum_of_products)


def is_product(node: fx.Node) -> bool:
    """One that our kernels could run."""
    if node.target not in ATEN_PRODUCTS:
        return node.target is sum_of_products
    if node.kwargs or not all(map(is_plain, map(example, node.args))):
        return False
    dtypes = {example(it).dtype for it in node.args}
    return len(dtypes) == 1 and dtypes <= {*AUTOCAST_DTYPES}


def terms_of(product: Any) -> list[Term]:
    """The deepest comes first."""
    if product.target is sum_of_products:
        return [Term(*it) for it in product.args[0]]
    return [Term(*product.args[-2:])]


def is_narrow(size: Any) -> bool:
    return isinstance(size, int) and 0 < size <= WIDEST_NARROW


def waits_for_wide_product(node: fx.Node, since: fx.Node) -> bool:
    """Whether it depends on `since`, or on a later product that is more than a pass over memory."""
    waiting = [node]
    for it in waiting:
        if it is since or (it > since and it.target in PRODUCTS and not _has_narrow_side(it)):
            return True
        waiting += [
            source for source in it.all_input_nodes if source >= since and source not in waiting
        ]
    return False


def standing_of(term: Term) -> Standing:
    with isolated():
        a, b = (hinted(example(it)) for it in term[:2])
        if a is None or b is None or not a.numel() or not b.numel():
            return Standing(False, False, False)
        return standing(a, b, example(term.a).device)


def _has_narrow_side(product: fx.Node) -> bool:
    return any(map(is_narrow, example(product).shape)) or terms_of(product)[0].is_shallow
