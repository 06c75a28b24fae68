"""A program's call, where the op's autograd kernel finds that a gradient is needed.

What backward reads is returned as further results, and backward calls only differentiable ops.
So a second derivative needs nothing more.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._program.gradient import (
    Forward,
    Readable,
    Step,
    Target,
    plan_backward,
    plan_forward,
    plan_unreduced,
)
from .._program.graph import Graph, Result, dtype_of, name_of, parse
from .._program.trace.isolation import never_compiled
from .binding import choices, ops
from .operands import is_column_major, product_shape, product_types, type_of_b
from .products import multiply
from .quantized_weight import values_of
from .terms import Term, as_arguments, from_arguments, in_terms
from .unfused import Groups, run_program


class _Form(NamedTuple):
    """What a gradient must match. The tensor itself may not have been saved."""

    shape: torch.Size
    dtype: torch.dtype
    is_column_major: bool


class _Call(NamedTuple):
    forward: Forward
    numbers: Sequence[float]
    precision: str | None
    batch_invariant: bool
    scales: Sequence[Tensor | None]
    shape: Sequence[int]
    operands: list[_Form]
    """`a` and each `b`, term by term."""
    inputs: list[_Form]
    targets: tuple[Target, ...]
    encodings: str | None
    decoding: Sequence[Tensor] | None


def run_differentiably(
    a: Tensor | None,
    b: Sequence[Tensor],
    program: str,
    inputs: Sequence[Tensor],
    numbers: Sequence[float],
    offsets: Tensor | None = None,
    precision: str | None = None,
    batch_invariant: bool = False,
    tile: str | None = None,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    second_b_scale: Tensor | None = None,
    tail: Sequence[Tensor] | None = None,
    encodings: str | None = None,
    decoding: Sequence[Tensor] | None = None,
) -> list[Tensor]:
    graph, operands = parse(program), [] if a is None else [a, *b, *(tail or ())]
    for x in (*operands, *inputs):
        if x.requires_grad and x.dtype.itemsize == 1:
            raise RuntimeError(
                f"a {name_of(x.dtype)} tensor requires a gradient, but can't have one"
            )
    terms = from_arguments(a, b, tail, encodings, decoding)
    forms = [_form(x, term.a) for term in terms for x in (term.a, *term.b)]
    shape = _shape(terms, inputs, offsets is not None)
    dtype = name_of(product_types(forms[0].dtype, forms[1].dtype)[1]) if terms else graph.arithmetic
    products = [
        slot
        for slot in range(len(b))
        if any(term.a.requires_grad or term.b[slot].requires_grad for term in terms)
    ]
    trained = [(i, x) for i, x in enumerate(inputs) if x.requires_grad]
    targets = (
        *(Target("product", slot, dtype) for slot in products),
        *(_target(i, x, shape, graph.arithmetic, offsets is not None) for i, x in trained),
    )
    options = numbers, precision, batch_invariant, (a_scale, b_scale, second_b_scale)
    forward, input_forms = plan_forward(program, targets, dtype), [_form(x, x) for x in inputs]
    call = _Call(forward, *options, shape, forms, input_forms, targets, encodings, decoding)
    results = _FusedGemm.apply(call, tile, offsets, *operands, *inputs)  # type: ignore[no-untyped-call]
    return [x.to(dtype_of(result.dtype)) for result, x in zip(graph.results, results, strict=False)]


class _FusedGemm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: _Call, tile: str | None, offsets: Tensor | None, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        forward, count = call.forward, len(call.operands)
        terms, inputs = _terms(call, tensors[:count]), tensors[count:]
        results = _run(call, forward.graph, terms, inputs, offsets, tile)

        # Each operand serves the gradient of the other side.
        needs: Any = in_terms(ctx.needs_input_grad[3 : 3 + count], forward.graph.products)
        wanted = [it for a, b in needs for it in (any(b), *[a] * len(b))]
        read = [Readable("input", i) for i in range(len(inputs))]
        read += [Readable("result", i) for i in range(len(results))]
        keeps = [x or forward.recomputes for x in wanted] + [x in forward.sources for x in read]
        pairs = zip([*tensors, *results], keeps, strict=True)
        ctx.save_for_backward(offsets, *(x if is_kept else None for x, is_kept in pairs))
        ctx.call, ctx.read = call, read
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    @never_compiled
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        count = len(ctx.call.operands)
        offsets, *saved = ctx.saved_tensors
        read = dict(zip(ctx.read, saved[count:], strict=True))
        with torch._C._DisableAutocast():
            backward = _Backward(ctx.call, offsets, _terms(ctx.call, saved[:count]), read)
            return None, None, None, *backward.run(gradients, ctx.needs_input_grad[3:])


def _terms(call: _Call, operands: Sequence[Any]) -> list[Term]:
    """Those of the operands that were not saved are None."""
    return in_terms(operands, call.forward.graph.products, call.encodings, call.decoding)


def _run(
    call: _Call,
    graph: Graph,
    terms: Sequence[Term],
    inputs: Sequence[Tensor],
    offsets: Tensor | None,
    tile: str | None = None,
) -> list[Tensor]:
    a, b, keywords = as_arguments(terms)
    options = offsets, call.precision, call.batch_invariant, tile, *(call.scales if terms else ())
    results: list[Tensor] = ops._fused_gemm.default(
        a, b, graph.text, inputs, call.numbers, *options, **keywords
    )
    return results


class _Backward:
    def __init__(
        self, call: _Call, offsets: Tensor | None, terms: list[Term], read: dict[Readable, Any]
    ) -> None:
        self._call, self._offsets, self._terms, self._read = call, offsets, terms, read
        self._arithmetic = dtype_of(call.forward.graph.arithmetic)

    def run(self, gradients: Sequence[Tensor | None], needs: Sequence[bool]) -> list[Tensor | None]:
        call = self._call
        arrived = {slot: x for slot, x in enumerate(gradients) if x is not None}
        for slot, gradient in arrived.items():
            self._receive(slot, call.forward.graph.results[slot], gradient)
        plan = plan_backward(call.forward, tuple(arrived), call.targets, self._offsets is not None)
        results = [x for step in plan.steps for x in self._step(step, next(iter(arrived.values())))]
        found = {
            target[:2]: self._read[place] if isinstance(place, Readable) else results[place]
            for target, place in plan.places.items()
        }
        operands = range(len(call.operands))
        products = {slot: x for (kind, slot), x in found.items() if kind == "product"}
        return [
            *(self._of_operand(i, products) if needs[i] else None for i in operands),
            *(_fitted(found.get(("tensor", i)), form) for i, form in enumerate(call.inputs)),
        ]

    def _receive(self, slot: int, result: Result, gradient: Tensor) -> None:
        """Makes a reduction's gradient, and its saved result, broadcast as its values did."""
        saved = Readable("result", slot)
        if result.reducer and not result.keepdim:
            gradient = gradient.unsqueeze(result.dim)
            if self._read[saved] is not None:
                self._read[saved] = self._read[saved].unsqueeze(result.dim)
        if result.reducer in ("mean", "amax", "amin"):
            gradient = self._shared_out(slot, result, gradient.to(self._arithmetic))
        self._read[Readable("gradient", slot)] = gradient

    def _shared_out(self, slot: int, result: Result, gradient: Tensor) -> Tensor:
        shape, groups = self._call.shape, None
        if self._offsets is not None and result.dim == -2:
            groups = Groups(self._offsets, shape[0])
        if result.reducer == "mean":
            return gradient / (groups.sizes.clamp_min(1)[:, None] if groups else shape[result.dim])
        # Another program may round differently, so the extremes are found again, among its values.
        with torch.no_grad():
            (values,) = self._step(plan_unreduced(self._call.forward, slot), gradient)
        if values.numel() == 0:
            return values
        if groups:
            is_extreme = values == groups.spread(groups.reduce(result.reducer, values)[:, None])
            ties = groups.reduce("sum", is_extreme.to(values.dtype))[:, None]
            return groups.spread(gradient / ties) * is_extreme
        extremes: Tensor = getattr(values, result.reducer)(result.dim, keepdim=True)
        is_extreme = values == extremes
        return gradient / is_extreme.sum(result.dim, keepdim=True) * is_extreme

    def _step(self, step: Step, like: Tensor) -> list[Tensor]:
        call, graph = self._call, step.graph
        tensors = [self._read[source] for source in step.sources]
        terms = self._terms if graph.products else []
        if not terms:
            tensors.append(like.new_empty((), dtype=self._arithmetic).expand(call.shape))
        if graph.fits_slots:
            return _run(call, graph, terms, tensors, self._offsets)
        operands = [values_of(it, term.a.dtype) for term in terms for it in (term.a, *term.b)]
        options = call.numbers, self._offsets, call.precision, call.batch_invariant
        return run_program(graph, operands, call.scales if terms else (), tensors, *options)

    def _of_operand(self, index: int, products: dict[int, Tensor]) -> Tensor | None:
        place, side = divmod(index, 1 + self._call.forward.graph.products)
        term, forms = self._terms[place], self._call.operands[index - side :]
        dtype = torch.promote_types(forms[0].dtype, forms[1].dtype)
        if side > 0:
            gradient = products.get(side - 1)
            return None if gradient is None else self._of_b(term.a, gradient.to(dtype), forms[side])
        if not products:
            return None
        # A pair's two shares meet unrounded, as do those of a batch that `a` was broadcast over.
        is_whole = forms[0].shape[:-1] == tuple(self._call.shape[:-1])
        gradients = [it.to(dtype) for it in products.values()]
        rights = [term.b[slot].mT for slot in products]
        out_dtype = forms[0].dtype if is_whole else self._arithmetic
        return _fitted(self._multiply(gradients, rights, out_dtype), forms[0])

    def _of_b(self, a: Tensor, gradient: Tensor, form: _Form) -> Tensor | None:
        if self._offsets is None and all(size == 1 for size in form.shape[:-2]):
            a, gradient = a.flatten(0, -2), gradient.flatten(0, -2)  # The batch joins the sum.
            is_whole = True
        else:
            is_whole = self._offsets is not None or form.shape[:-2] == gradient.shape[:-2]
        dtype = form.dtype if is_whole else self._arithmetic
        if form.is_column_major:
            total = self._multiply([gradient.mT], [a], dtype).mT
        else:
            total = self._multiply([a.mT], [gradient], dtype)
        return total.view(form.shape) if total.dim() < len(form.shape) else _fitted(total, form)

    def _multiply(self, lefts: list[Tensor], rights: list[Any], dtype: torch.dtype) -> Tensor:
        options = choices(self._call.precision, self._call.batch_invariant)
        return multiply(lefts, rights, dtype, self._offsets, **options)


