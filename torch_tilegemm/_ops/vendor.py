"""The vendor's products, in the forms that ours have. Their sums are rounded as in PyTorch."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from .._program.graph import name_of, on_stored_products
from .operands import is_column_major
from .quantized_weight import values_of

_MOST_GROUPS = 1023


def store_products(
    outputs: Sequence[Tensor], a: Tensor, rights: list[Tensor], program: str, ends: Tensor | None
) -> tuple[list[Tensor], str, list[Tensor]]:
    """Returns the outputs still to write, the program that does, and its further inputs.

    A product is stored in an output where it can be, and the program then works in place.
    """
    rights = [values_of(it, a.dtype) for it in rights]
    if ends is not None:
        products = [grouped_product(a, b, ends) for b in rights]
        return list(outputs), on_stored_products(program, "")[0], products
    program, copies = on_stored_products(program, name_of(a.dtype))
    rest = [it for place, it in enumerate(outputs) if place not in copies.values()]
    shape = len(a), rights[0].shape[1]
    spare = (it for it in rest if (it.dtype, it.shape) == (a.dtype, shape))
    rooms = [
        outputs[copies[it]] if it in copies else next(spare, None) for it in range(len(rights))
    ]
    return rest, program, [torch.mm(a, b, out=it) for b, it in zip(rights, rooms, strict=True)]


def multiply_into(c: Tensor, a: Tensor, b: Tensor, beta: int) -> None:
    """Adds to `c` if `beta` is 1."""
    if c.dtype == a.dtype:
        c.addmm_(a, b) if beta else torch.mm(a, b, out=c)
    elif not c.is_cuda or c.dtype != torch.float32:
        c.copy_(torch.addmm(c.float(), a.float(), b.float(), beta=beta))
    elif beta:
        torch.addmm(c, a, b, out_dtype=c.dtype, out=c)
    else:
        torch.mm(a, b, out_dtype=c.dtype, out=c)


def grouped_product(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """Rows past the last end are undefined."""
    cuts_depth = b.dim() == 2
    if takes_groups_at_once(a, b, len(ends), a.device):
        result = torch._grouped_mm(a, b, ends)
        # On Blackwell it leaves an empty group as it found it (pytorch/pytorch#172439).
        if cuts_depth and torch.cuda.get_device_capability(a.device)[0] != 9:
            result.masked_fill_(ends.diff(prepend=ends.new_zeros(1))[:, None, None] == 0, 0)
        return result
    result = a.new_empty(*ends.shape * cuts_depth, len(a), b.shape[-1])
    for group, (begin, end) in enumerate(itertools.pairwise([0, *ends.tolist()])):
        if cuts_depth:
            torch.mm(a[:, begin:end], b[begin:end], out=result[group])
        else:
            torch.mm(a[begin:end], b[group], out=result[begin:end])
    return result


def takes_groups_at_once(a: Tensor, b: Tensor, groups: int, device: torch.device) -> bool:
    """If not, the host must wait for the groups' ends."""
    if device.type != "cuda" or torch.version.hip or not 0 < groups <= _MOST_GROUPS:
        return False
    # It asserts on the device, fatally, if a group begins within a line.
    cuts_lines = is_column_major(a) != (b.dim() == 2) or (b.dim() == 2 and is_column_major(b))
    return (
        torch.cuda.get_device_capability(device)[0] in (9, 10)
        and not cuts_lines
        and all(it.dtype == torch.bfloat16 and _has_aligned_lines(it) for it in (a, b))
    )


def _has_aligned_lines(x: Tensor) -> bool:
    lines = x.mT if is_column_major(x) else x
    steps = x.storage_offset(), lines.shape[-1], *lines.stride()[:-1]
    is_dense = lines.stride(-1) == 1 and lines.stride(-2) >= lines.shape[-1]
    return is_dense and x.numel() > 0 and not any(step % 8 for step in steps)
