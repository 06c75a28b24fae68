"""The specification of the ops: pure PyTorch, computed in float64 and rounded once.

These functions are differentiable and run on any device, slowly. They assume valid arguments, and
ignore those that only choose a kernel. With `precision="float8"` they round the operands of the
forward product, which the ops do only where it pays.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

__all__ = ["TRANSFORMS", "dequantize", "fused_gemm", "gemm", "grouped_gemm", "quantize"]

_Transform = str | Callable[[Tensor], Tensor]

TRANSFORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "neg": torch.neg,
    "conj": torch.conj,
    "abs": torch.abs,
    "square": lambda x: x * x,
    "relu": torch.relu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
}
_WITHOUT_INFINITY = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)


def gemm(
    a: Tensor,
    b: Any,
    c: Tensor | None = None,
    alpha: complex = 1,
    beta: complex = 1,
    bias: Tensor | None = None,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    *,
    activation: _Transform | None = None,
    a_transform: _Transform | None = None,
    b_transform: _Transform | None = None,
    c_transform: _Transform | None = None,
    out_dtype: torch.dtype | None = None,
    precision: str | None = None,
    batch_invariant: bool = False,
    tile: str | None = None,
) -> Tensor:
    """What `torch_tilegemm.gemm` computes."""
    b = _values(b, a)
    dtype = out_dtype or _default_dtype(a, b, scaled=a_scale is not None or b_scale is not None)
    wide = torch.int64 if dtype == torch.int32 else torch.float64
    a_scale, b_scale = (x if x is None else x.double() for x in (a_scale, b_scale))

    left = _transformed(a_transform, a if a.dim() > 1 else a.unsqueeze(0))
    right = _transformed(b_transform, b if b.dim() > 1 else b.unsqueeze(1))
    if precision == "float8" and {a.dtype, b.dtype} <= {
        torch.float16,
        torch.bfloat16,
        torch.float32,
    }:
        left, right = _in_float8(left, (1, 128)), _in_float8(right, (128, 128))
    if a.is_floating_point() and a.dtype.itemsize == 1:  # Block scales act before the sum.
        if a_scale is not None and a_scale.dim() > 0 and a_scale.shape[-1] != 1:
            left, a_scale = left * _spread_scales(a_scale, left.shape), None
        if b_scale is not None and b_scale.dim() > 1 and b_scale.shape[-2] != 1:
            right, b_scale = right * _spread_scales(b_scale, right.shape), None
        elif b_scale is not None and b_scale.dim() > 1:
            b_scale = _spread_scales(b_scale, right.shape)
    scales = [scale for scale in (a_scale, b_scale) if scale is not None]
    if alpha == 0:
        unread = torch.ones((), dtype=torch.bool, device=a.device)
        left, right = left.masked_fill(unread, 0), right.masked_fill(unread, 0)
    product_dtype = torch.promote_types(left.dtype, right.dtype)
    total = left.to(product_dtype) @ right.to(product_dtype)
    if a.dtype == b.dtype == torch.int8:
        total = total.to(torch.int64).to(torch.int32).to(wide)

    total = _times(alpha, total)
    for scale in scales:
        total = total * (scale.squeeze() if scale.numel() == 1 else scale)
    if a.dim() == 1:
        total = total.squeeze(-2)
    if b.dim() == 1:
        total = total.squeeze(-1)
    if c is not None and beta != 0:
        total = total + _times(beta, _transformed(c_transform, c, wide))
    if bias is not None:
        total = total + _transformed(None, bias if b.dim() > 1 else bias.squeeze(0), wide)
    if activation is not None:
        total = _function(activation)(total).resolve_conj()
    return _rounded(total, dtype).contiguous()


def grouped_gemm(
    a: Tensor,
    b: Any,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    activation: _Transform | None = None,
    out_dtype: torch.dtype | None = None,
    precision: str | None = None,
    batch_invariant: bool = False,
    tile: str | None = None,
) -> Tensor:
    """What `torch_tilegemm.grouped_gemm` computes.

    An end is raised to the one before it, and lowered to the length of the axis.
    """
    b = _values(b, a)
    precision = precision if b.dim() == 3 else None  # Groups along the sum are never quantised.
    product = functools.partial(
        gemm, activation=activation, out_dtype=out_dtype, precision=precision
    )
    dtype = out_dtype or _default_dtype(a, b, scaled=False)
    length = a.shape[0] if b.dim() == 3 else a.shape[1]
    *groups, rest = _groups(offsets, length)
    if b.dim() == 2:
        if not groups:
            return a.new_zeros(0, a.shape[0], b.shape[1], dtype=dtype)
        return torch.stack([product(a[:, group], b[group]) for group in groups])
    parts = [
        product(a[group], b[index], bias=None if bias is None else bias[index])
        for index, group in enumerate(groups)
    ]
    return torch.cat([*parts, a.new_zeros(length - rest.start, b.shape[2], dtype=dtype)])


def fused_gemm(
    a: Tensor | Sequence[Tensor],
    b: Any,
    epilogue: Callable[..., Any],
    *inputs: Tensor | float,
    offsets: Tensor | None = None,
    a_scale: Tensor | None = None,
    b_scale: Tensor | Sequence[Tensor] | None = None,
    out_dtype: torch.dtype | Sequence[torch.dtype | None] | None = None,
    precision: str | None = None,
    batch_invariant: bool = False,
    tile: str | None = None,
) -> Any:
    """What `torch_tilegemm.fused_gemm` computes."""
    lefts = [a] if isinstance(a, Tensor) else list(a)
    is_pair = isinstance(b if isinstance(a, Tensor) else b[0], Sequence)
    sums = [[it] if isinstance(a, Tensor) else it for it in (b if is_pair else [b])]
    rights = [[*map(_values, each, lefts)] for each in sums]
    floating = _default_dtype(lefts[0], rights[0][0], scaled=True)
    b_scales = list(b_scale) if isinstance(b_scale, Sequence) else [b_scale] * len(rights)
    reductions, length = _Reductions(), len(lefts[0])

    def run(
        lefts: list[Tensor], rights: list[Any], b_scales: list[Any], a_scale: Any, *inputs: Any
    ) -> Any:
        pairs = zip(rights, b_scales, strict=True)
        products = [_sum(lefts, terms, a_scale, scale, precision) for terms, scale in pairs]
        wide = [
            x.double() if isinstance(x, Tensor) and x.is_floating_point() else x for x in inputs
        ]
        with reductions:
            return epilogue(*products, *wide)

    if offsets is None:
        returned = run(lefts, rights, b_scales, a_scale, *inputs)
        results = _listed(returned)
    else:
        b_scales = [
            x.reshape(len(x), 1, -1) if x is not None and x.numel() > 1 and x.dim() < 3 else x
            for x in b_scales
        ]
        *groups, rest = _groups(offsets, length)
        parts = []
        for index, rows in [*enumerate(groups), (None, slice(0, 0))]:  # The last gives the forms.
            cut = functools.partial(_of_group, index, rows)
            operands = [it[rows] for it in lefts], [[*map(cut, terms)] for terms in rights]
            part = run(*operands, [*map(cut, b_scales)], *map(cut, (a_scale, *inputs)))
            parts.append(_listed(returned := part))
        results = _listed(returned)

    dims = [reductions.dim_of(result) for result in results]
    if offsets is not None:
        pieces = zip(*parts, strict=True)
        results = [
            _joined(x, dim, length - rest.start) for x, dim in zip(pieces, dims, strict=True)
        ]
    dtypes = out_dtype if isinstance(out_dtype, Sequence) else [out_dtype] * len(results)
    for index, (result, dim, dtype) in enumerate(zip(results, dims, dtypes, strict=True)):
        usual = floating if result.is_floating_point() else result.dtype
        usual = torch.promote_types(floating, torch.float32) if dim else usual
        results[index] = _rounded(result, dtype or usual).contiguous()
    return results[0] if isinstance(returned, Tensor) else tuple(results)


def quantize(
    x: Tensor, block: tuple[int, int] = (1, 128), dtype: torch.dtype = torch.float8_e4m3fn
) -> tuple[Tensor, Tensor]:
    """What `torch_tilegemm.quantize` computes. Here float32 is part of the rule."""
    x = x.detach().float()
    x = x.masked_fill(x.isinf(), math.nan)
    padding = 0, -x.shape[-1] % block[1], 0, -x.shape[-2] % block[0]
    sizes = functional.pad(x.abs().nan_to_num(), padding)
    rows, columns = sizes.shape[-2] // block[0], sizes.shape[-1] // block[1]
    largest = sizes.reshape(*x.shape[:-2], rows, block[0], columns, block[1]).amax((-3, -1))
    # On a GPU, a Python divisor would become a multiplication, whose last bit decides ties.
    scales = largest.clamp(min=2.0**-110) / torch.full_like(largest, torch.finfo(dtype).max)
    return (x * _spread_scales(scales.reciprocal(), x.shape)).to(dtype), scales


def dequantize(weight: Any, dtype: torch.dtype = torch.float32) -> Tensor:
    """What a `QuantizedWeight` stands for. Here float32 is part of the rule, but for float64."""
    wide = torch.float64 if dtype == torch.float64 else torch.float32
    table = torch.tensor(weight.table, dtype=torch.float32, device=weight.device).to(wide)
    halves = weight.codes % 16, weight.codes // 16
    codes = torch.stack(halves[::-1] if weight.high_first else halves, -1).flatten(-2)
    group = codes.shape[-1] // max(1, weight.scales.shape[-1])
    values: Tensor = table[codes.long()] * weight.scales.to(wide).repeat_interleave(group, -1)
    return (values.mT if weight.is_transposed else values).to(dtype)


def _values(b: Any, a: Tensor) -> Tensor:
    return b if isinstance(b, Tensor) else dequantize(b, a.dtype)


def _sum(
    lefts: list[Tensor], rights: list[Tensor], a_scale: Any, b_scale: Any, precision: Any
) -> Any:
    """Only the deepest term is rounded to float8."""
    deepest = max(range(len(lefts)), key=lambda it: lefts[it].shape[-1])
    options: Any = {"a_scale": a_scale, "b_scale": b_scale, "out_dtype": torch.float64}
    products = [
        gemm(a, b, precision=precision if index == deepest else None, **options)
        for index, (a, b) in enumerate(zip(lefts, rights, strict=True))
    ]
    return functools.reduce(torch.add, products)


def _spread_scales(scales: Tensor, shape: Sequence[int]) -> Tensor:
    """Repeats each block's scale, so that they broadcast to values of that shape."""
    scales = torch.atleast_2d(scales)
    for dim in (-2, -1):
        if scales.shape[dim] not in (1, shape[dim]):
            scales = scales.repeat_interleave(128, dim).narrow(dim, 0, shape[dim])
    return scales


