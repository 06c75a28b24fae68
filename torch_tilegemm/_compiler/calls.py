"""Turns a product, and its region if it has one, into a call of our ops."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from .._ops import terms as op_terms
from .._ops.binding import ops
from .._ops.quantized_weight import taken_apart
from .._program.compile import can_compile
from .._program.graph import MAX_RESULTS, MAX_TENSORS, parse
from .._program.trace.isolation import isolated
from .._program.variant import Variant
from . import edits, replay
from .four_bit import weight_of
from .nodes import CAST, RESHAPES, are_equal, example, hinted, scaling_of
from .operands import is_turned, joined
from .region import Region, is_elementwise
from .terms import Term, standing_of, sum_of_products, terms_of

aten = torch.ops.aten

_MANY_ROWS = 1024  # The tile for fewer can be several times too slow for a long input.


def call_alone(product: Any) -> str:
    """For one that has no region. Says what it has done."""
    if product.target is sum_of_products:
        text, operands = replay.bare_program(example(product).dtype), _operands(product, [product])
        options = _plan(product, text, [], operands)[0]
        fused = edits.call(
            product, ops._fused_gemm.default, *operands[:2], text, [], [], **operands[2], **options
        )
        product.replace_all_uses_with(edits.call(product, operator.getitem, fused, 0))
        return _name([product])
    has_bias = product.target is aten.addmm.default
    is_encoded = not isinstance(weight_of(product.args[-1]), fx.Node)
    if not (is_encoded or standing_of(terms_of(product)[0]).wins) or (
        has_bias and not _has_plain_bias(product)
    ):
        return "a product left to the vendor, with nothing to gain"
    last, options = product, {"bias": product.args[0]} if has_bias else {}
    scaling = scaling_of(next(iter(product.users))) if len(product.users) == 1 else None
    if scaling and not has_bias and not isinstance(scaling[1], fx.Node) and scaling[1] != 0:
        last, options = next(iter(product.users)), {"alpha": scaling[1]}
    last.replace_all_uses_with(_gemm(product, **options))
    return f"{_name([product])} on our kernels"


def call_with_region(region: Region) -> str | None:
    """Says what it has done, if anything. Otherwise it may leave dead nodes."""
    last, stored = region.products[-1], {it: _stored_as(it) for it in region.results()}
    results = [*dict.fromkeys(stored.values()), *region.column_sums]
    if not 0 < len(results) <= MAX_RESULTS or len(region.inputs) > MAX_TENSORS:
        return None
    work = [it for it in region.nodes if is_elementwise(it)]

    if last.target is aten.mm.default and work == results and _only_widens(work):
        values, note = [_gemm(last, out_dtype=torch.float32)], "a product stores float32 itself"
    else:
        try:
            text = replay.program_of(region, results)
        except RuntimeError:
            return None
        inputs = [edits.reshaped(last, x, shape) for x, shape in region.inputs.items()]
        a, b, keywords = operands = _operands(last, region.products)
        options, variant = _plan(last, text, inputs, operands)
        if variant and not _pays(region, text, variant):
            return None
        fused = edits.call(
            last, ops._fused_gemm.default, a, b, text, inputs, [], **keywords, **options
        )
        values = [edits.call(last, operator.getitem, fused, i) for i in range(len(results))]
        steps = (it.operation for it in parse(text).nodes if it.arguments)
        names = dict.fromkeys(it for it in steps if it != "detach")
        what = [*names, *["column sums"] * bool(region.column_sums)] or ["a cast"]
        note = f"{_name(region.products)} with {', '.join(what)}"

    for node, result in (stored | {it: it for it in region.column_sums}).items():
        new = edits.reshaped(node, values[results.index(result)], example(node).shape)
        node.replace_all_uses_with(new, lambda user: user not in region.nodes)
    return note


def _name(products: Sequence[fx.Node]) -> str:
    terms = max(map(terms_of, products), key=len)
    kind = "product" if isinstance(weight_of(terms[0].b), fx.Node) else "4-bit product"
    if len(terms) == 1:
        return f"a pair of {kind}s" if len(products) == 2 else f"a {kind}"
    return f"{'a pair of sums' if len(products) == 2 else 'a sum'} of {len(terms)} {kind}s"


def _gemm(product: Any, **options: Any) -> fx.Node:
    a, b = product.args[-2:]
    (codes,), encodings, decoding = taken_apart([weight_of(b)])
    if encodings:
        return edits.call(
            product, ops._encoded_gemm.default, a, codes, encodings, decoding, **options
        )
    return edits.call(product, ops.gemm.default, a, b, **options)


def _operands(before: fx.Node, products: Sequence[fx.Node]) -> tuple[Any, Any, dict[str, Any]]:
    """The op's `a` and `b`, and its keywords."""
    sums = [terms_of(it) for it in products]
    shared = 0
    while all(shared < len(it) and it[shared].a is sums[-1][shared].a for it in sums[::-1]):
        shared += 1
    lefts: list[Any] = [it.a for it in sums[0][:shared]]
    terms = [op_terms.Term(a, [weight_of(it[i].b) for it in sums]) for i, a in enumerate(lefts)]
    if own := [(slot, term) for slot, it in enumerate(sums) for term in it[shared:]]:
        terms.append(_one_tail(before, own))
    a, b, keywords = op_terms.as_arguments(terms)
    if scales := [it[0].scales for it in sums if it[0].scales]:
        given = scales[0][0], *(it[1] for it in scales)
        keywords |= dict(zip(("a_scale", "b_scale", "second_b_scale"), given, strict=False))
    return a, b, keywords


