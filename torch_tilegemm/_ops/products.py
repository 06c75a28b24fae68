"""Bare products for the library's own use, of any `b`. They are differentiable."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import call
from .binding import ops
from .operands import wide_type
from .quantized_weight import QuantizedWeight, taken_apart
from .terms import Right

_encoded_gemm: Callable[..., Tensor] = ops._encoded_gemm.default


def needs_gradient(*values: Any) -> bool:
    return torch.is_grad_enabled() and any(getattr(it, "requires_grad", False) for it in values)


def encoded_gemm(a: Tensor, b: QuantizedWeight, *arguments: Any, **options: Any) -> Tensor:
    """The formula that comes with the build, and so no gradient. `offsets` come before `c`."""
    (codes,), encodings, decoding = taken_apart([b])
    return _encoded_gemm(a, codes, encodings, decoding, *arguments, **options)


def multiply(
    lefts: Sequence[Tensor],
    rights: Sequence[Right],
    out_dtype: torch.dtype,
    offsets: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """The sum of the products, rounded once."""
    *earlier, (a, b) = zip(lefts, rights, strict=True)
    is_encoded = any(isinstance(it, QuantizedWeight) for it in rights)
    # Float32 is split, and float8 quantised, only in a product of its own.
    is_sum = bool(earlier) and a.dtype.itemsize == 2 and options.get("precision") != "float8"
    if is_sum or (is_encoded and needs_gradient(*lefts)):
        fused = call.lower(lefts, rights, call.bare, (), offsets, out_dtype=out_dtype, **options)
        return fused.run()  # type: ignore[no-any-return]

    wide = torch.promote_types(wide_type(a.dtype), out_dtype)
    c = multiply(lefts[:-1], rights[:-1], wide, offsets, **options) if earlier else None
    if c is not None and offsets is not None:
        return (multiply([a], [b], wide, offsets, **options) + c).to(out_dtype)
    product: Tensor
    if isinstance(b, QuantizedWeight):
        product = encoded_gemm(a, b, offsets, c, out_dtype=out_dtype, **options)
    elif offsets is None:
        product = ops.gemm.default(a, b, c, out_dtype=out_dtype, **options)
    else:
        product = ops.grouped_gemm.default(a, b, offsets, out_dtype=out_dtype, **options)
    return product
