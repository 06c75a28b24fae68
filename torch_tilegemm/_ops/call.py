"""Checks a call's arguments, finds its program, and hands both to the op."""

import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._program import ahead
from .._program.graph import MAX_NUMBERS, MAX_TENSORS, dtype_of
from .._program.table import NARROW_FLOATS, TYPES
from .._program.trace import Kind, Traced, TraceKey, frozen, program_of
from .._program.trace.fingerprint import fingerprint
from .._program.trace.function import traced
from .._program.trace.isolation import is_exporting, never_compiled
from .._program.trace.number import INT64
from . import vendor
from .binding import choices, ops
from .operands import autocast, product_shape, product_types, type_of_b
from .scales import sort_scales
from .terms import Lefts, Rights, Term, as_arguments, terms_of

Function = Callable[..., Any]
Input = Tensor | float
OutDtype = torch.dtype | Sequence[torch.dtype | None] | None

MAX_INPUTS = 8
_INPUT_NAMES = tuple(f"inputs[{index}]" for index in range(MAX_INPUTS))
_MOST_REPEATED = 4096
_INPUT_DTYPES = frozenset(map(dtype_of, TYPES | NARROW_FLOATS))
_fused_gemm = ops._fused_gemm.default
# Less one Python frame, for code that is never compiled.
_bare_fused_gemm, _bare_fused_gemm_into = _fused_gemm._op, ops._fused_gemm_into.default._op
_repeated: dict[Hashable, Traced] = {}


class Call(NamedTuple):
    """The arguments of `_fused_gemm`, and how its results become the caller's."""

    a: Tensor | None
    b: list[Tensor]
    program: Traced
    tensors: list[Tensor]
    numbers: list[float]
    options: tuple[Any, ...]
    given: tuple[Sequence[str], tuple[Any, ...]]
    """The names of the caller's inputs; then those inputs, and the scales that became inputs."""
    added_dims: int = 0
    """How many leading dimensions of size 1 the op's results have, and the caller's don't."""
    keywords: dict[str, Any] | None = None
    """For further terms, and 4-bit weights."""

    @property
    def device(self) -> torch.device:
        return [*self.b, *self.tensors][0].device

    def arguments(self) -> tuple[Any, ...]:
        return self.a, self.b, self.program.text, self.tensors, self.numbers, *self.options

    def run(self) -> Any:
        try:
            results = _fused_gemm(*self.arguments(), **self.keywords or {})
        except RuntimeError as error:  # The op numbers the tensors, and knows no other names.
            names = _tensor_names(*self.given)
            error.args = (re.sub(r"inputs\[(\d)\]", lambda it: names[int(it[1])], str(error)),)
            raise
        if self.added_dims:
            results = [result[(0,) * self.added_dims] for result in results]
        return tuple(results) if self.program.returns_tuple else results[0]