def _one_tail(before: fx.Node, own: list[tuple[int, Term]]) -> op_terms.Term:
    """For the shallow terms that only one of a pair has. Each `b` is zero in the other's rows."""
    depths = [sum(example(term.b).shape[0] for at, term in own if at == slot) for slot in (0, 1)]

    def padded(slot: int) -> fx.Node:
        if not depths[slot]:
            return edits.call(before, aten.full_like.default, padded(1 - slot), 0)
        b: Any = joined(before, [term.b for at, term in own if at == slot], 0)
        zeros = [depths[0], 0] if slot else [0, depths[1]]
        if example(b).stride(-1) == 1:
            return edits.call(before, aten.constant_pad_nd.default, b, [0, 0, *zeros], 0.0)
        rows = b.args[0] if is_turned(b) else edits.call(before, aten.permute.default, b, [1, 0])
        rows = edits.call(before, aten.constant_pad_nd.default, rows, zeros, 0.0)
        return edits.call(before, aten.permute.default, rows, [1, 0])

    return op_terms.Term(joined(before, [term.a for _, term in own], 1), [padded(0), padded(1)])  # type: ignore[arg-type]


def _plan(product: fx.Node, text: str, inputs: Any, operands: Any) -> tuple[dict[str, Any], str]:
    """The call's further options, and its kernel's variant. A CPU has none."""
    with isolated():
        tensors, (a, b, keywords) = fx.map_arg((inputs, operands), lambda it: hinted(example(it)))
        plans = ops._plans(
            example(product).device, False, a, b, program=text, inputs=tensors, **keywords
        )
    if not plans:
        return {}, ""
    plan, variant, *_ = plans[0]
    # Each further tile that other lengths chose would stall the run while it compiles.
    keeps_tile = isinstance(example(product).shape[0], torch.SymInt) and len(a) >= _MANY_ROWS
    return {"tile": plan["tile"]} if keeps_tile else {}, variant


def _pays(region: Region, text: str, variant: str) -> bool:
    last = example(region.products[-1])
    # With a matrix that is wider than the operands, a program gains nothing on Inductor's kernel.
    matrices = [
        it for it, shape in region.inputs.items() if not any(are_equal(x, 1) for x in shape)
    ]
    if any(example(it).itemsize > last.itemsize for it in (*matrices, *region.results())):
        return False
    # After a split K, the program would be a kernel of its own again.
    with isolated():
        return Variant.parse(variant).tile != "epilogue" and can_compile(
            parse(text), variant, last.device
        )


def _has_plain_bias(node: fx.Node) -> bool:
    bias = example(node.args[0])
    return bias.dim() == 1 and are_equal(bias.shape[0], example(node).shape[1])


def _stored_as(node: Any) -> fx.Node:
    return _stored_as(node.args[0]) if node.target in RESHAPES else node


def _only_widens(work: Sequence[fx.Node]) -> bool:
    return len(work) == 1 and work[0].target is CAST and example(work[0]).dtype == torch.float32