def _in_float8(x: Tensor, block: tuple[int, int]) -> Tensor:
    """The gradient passes straight through the rounding."""
    values, scales = quantize(x, block)
    return values.double() * _spread_scales(scales, x.shape) + (x - x.detach())


class _Reductions(TorchFunctionMode):
    """Notes which tensors are reductions, and gives the extremes of nothing a value."""

    def __init__(self) -> None:
        super().__init__()
        self._found: list[tuple[Tensor, int]] = []

    def dim_of(self, result: Tensor) -> int:
        """-1 or -2, or 0 for a full result."""
        return next((dim for tensor, dim in self._found if tensor is result), 0)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", "").removeprefix("special_"), kwargs or {}
        x = args[0] if args else kwargs.get("input")
        if name not in ("sum", "mean", "amax", "amin", "logsumexp"):
            result = function(*args, **kwargs)
            if isinstance(result, Tensor) and isinstance(x, Tensor) and self.dim_of(x):
                self._found.append((result, self.dim_of(x)))  # It was detached.
            return result
        dim = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis", -1))
        dim = (dim[0] if isinstance(dim, Sequence) else dim) % x.dim() - x.dim()
        args = (x.double(), *args[1:]) if args else args
        if name in ("amax", "amin") and x.shape[dim] == 0:
            result = torch.sum(*args, **kwargs) + (math.inf if name == "amin" else -math.inf)
        else:
            result = function(*args, **kwargs)
        self._found.append((result, dim))
        return result


