"""The specification of the ops: pure PyTorch, computed in float64 and rounded once.

These functions are differentiable and run on any device, slowly. They assume valid arguments, and
ignore those that only choose a kernel.
"""

import functools
import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

__all__ = ["TRANSFORMS", "gemm", "grouped_gemm"]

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


def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    alpha: complex = 1,
    beta: complex = 1,
    bias: Tensor | None = None,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    *,
    activation: str | None = None,
    a_transform: str | None = None,
    b_transform: str | None = None,
    c_transform: str | None = None,
    out_dtype: torch.dtype | None = None,
    precision: str | None = None,
    batch_invariant: bool = False,
    tile: str | None = None,
) -> Tensor:
    """What `torch_tilegemm.gemm` computes."""
    scales = [scale for scale in (a_scale, b_scale) if scale is not None]
    dtype = out_dtype or _default_dtype(a, b, scaled=bool(scales))
    wide = torch.int64 if dtype == torch.int32 else torch.float64

    left = _transformed(a_transform, a if a.dim() > 1 else a.unsqueeze(0))
    right = _transformed(b_transform, b if b.dim() > 1 else b.unsqueeze(1))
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
    b: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """What `torch_tilegemm.grouped_gemm` computes.

    An end is raised to the one before it, and lowered to the length of the axis.
    """
    product = functools.partial(gemm, activation=activation, out_dtype=out_dtype)
    dtype = out_dtype or _default_dtype(a, b, scaled=False)
    length = a.shape[0] if b.dim() == 3 else a.shape[1]
    ends = [0, *offsets.long().clamp(0, length).cummax(0).values.tolist()]
    groups = [slice(begin, end) for begin, end in itertools.pairwise(ends)]
    if b.dim() == 2:
        if not groups:
            return a.new_zeros(0, a.shape[0], b.shape[1], dtype=dtype)
        return torch.stack([product(a[:, group], b[group]) for group in groups])
    parts = [
        product(a[group], b[index], bias=None if bias is None else bias[index])
        for index, group in enumerate(groups)
    ]
    return torch.cat([*parts, a.new_zeros(length - ends[-1], b.shape[2], dtype=dtype)])


def _default_dtype(a: Tensor, b: Tensor, scaled: bool) -> torch.dtype:
    if a.dtype == b.dtype == torch.int8 and not scaled:
        return torch.int32
    if a.element_size() == b.element_size() == 1:
        return torch.bfloat16
    return torch.promote_types(a.dtype, b.dtype)


def _function(name: str) -> Callable[[Tensor], Tensor]:
    if name not in TRANSFORMS:
        raise ValueError(f"the transform is {name!r}, but must be one of {', '.join(TRANSFORMS)}")
    return TRANSFORMS[name]


def _times(scalar: complex, x: Tensor) -> Tensor:
    if scalar == 1:  # A complex multiplication by 1 would turn an infinity into a NaN.
        return x
    if x.dtype == torch.int64:
        return x * int(scalar.real)
    return x * (scalar if scalar.imag else scalar.real)


def _transformed(name: str | None, x: Tensor, wide: torch.dtype = torch.float64) -> Tensor:
    """The widened values of `x` after a transform, whose result is rounded to `x`'s type."""
    if x.is_complex():
        wide = torch.complex128
    if name is None:
        return x.to(wide)
    value = _function(name)(x.to(wide))
    if x.dtype == torch.float8_e4m3fn:  # It has no infinity, and saturates as integers do.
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
    if not dtype.is_floating_point or dtype.itemsize >= 4:
        return x.to(dtype)
    single = x.float()
    exact, nearest = x.detach(), single.detach()
    other = torch.nextafter(nearest, torch.where(exact > nearest, torch.inf, -torch.inf).float())
    moves = (nearest != exact) & nearest.isfinite() & (nearest.view(torch.int32) % 2 == 0)
    return torch.where(moves, single + (other - nearest), single).to(dtype)