def lower(
    a: Lefts,
    b: Rights,
    epilogue: Function,
    inputs: Sequence[Input],
    offsets: Tensor | None = None,
    a_scale: Tensor | None = None,
    b_scale: Tensor | Sequence[Tensor] | None = None,
    out_dtype: OutDtype = None,
    precision: str | None = None,
    batch_invariant: bool = False,
    tile: str | None = None,
    *,
    formula_names: Sequence[str] | None = None,
) -> Call:
    """Takes the arguments of `fused_gemm`.

    For `gemm`'s formula, `formula_names` names the inputs, and the caller has seen to autocast.
    """
    if len(inputs) > MAX_INPUTS:
        raise RuntimeError(f"fused_gemm has {len(inputs)} inputs, but takes at most {MAX_INPUTS}")
    is_transform, grouped = formula_names is not None, offsets is not None
    given: Any = formula_names or _INPUT_NAMES, (*inputs, None, None)
    terms = terms_of(a, b)
    if torch._C._is_any_autocast_enabled() and not is_transform:
        terms = [Term(autocast(term.a), [autocast(it) for it in term.b]) for term in terms]
    a, rights = terms[0]
    tensors, numbers, kinds = _sorted_inputs(inputs)
    arithmetic, floating_dtype = product_types(a.dtype, type_of_b(a, rights[0]))
    if out_dtype is not None and isinstance(out_dtype, Sequence):
        out_dtype = tuple(out_dtype)
    # torch.export can save only a list that has elements, all of one type.
    mends = is_exporting() and len({*kinds} & {bool, int, float}) != 1
    mends = mends or object in kinds
    sent = _only_integers(inputs, kinds) if mends else numbers
    common = arithmetic, len(rights), kinds, floating_dtype, out_dtype, is_transform, mends
    ranks = (2,) if grouped else (a.dim(), rights[0].dim())

    if min(ranks) < 2:  # Such a product is too small to gain from fusing, and lacks an axis.
        keywords = {"out_dtype": arithmetic, "tile": tile, **choices(precision, batch_invariant)}
        products = _products(a, rights, b_scale, a_scale=a_scale, **keywords)
        key = TraceKey(*common, rank=products[0].dim(), products_are_stored=True)
        program = program_of(epilogue, key, numbers)
        _check_shapes(program, tensors, _tensor_names(*given), products[0].shape)
        added = max(2 - key.rank, 0)
        matrices = [x[(None,) * added] for x in tensors + products]
        return Call(None, [], program, matrices, sent, (None, None, batch_invariant), given, added)

    options: tuple[Any, ...] = offsets, precision, batch_invariant, tile
    scales: list[Tensor] = []
    if a_scale is not None or b_scale is not None:
        plain, blocks = sort_scales(a, rights, a_scale, b_scale, grouped)
        if blocks and len(terms) > 1:
            raise RuntimeError(
                "a_scale or b_scale holds block scales, but a sum of terms takes none"
            )
        scales, options = [x for x in plain if x is not None], options + blocks
        given = given[0], (*inputs, *plain)
    program = program_of(epilogue, TraceKey(*common, max(ranks), len(scales)), numbers)
    if program.shaped_by:
        shape = product_shape(a, rights[0], grouped)
        _check_shapes(program, tensors, _tensor_names(*given), shape, grouped)
    left, stored, keywords = as_arguments(terms)
    return Call(left, stored, program, tensors + scales, sent, options, given, 0, keywords)


@never_compiled
def run_plain(
    a: Any,
    b: Any,
    epilogue: Function,
    inputs: Sequence[Input],
    **options: Any,
) -> Any:
    """`lower(...).run()` with no options but `choices`. It skips `lower` for a repeated call."""
    tensors: tuple[Tensor, ...] = ()
    numbers: tuple[float, ...] = ()
    try:
        rights: Any = (b,) if (is_one := isinstance(b, Tensor)) else b
        if torch._C._is_any_autocast_enabled():
            a, rights = autocast(a), [*map(autocast, rights)]
        identity, first = fingerprint(epilogue), rights[0]
        key: Any = identity, torch.get_default_dtype(), is_one or (len(rights),)
        key += a.dtype, a.ndim, first.dtype, first.ndim
        for x in inputs:
            if type(x) is not float and isinstance(x, Tensor):
                tensors += (x,)
                key += (x.dtype,)
            else:
                numbers += (x,)
                key += (type(x),)
        program = _repeated.get(key)
        if program and (not program.answers or program.suits(numbers)):
            results = _bare_fused_gemm(a, rights, program.text, tensors, numbers, **options)
            return tuple(results) if program.returns_tuple else results[0]
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        identity = None  # The long way raises it again, in the caller's words.
    call = lower(a, b, epilogue, inputs, **options)
    program = call.program
    is_plain = call.b and not call.keywords and not program.shaped_by
    if identity is not None and is_plain and call.numbers == [*numbers]:
        if len(_repeated) >= _MOST_REPEATED:
            _repeated.clear()
        _repeated[key] = program
    return call.run()


@never_compiled
def run_into(
    outputs: Sequence[Tensor],
    a: Any,
    b: Any,
    function: Function,
    *inputs: Input,
    by_vendor: bool = False,
    **options: Any,
) -> None:
    """`fused_gemm` for the library's own use: into `outputs`, with no autograd or autocast.

    With no `a` and `b`, the function takes only the inputs. Every result is broadcast to the whole
    shape first. With `fills_rest=False`, the rows past the last group are left as they are.
    `by_vendor`, the vendor stores the products first, and those rows are undefined.
    """
    tensors, numbers, kinds = _sorted_inputs(inputs)
    terms = [] if a is None else terms_of(a, b)
    a, rights = terms[0] if terms else (None, [])
    shaping = tensors if a is None else [a, rights[0]]
    rank = 2 if options.get("offsets") is not None else max([x.ndim for x in shaping])
    dtypes = tuple([output.dtype for output in outputs])
    is_wide = torch.float64 in (kinds if a is None else (a.dtype, type_of_b(a, rights[0])))
    arithmetic = torch.float64 if is_wide else torch.float32
    key = TraceKey(arithmetic, len(rights), kinds, arithmetic, dtypes, False, False, rank)
    text = traced(function, fingerprint(function), key, numbers).text
    if by_vendor and a is not None:
        outputs, text, stored = vendor.store_products(outputs, a, rights, text, options["offsets"])
        terms, tensors, options = [], tensors + stored, {}
    a, rights, keywords = as_arguments(terms)
    try:
        _bare_fused_gemm_into(outputs, a, rights, text, tensors, numbers, **options, **keywords)
    except ahead.StillCompilingError:
        if not ahead.caller.is_rehearsing:
            raise


