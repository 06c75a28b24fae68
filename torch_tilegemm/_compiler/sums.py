"""Products that are only scaled and added become one, whose terms share an accumulator.

That covers an adapter beside its layer, and the gradient of an input that several layers read.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._prims_common import is_contiguous_or_false

from .._ops.binding import ops
from .._ops.operands import AUTOCAST_DTYPES
from .._ops.terms import MAX_TERMS
from .._pytorch.arguments import named
from . import edits
from .nodes import CAST, RESHAPES, are_equal, example, have_one_shape, hint, scaling_of
from .operands import joined
from .terms import Term, is_product, standing_of, sum_of_products, waits_for_wide_product

aten = torch.ops.aten

_ADDS = {aten.add.Tensor: (), aten.sub.Tensor: (-1,)}
_SAME_VALUES = (*RESHAPES, CAST, aten.clone.default)


class _Addend(NamedTuple):
    node: Any
    """With a `term`, the node that has the product, and maybe a bias too."""
    factors: tuple[Any, ...]
    shape: Sequence[Any]
    """That it broadcasts to."""
    term: Term | None = None


def add_up_products(graph: fx.Graph) -> None:
    for root in reversed(list(graph.nodes)):
        if (root.target in _ADDS or root.target is aten.addmm.default) and root.users:
            if not _is_full(root, root) or not is_contiguous_or_false(example(root)):
                continue
            addends = list(_addends(root, (), root, root))
            groups = _groups([it for it in addends if it.term])
            if any(len(it) > 1 for it in groups):
                others = [it for it in addends if not it.term]
                root.replace_all_uses_with(_rebuilt(root, groups, others))
                graph.eliminate_dead_code()


def _addends(
    node: Any, factors: tuple[Any, ...], user: fx.Node, root: fx.Node
) -> Iterator[_Addend]:
    is_full = _is_full(node, root)
    alone = _Addend(node, factors, example(node if is_full else user).shape)
    if node is not root and not (is_full and len(node.users) == 1 and user.args.count(node) == 1):
        yield alone
    elif node.target in _ADDS:
        alpha = (node.kwargs["alpha"],) if "alpha" in node.kwargs else ()
        yield from _addends(node.args[0], factors, node, root)
        yield from _addends(node.args[1], (*factors, *_ADDS[node.target], *alpha), node, root)
    elif scaling := scaling_of(node):
        yield from _addends(scaling[0], (*factors, scaling[1]), node, root)
    elif node.target in _SAME_VALUES and _is_full(node.args[0], root):
        yield from _addends(node.args[0], factors, node, root)
    elif found := _product(node, factors):
        term, bias = found
        yield _Addend(node, factors, example(node).shape, term)
        yield from () if bias is None else _addends(bias, factors, node, root)
    else:
        yield alone


def _is_full(node: Any, root: fx.Node) -> bool:
    value = example(node)
    return (
        isinstance(value, Tensor)
        and value.dtype in AUTOCAST_DTYPES
        and value.device == example(root).device
        and are_equal(value.numel(), example(root).numel())
    )


def _product(node: Any, factors: Sequence[Any]) -> tuple[Term, Any] | None:
    """Its term, and what else it adds."""
    if node.target is ops.gemm.default and not factors:
        given = named(node.target, node.args, node.kwargs)
        scales = given.pop("a_scale"), given.pop("b_scale")
        a, b, bias, _ = (given.pop(it) for it in ("a", "b", "bias", "out_dtype"))
        is_bare = (given.pop("alpha"), given.pop("beta")) == (1, 1) and not any(given.values())
        has_blocks = None not in scales and example(a).itemsize == 1 and example(b).dim() == 2
        has_blocks = has_blocks and all(
            _has_blocks(it, axis) for it, axis in zip(scales, (-1, -2), strict=True)
        )
        is_whole = has_blocks and have_one_shape(
            example(scales[0]).shape[:-1], example(a).shape[:-1]
        )
        return (Term(a, b, scales), bias) if is_bare and is_whole else None
    if node.target is sum_of_products or not is_product(node):
        return None
    term = Term(*node.args[-2:])
    sizes = [hint(example(it).numel()) for it in (node, *term[:2])]
    # A factor moves to the smaller operand, which is a pass over that.
    if None in sizes or (factors and example(node).is_cuda and min(sizes[1:]) > sizes[0]):  # type: ignore[type-var,operator]
        return None
    return (
        (term, node.args[0] if len(node.args) == 3 else None) if may_move(factors, node) else None
    )


def may_move(factors: Sequence[Any], product: fx.Node) -> bool:
    """Float16 has little range to spare for a factor in another place."""
    if example(product).dtype != torch.float16:
        return True
    return (
        all(not isinstance(it, fx.Node) for it in factors)
        and 2**-4 <= abs(math.prod(factors)) <= 2**4
    )


def _has_blocks(scale: fx.Node, axis: int) -> bool:
    return example(scale).dim() > 1 and (hint(example(scale).shape[axis]) or 0) > 1


def _groups(products: list[_Addend]) -> list[list[_Addend]]:
    """Each is led by its deepest term. One that is not worth making falls apart."""
    groups: list[list[_Addend]] = []
    for addend in sorted(products, key=lambda it: it.node):
        if group := next((it for it in groups if _may_join(addend, it)), None):
            group.append(addend)
        else:
            groups.append([addend])
    for group in groups:
        group.sort(
            key=lambda it: (not _term(it).scales, -(hint(example(_term(it).b).shape[0]) or 0))
        )
    return [part for it in groups for part in ([it] if _pays(it) else [[each] for each in it])]


def _may_join(addend: _Addend, group: list[_Addend]) -> bool:
    first, terms = group[0].node, [_term(it) for it in (*group, addend)]
    value, own = example(first), example(addend.node)
    deep = [it for it in terms if not it.is_shallow]
    return (
        value.dtype == own.dtype
        and are_equal(value.shape[-1], own.shape[-1])
        and len(deep) < (2 if any(it.scales for it in terms) else MAX_TERMS)
        # The first term's operands would have to be kept for that long.
        and not any(waits_for_wide_product(it, first) for it in terms[-1][:2])
    )


def _pays(group: list[_Addend]) -> bool:
    if len(group) == 1:
        return True
    value, lead = example(group[0].node), _term(group[0])
    if lead.scales:  # Only Hopper's float8 tiles take 16-bit terms.
        return value.itemsize == 2 and (value.is_cpu or _is_hopper(value.device))
    return (value.itemsize == 2 or value.is_cpu) and standing_of(lead).keeps_up


def _is_hopper(device: torch.device) -> bool:
    return any(it["family"] == "wgmma" for it in ops._tiles(device))


def _rebuilt(root: fx.Node, groups: list[list[_Addend]], others: list[_Addend]) -> fx.Node:
    dtype = example(root).dtype
    first, *rest = [_summed(root, it) for it in groups] + others
    total = edits.times(root, edits.cast(root, first.node, dtype), first.factors)
    for node, factors, shape, _ in rest:
        if isinstance(node, fx.Node) and isinstance(example(node), Tensor):
            wide = (
                torch.promote_types(dtype, example(node).dtype) if factors else example(node).dtype
            )
            node = edits.times(root, edits.cast(root, node, wide), factors)
        elif factors:
            node = edits.times(root, edits.call(root, aten.full_like.default, total, node), factors)
            shape = example(total).shape
        total = edits.call(root, aten.add.Tensor, edits.reshaped(root, total, shape), node)
    return edits.reshaped(root, edits.cast(root, total, dtype), example(root).shape)


def _summed(root: fx.Node, group: list[_Addend]) -> _Addend:
    """Without any bias, which is an addend of its own."""
    node, lead = group[0].node, _term(group[0])
    if len(group) == 1 and lead.scales:
        keywords = dict(zip(("a_scale", "b_scale"), lead.scales, strict=True))
        product = edits.call(
            node, node.target, *lead[:2], **keywords, out_dtype=example(node).dtype
        )
    elif len(group) == 1:
        product = edits.call(node, aten.mm.default, *lead[:2])
    else:
        first, *tail = [_scaled(root, it) for it in group]
        if shallow := [it for it in tail if it.is_shallow]:  # Each would take a step of its own.
            lefts, rights, _ = zip(*sorted(shallow, key=lambda it: it.a), strict=True)
            tail = [it for it in tail if not it.is_shallow]
            tail.append(Term(joined(root, lefts, 1), joined(root, rights, 0)))
        terms = [tuple(it) for it in (first, *tail)]
        product = edits.call(root, sum_of_products, terms, example(node).dtype)
    return _Addend(product, group[0].factors if len(group) == 1 else (), example(product).shape)


def _scaled(root: fx.Node, addend: _Addend) -> Term:
    """As matrices, with the factors."""
    a, b, scales = _term(addend)

    def as_rows(node: fx.Node) -> fx.Node:
        *batch, width = example(node).shape
        return edits.reshaped(root, node, (math.prod(batch), width))

    if scales:
        return Term(as_rows(a), b, (as_rows(scales[0]), scales[1]))
    # An adapter's own weight is cast anyway, and Inductor's kernel for that takes the factor in.
    if _term(addend).is_shallow or hint(example(b).numel()) <= hint(example(a).numel()):  # type: ignore[operator]
        return Term(a, edits.times(root, b, addend.factors))
    return Term(edits.times(root, a, addend.factors), b)


def _term(addend: _Addend) -> Term:
    assert addend.term
    return addend.term
