"""Sorts a call's scales. Block scales go to the main loop, and any other becomes an input."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

BLOCK = 128
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu)


class Scales(NamedTuple):
    plain: tuple[Tensor | None, Tensor | None]
    """Of `a` and `b`, in shapes that broadcast to the product."""
    blocks: tuple[Tensor | None, ...]
    """The op's last arguments, or nothing if there are none."""


def sort_scales(
    a: Tensor,
    rights: Sequence[Any],
    a_scale: Tensor | None,
    b_scale: Tensor | Sequence[Tensor] | None,
    grouped: bool,
) -> Scales:
    """What is not plainly a factor of the product goes to the op, which checks it."""
    plain: list[Tensor | None] = [None, None]
    blocks: list[Tensor | None] = [None, None, None]
    if a_scale is not None:
        a_scale = _checked("a_scale", a_scale, False)
        (plain if a_scale.dim() == 0 or a_scale.shape[-1] == 1 else blocks)[0] = a_scale
    if isinstance(b_scale, (tuple, list)):
        if not len(b_scale) == len(rights) == 2:
            raise RuntimeError(
                "b_scale may be a pair only if it holds block scales for a pair of b"
            )
        blocks[1:] = [_checked("b_scale", each, grouped) for each in b_scale]
    elif b_scale is not None:
        scale = _checked("b_scale", b_scale, grouped)
        is_float8 = a.is_floating_point() and a.dtype.itemsize == 1
        if (scale.dim() > 1 and scale.shape[-2] != 1) or (
            is_float8 and shares_columns(scale.shape, rights[0].shape)
        ):
            blocks[1 : 1 + len(rights)] = [scale] * len(rights)
        else:
            plain[1] = scale
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in blocks):
        raise RuntimeError("a block scale requires a gradient, but can't have one. Detach it.")
    has_blocks = blocks[0] is not None or blocks[1] is not None
    return Scales((plain[0], plain[1]), tuple(blocks) if has_blocks else ())


def times_block_scales(matrix: Tensor, scales: Tensor | None) -> Tensor:
    if scales is None:
        return matrix
    spread: Tensor = torch.atleast_2d(scales)
    for axis in (-2, -1):
        if spread.shape[axis] not in (1, matrix.shape[axis]):
            spread = spread.repeat_interleave(BLOCK, axis).narrow(axis, 0, matrix.shape[axis])
    return matrix * spread


def shares_columns(scale: Sequence[int], b: Sequence[int]) -> bool:
    """Whether each scale serves 128 columns."""
    return len(b) > 1 and len(scale) > 1 and scale[-1] > 1 and scale[-1] == -(-b[-1] // BLOCK)


def _checked(name: str, scale: object, leads_with_groups: bool) -> Tensor:
    if not isinstance(scale, Tensor) or scale.dtype not in _DTYPES:
        found = scale.dtype if isinstance(scale, Tensor) else type(scale).__name__
        raise RuntimeError(
            f"{name} is {found}, but must be a float32, bfloat16, float16 or float8_e8m0fnu tensor"
        )
    scale = scale.float()
    if scale.numel() == 1:
        return scale.reshape(())
    if leads_with_groups and scale.dim() < 3:
        return scale.reshape(scale.shape[0], 1, scale.shape[-1] if scale.dim() == 2 else 1)
    return scale