def _listed(returned: Any) -> list[Tensor]:
    return [returned] if isinstance(returned, Tensor) else list(returned)


def _groups(offsets: Tensor, length: int) -> list[slice]:
    """The last holds what is past the last end."""
    ends = [0, *offsets.long().clamp(0, length).cummax(0).values.tolist(), length]
    return [slice(begin, end) for begin, end in itertools.pairwise(ends)]


def _of_group(index: int | None, rows: slice, x: Any) -> Any:
    if not isinstance(x, Tensor) or x.dim() < 2:
        return x
    if x.dim() == 2:
        return x if len(x) == 1 else x[rows]
    return x.new_zeros(x.shape[1:]) if index is None else x[index % len(x)]


def _joined(pieces: Sequence[Tensor], dim: int, blank_rows: int) -> Tensor:
    if dim == -2:
        return torch.stack(tuple(pieces))[:-1]
    return torch.cat([*pieces, pieces[-1].new_zeros(blank_rows, *pieces[-1].shape[1:])])


def _default_dtype(a: Tensor, b: Tensor, scaled: bool) -> torch.dtype:
    if a.dtype == b.dtype == torch.int8 and not scaled:
        return torch.int32
    if a.element_size() == b.element_size() == 1:
        return torch.bfloat16
    return torch.promote_types(a.dtype, b.dtype)