@frozen
def bare(sums: Tensor) -> Tensor:
    return sums


def _sorted_inputs(inputs: Sequence[Input]) -> tuple[list[Tensor], list[float], tuple[Kind, ...]]:
    tensors: list[Tensor] = []
    numbers: list[Any] = []
    kinds: list[Kind] = []
    for x in inputs:
        if type(x) is float:
            numbers.append(x)
            kinds.append(float)
        elif isinstance(x, Tensor) and (dtype := x.dtype) in _INPUT_DTYPES:
            tensors.append(x)
            kinds.append(dtype)
        else:
            numbers.append(x)
            kinds.append(_kind_of_number(x, len(kinds)))
    if len(tensors) > MAX_TENSORS or len(numbers) > MAX_NUMBERS:
        raise RuntimeError(
            f"a program takes {MAX_TENSORS} tensors and {MAX_NUMBERS} numbers at most"
        )
    return tensors, numbers, tuple(kinds)


def _kind_of_number(x: object, index: int) -> type:
    if isinstance(x, (float, torch.SymFloat)):
        return float
    if isinstance(x, (bool, torch.SymBool)):
        return bool
    if isinstance(x, (int, torch.SymInt)):
        may_be_symbolic = isinstance(x, torch.SymInt) or torch.compiler.is_compiling()
        return int if may_be_symbolic or INT64.start <= x < INT64.stop else object
    found = f"{x.dtype} tensor" if isinstance(x, Tensor) else type(x).__name__
    raise TypeError(
        f"inputs[{index}] is a {found}, but must be a real number, or a tensor that is floating, "
        "bool, uint8 or a signed integer"
    )


def _only_integers(inputs: Sequence[Input], kinds: Sequence[Kind]) -> list[Any]:
    pairs = zip(inputs, kinds, strict=True)
    return [x if kind is int else 0 for x, kind in pairs if not isinstance(x, Tensor)] or [0]


def _tensor_names(names: Sequence[str], given: Sequence[Any]) -> list[str]:
    labels = [*names[: len(given) - 2], "a_scale", "b_scale"]
    return [label for label, x in zip(labels, given, strict=True) if isinstance(x, Tensor)]


def _products(a: Tensor, rights: list[Any], b_scale: Any, **keywords: Any) -> list[Tensor]:
    def product(b: Any, scale: Any) -> Any:
        if isinstance(b, Tensor):
            return ops.gemm(a, b, b_scale=scale, **keywords)
        return lower(a[None], b, bare, (), b_scale=scale, **keywords).run().squeeze(-2)

    if rights[0].shape != rights[-1].shape or type_of_b(a, rights[0]) != type_of_b(a, rights[-1]):
        found = " and ".join([f"{tuple(each.shape)} {type_of_b(a, each)}" for each in rights])
        raise RuntimeError(f"b holds {found}, but a pair must have one shape and type")
    with torch.autocast("cuda" if a.is_cuda else "cpu", enabled=False):
        scales = b_scale if isinstance(b_scale, (tuple, list)) else [b_scale] * len(rights)
        return [product(x, y) for x, y in zip(rights, scales, strict=True)]


def _check_shapes(
    program: Traced,
    tensors: list[Tensor],
    names: list[str],
    shape: Sequence[int],
    grouped: bool = False,
) -> None:
    shape = tuple(shape)
    shapes = [(shape[0], x.shape[2]) if grouped and x.dim() == 3 else x.shape for x in tensors]
    for index, own in enumerate(shapes):
        sizes = zip(reversed(own), reversed(shape), strict=False)
        if len(own) > len(shape) or any(size != 1 and size != full for size, full in sizes):
            raise RuntimeError(
                f"{names[index]} is {tuple(own)}, but must broadcast to the product, {shape}"
            )
    for sources in program.shaped_by:
        found = tuple(torch.broadcast_shapes(*[shapes[index] for index in sources]))
        if found != shape:
            raise RuntimeError(
                f"the function returns or reduces a value of shape {found}, but each must have "
                f"the product's, {shape}"
            )