def _form(x: Any, a: Tensor) -> _Form:
    return _Form(x.shape, type_of_b(a, x), isinstance(x, Tensor) and is_column_major(x))


def _shape(terms: Sequence[Term], inputs: Sequence[Tensor], grouped: bool) -> Sequence[int]:
    if not terms:
        return tuple(
            torch.broadcast_shapes(*(x.shape for x in inputs if not grouped or x.dim() < 3))
        )
    return product_shape(terms[0].a, terms[0].b[0], grouped)


def _target(slot: int, x: Tensor, shape: Sequence[int], arithmetic: str, grouped: bool) -> Target:
    """The kernel sums over one of the axes along which an input was broadcast."""
    rows, columns = (1, 1, *x.shape)[-2:]
    if (grouped and x.dim() == 3) or (rows != shape[-2] and columns == shape[-1]):
        return Target("tensor", slot, arithmetic, -2)
    if columns != shape[-1]:
        return Target("tensor", slot, arithmetic, -1)
    return Target("tensor", slot, name_of(x.dtype) if x.shape == tuple(shape) else arithmetic)


def _fitted(gradient: Tensor | None, form: _Form) -> Tensor | None:
    if gradient is None:
        return None
    if gradient.shape != form.shape:
        wide = torch.promote_types(gradient.dtype, torch.float32)
        gradient = gradient.to(wide).sum_to_size(form.shape)
    return gradient.to(form.dtype)
