"""`quantize`, and a linear layer that keeps only float8 copies for backward."""

import functools
from typing import Any

import torch
from torch import Tensor

from ._ops import gemm, ops
from ._plans import explain, tiles

E4M3 = torch.float8_e4m3fn
_QUANTIZED_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# The op's `rows` and `columns` for each block.
_BLOCKS = {(1, 128): (1, 0), (128, 128): (128, 0), (128, 1): (0, 1)}


def quantize(
    x: Tensor, block: tuple[int, int] = (1, 128), dtype: torch.dtype = E4M3
) -> tuple[Tensor, Tensor]:
    """Returns float8 values and float32 scales, one for each block, whose product is about `x`.

    A scale comes from its block's finite values. NaN and infinity become NaN. Not differentiable.

    Args:
        x: `(..., R, C)`, in float16, bfloat16 or float32, with any strides.
        block: `(1, 128)` for `gemm`'s `a`. `(128, 1)` or `(128, 128)` for its `b`. The values are
            row-major, but column-major for `(128, 1)`.
        dtype: float8_e4m3fn, float8_e5m2 or, for MI300, float8_e4m3fnuz.
    """
    if tuple(block) not in _BLOCKS:
        raise RuntimeError(f"block is {block}, but must be (1, 128), (128, 1) or (128, 128)")
    values, scales = ops._quantize.default(x, *_BLOCKS[block[0], block[1]], dtype)
    return values, scales


def try_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """None unless the layer is in training, and its forward product would run in float8.

    Otherwise each of the three products would quantise both of its operands for itself.
    """
    trains = torch.is_grad_enabled() and (input.requires_grad or weight.requires_grad)
    if not trains or torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return None
    if type(input) is not Tensor or type(weight) not in (Tensor, torch.nn.Parameter):
        return None
    if input.dtype not in _QUANTIZED_DTYPES or weight.dtype not in _QUANTIZED_DTYPES:
        return None
    if input.shape[-1:] != weight.shape[1:] or input.device != weight.device or input.is_meta:
        return None
    dtype = torch.promote_types(input.dtype, weight.dtype)
    if torch.is_autocast_enabled(input.device.type):
        dtype = torch.get_autocast_dtype(input.device.type)
    narrow = _planned_float8(input.shape[:-1].numel(), *weight.shape, dtype, input.device)
    if narrow is None:
        return None
    output: Tensor = _Linear.apply(input, weight, bias, dtype, narrow)  # type: ignore[no-untyped-call]
    return output


@functools.lru_cache(maxsize=1024)
def _planned_float8(
    m: int, n: int, k: int, dtype: torch.dtype, device: torch.device
) -> torch.dtype | None:
    """The type that the planner would round the operands to. MI300's is not the usual one."""
    a, b = (torch.empty(rows, k, dtype=dtype, device=device) for rows in (m, n))
    plan = explain(a, b.T, precision="float8")
    if not plan.quantizes:
        return None
    (tile,) = (tile for tile in tiles(device) if tile.name == plan.tile)
    return torch.float8_e4m3fnuz if torch.float8_e4m3fnuz in tile.dtypes else E4M3


class _Linear(torch.autograd.Function):
    """One read of each matrix gives it in both orders, since float8 products need K innermost."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
        narrow: torch.dtype,
    ) -> Tensor:
        needs_input, needs_weight = ctx.needs_input_grad[:2]
        x, x_scale, *kept_x = ops._quantize(_rows(input), 1, 128 * needs_weight, narrow)
        w, w_scale, *kept_weight = ops._quantize(weight, 128, 128 * needs_input, narrow)
        ctx.save_for_backward(*kept_weight, *kept_x)
        ctx.shape, ctx.dtypes, ctx.narrow = input.shape, (input.dtype, weight.dtype), narrow
        # With the batch as it came, the result is no view, and so may be changed in place.
        x, x_scale = (it.view(*input.shape[:-1], it.shape[-1]) for it in (x, x_scale))
        return gemm(x, w.T, bias=bias, a_scale=x_scale, b_scale=w_scale.T, out_dtype=dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "a float8 layer has no second derivative, so create_graph must be False"
            )
        needs_input, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        kept, gradient = ctx.saved_tensors, _rows(gradient)
        forms = ops._quantize(gradient, int(needs_input), int(needs_weight), ctx.narrow)
        of_input = of_weight = None
        if needs_input:
            (g, g_scale), (w, w_scale) = forms[:2], kept[:2]
            of_input = gemm(g, w, a_scale=g_scale, b_scale=w_scale, out_dtype=ctx.dtypes[0])
            of_input = of_input.view(ctx.shape)
        if needs_weight:
            (g, g_scale), (x, x_scale) = forms[-2:], kept[-2:]
            of_weight = gemm(g.T, x, a_scale=g_scale.T, b_scale=x_scale, out_dtype=ctx.dtypes[1])
        of_bias = gradient.sum(0, dtype=torch.float32) if needs_bias else None
        return of_input, of_weight, of_bias, None, None


def _rows(x: Tensor) -> Tensor:
    return x.reshape(x.shape[:-1].numel(), x.shape[-1])