def _function(name: _Transform) -> Callable[[Tensor], Tensor]:
    if callable(name):
        return lambda x: name(x.clone()).to(x.dtype)
    if name not in TRANSFORMS:
        raise ValueError(f"the transform is {name!r}, but must be one of {', '.join(TRANSFORMS)}")
    return TRANSFORMS[name]


def _times(scalar: complex, x: Tensor) -> Tensor:
    if scalar == 1:  # A complex multiplication by 1 would turn an infinity into a NaN.
        return x
    if x.dtype == torch.int64:
        return x * int(scalar.real)
    return x * (scalar if scalar.imag else scalar.real)


def _transformed(name: _Transform | None, x: Tensor, wide: torch.dtype = torch.float64) -> Tensor:
    """The widened values of `x` after a transform, whose result is rounded to `x`'s type."""
    if x.is_complex():
        wide = torch.complex128
    if name is None:
        return x.to(wide)
    value = _function(name)(x.to(wide))
    if x.dtype in _WITHOUT_INFINITY:  # They saturate, as integers do.
        value = value.clamp(torch.finfo(x.dtype).min, torch.finfo(x.dtype).max)
    elif x.dtype == torch.bool:
        value = value.round()
    elif not x.is_floating_point() and not x.is_complex():
        limits = torch.iinfo(x.dtype)
        value = value.round().clamp(limits.min, math.floor(math.nextafter(limits.max + 1, 0)))
    return _rounded(value, x.dtype).to(wide)


def _rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`, except that PyTorch reaches narrow types through float32, rounding twice.

    The first rounding does no harm if every inexact value goes to its odd neighbour.
    """
    if not dtype.is_floating_point or dtype.itemsize >= 4 or not x.is_floating_point():
        return x.to(dtype)
    single = x.float()
    exact, nearest = x.detach(), single.detach()
    other = torch.nextafter(nearest, torch.where(exact > nearest, torch.inf, -torch.inf).float())
    moves = (nearest != exact) & nearest.isfinite() & (nearest.view(torch.int32) % 2 == 0)
    return torch.where(moves, single + (other - nearest), single).to(dtype)
