"""The public products, with types and docstrings."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from . import call, formula
from .binding import choices, ops
from .quantized_weight import QuantizedWeight
from .terms import Lefts, Right, Rights
from .transforms import Transform

_gemm: Callable[..., Tensor] = ops.gemm.default
_gemm_in_place = ops.gemm_.default
_grouped_gemm: Callable[..., Tensor] = ops.grouped_gemm.default


def gemm(
    a: Tensor,
    b: Right,
    c: Tensor | None = None,
    alpha: complex = 1,
    beta: complex = 1,
    bias: Tensor | None = None,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    *,
    activation: Transform = None,
    a_transform: Transform = None,
    b_transform: Transform = None,
    c_transform: Transform = None,
    out_dtype: torch.dtype | None = None,
    precision: str | None = None,
    batch_invariant: bool = False,
    tile: str | None = None,
) -> Tensor:
    """A matrix product with a fused epilogue, as a new contiguous tensor:

        activation(alpha * a_scale * b_scale * (a_transform(a) @ b_transform(b))
                   + beta * c_transform(c) + bias)

    Sums and the epilogue stay in float32, or wider where the operands are, and the result is
    rounded once. Differentiable in `a`, `b`, `c` and `bias`.

    Args:
        a: `(..., M, K)` or `(K,)`, with any strides. Shapes broadcast as in `torch.matmul`.
        b: `(..., K, N)` or `(K,)`. It may be a `QuantizedWeight`, or the transpose of one.
        c: Broadcasts to the result. Not read if `beta` is 0.
        alpha: If 0, `a` and `b` are not read.
        beta: The factor of `c`.
        bias: `(N,)`.
        a_scale: One element, or broadcastable to `(..., M, 1)`; float32, 16-bit or, with 8-bit
            operands, float8_e8m0fnu. With float8 operands also
            `(..., M, ceil(K / 128))`, a scale for each block as `quantize` gives.
        b_scale: Likewise; one element, or broadcastable to `(..., 1, N)`. With float8 operands
            also `(..., ceil(K / 128), N)` or `(..., ceil(K / 128), ceil(N / 128))`.
        activation: "neg", "conj", "abs", "square", "relu", "gelu", "gelu_tanh", "silu", "tanh"
            or "sigmoid". Complex values take only "neg", "conj" and "square". For real
            values it may also be an elementwise function of one tensor, as in `fused_gemm`.
        a_transform: Likewise. The transformed operand is rounded to its own type.
        b_transform: The same for `b`.
        c_transform: The same for `c`.
        out_dtype: By default the operands' type; int32 for int8; bfloat16 for float8 and for
            int8 with a scale.
        precision: For float32: "ieee" (plain FMA), "split" (tensor cores, about as accurate) or
            "tf32". None follows PyTorch's matmul precision setting. For 16 bits too: "float8",
            which rounds the operands to float8, with block scales, where that is faster.
        batch_invariant: A row's bits depend on no other row or matrix of the call.
        tile: Forces a tile from `tiles()`, or a `Plan.plan`.
    """
    # Passing the keywords would double the host time of a plain call.
    plain = activation is a_transform is b_transform is c_transform is precision is tile is None
    is_encoded = isinstance(b, QuantizedWeight)
    if plain and out_dtype is None and not batch_invariant:
        run = formula.gemm if is_encoded else _gemm
        return run(a, b, c, alpha, beta, bias, a_scale, b_scale)
    named = formula.are_names(activation, a_transform, b_transform, c_transform)
    return (_gemm if named and not is_encoded else formula.gemm)(
        a,
        b,
        c,
        alpha,
        beta,
        bias,
        a_scale,
        b_scale,
        activation=activation,
        a_transform=a_transform,
        b_transform=b_transform,
        c_transform=c_transform,
        out_dtype=out_dtype,
        precision=precision,
        batch_invariant=batch_invariant,
        tile=tile,
    )


def gemm_(
    c: Tensor,
    a: Tensor,
    b: Right,
    alpha: complex = 1,
    beta: complex = 1,
    bias: Tensor | None = None,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    *,
    activation: Transform = None,
    a_transform: Transform = None,
    b_transform: Transform = None,
    c_transform: Transform = None,
    precision: str | None = None,
    batch_invariant: bool = False,
    tile: str | None = None,
) -> None:
    """`gemm`, written into `c` in `c`'s type. By default that is `c += a @ b`.

    `c` has the result's full shape, and overlaps neither itself nor another input. The op is not
    differentiable, and ignores autocast.
    """
    named = formula.are_names(activation, a_transform, b_transform, c_transform)
    (_gemm_in_place if named and not isinstance(b, QuantizedWeight) else formula.gemm_)(
        c,
        a,
        b,
        alpha,
        beta,
        bias,
        a_scale,
        b_scale,
        activation=activation,
        a_transform=a_transform,
        b_transform=b_transform,
        c_transform=c_transform,
        precision=precision,
        batch_invariant=batch_invariant,
        tile=tile,
    )


def grouped_gemm(
    a: Tensor,
    b: Right,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    activation: Transform = None,
    out_dtype: torch.dtype | None = None,
    precision: str | None = None,
    batch_invariant: bool = False,
    tile: str | None = None,
) -> Tensor:
    """One product per group, as in a mixture-of-experts layer.

    `offsets` cuts the axis T into G groups of any size, in one of two forms:

        (T, K) x (G, K, N) -> (T, N)     rows past the last end are zero
        (M, T) x (T, N) -> (G, M, N)

    Args:
        a: `(T, K)` or `(M, T)`.
        b: `(G, K, N)` or `(T, N)`. It may be a `QuantizedWeight`, as in `gemm`.
        offsets: `(G,)` group ends, int32 or int64, on the device. The host never reads them.
        bias: `(G, N)`, in the first form only.
        activation: As in `gemm`.
        out_dtype: As in `gemm`.
        precision: As in `gemm`.
        batch_invariant: As in `gemm`.
        tile: As in `gemm`.
    """
    is_plain = not callable(activation) and not isinstance(b, QuantizedWeight)
    run = _grouped_gemm if is_plain else formula.grouped_gemm
    return run(
        a,
        b,
        offsets,
        bias,
        activation=activation,
        out_dtype=out_dtype,
        precision=precision,
        batch_invariant=batch_invariant,
        tile=tile,
    )


def fused_gemm(
    a: Lefts,
    b: Rights,
    epilogue: Callable[..., Any],
    *inputs: Tensor | float,
    offsets: Tensor | None = None,
    a_scale: Tensor | None = None,
    b_scale: Tensor | Sequence[Tensor] | None = None,
    out_dtype: call.OutDtype = None,
    precision: str | None = None,
    batch_invariant: bool = False,
    tile: str | None = None,
) -> Any:
    """`epilogue(a @ b, *inputs)`, with the function compiled into the product's kernel:

        hidden = fused_gemm(x, (gate.T, up.T), lambda g, u: F.silu(g) * u)

    The function gets the product and floating inputs unrounded, in float32 (float64 for float64
    operands). The result is a tensor, or a tuple if the function returns one. Differentiable in
    `a`, `b` and the floating inputs.

    Args:
        a: As in `gemm`, of a real type. With a tuple of up to 8 matrices, the function gets the sum
            of their products, which share their shape and type.
        b: As in `gemm`, or a tuple with a term for each of `a`. With a pair of those, of one shape
            and type, the function gets both products.
        epilogue: Elementwise PyTorch code with up to 4 results. Each has the product's shape, or
            ends in `sum`, `mean`, `amax`, `amin` or `logsumexp` over dimension -1 or -2.
        inputs: Up to 8 Python numbers, or tensors that broadcast to the product.
        offsets: Group ends, for `(T, K) x (G, K, N)` as in `grouped_gemm`. An input `(G, 1, N)`
            is then per group, and a reduction over -2 gives a row for each group.
        a_scale: As in `gemm`.
        b_scale: As in `gemm`. With `offsets`, it leads with `G`. Block scales may be a pair,
            if `b` is one.
        out_dtype: One type, or one for each result. By default, full floating results have
            `gemm`'s type (bfloat16 for 8-bit operands), and reductions that of the arithmetic.
        precision: As in `gemm`.
        batch_invariant: As in `gemm`.
        tile: As in `gemm`.
    """
    is_plain = offsets is a_scale is b_scale is None and out_dtype is None and tile is None
    if is_plain and not is_compiling():
        if precision is None and not batch_invariant:
            return call.run_plain(a, b, epilogue, inputs)
        return call.run_plain(a, b, epilogue, inputs, **choices(precision, batch_invariant))
    options = offsets, a_scale, b_scale, out_dtype, precision, batch_invariant, tile
    return call.lower(a, b, epilogue, inputs, *options).run()
