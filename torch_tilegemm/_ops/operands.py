"""What is asked of a product's operands all over: their types, autocast, and plainness."""

from typing import Any, TypeVar

import torch
from torch import Tensor

Operand = TypeVar("Operand")

AUTOCAST_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
PLAIN_CLASSES = (Tensor, torch.nn.Parameter)


def autocast_type(x: Tensor) -> torch.dtype:
    """The type in which `x` would enter `torch.nn.functional.linear`."""
    if torch._C._is_any_autocast_enabled() and x.dtype in AUTOCAST_DTYPES:
        device = x.device.type
        if device in ("cuda", "cpu") and torch.is_autocast_enabled(device):
            return torch.get_autocast_dtype(device)
    return x.dtype


def autocast(x: Operand) -> Operand:
    """A 4-bit weight takes the type of what it multiplies."""
    if not isinstance(x, Tensor):
        return x
    dtype = autocast_type(x)
    return x if x.dtype == dtype else x.to(dtype)  # type: ignore[return-value]


def are_plain(*values: Any) -> bool:
    """Whether the tensors among them are real ones, of no subclass and under no transform."""
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return False
    for x in values:
        if x.is_meta if type(x) in PLAIN_CLASSES else issubclass(type(x), Tensor):
            return False
    return True


def wide_type(dtype: torch.dtype) -> torch.dtype:
    """The type of a product's sums, and of its epilogue's arithmetic."""
    return dtype if dtype is torch.float64 or dtype.is_complex else torch.float32


def type_of_b(a: Tensor, b: object) -> torch.dtype:
    return b.dtype if isinstance(b, Tensor) else a.dtype


def product_types(a: torch.dtype, b: torch.dtype) -> tuple[torch.dtype, torch.dtype]:
    """Of a program: the type of the arithmetic, and that of full floating results."""
    if a.is_complex or b.is_complex:
        raise RuntimeError(f"the operands are {a} and {b}, but a function takes only real types")
    if a.itemsize == 1 and b.itemsize == 1:
        return torch.float32, torch.bfloat16
    dtype = a if a == b else torch.promote_types(a, b)
    return wide_type(dtype), dtype


def product_shape(a: Tensor, b: Any, grouped: bool) -> tuple[int, ...]:
    if grouped or b.dim() == 2:
        return *a.shape[:-1], b.shape[-1]
    return *torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], b.shape[-1]


def as_rows(x: Tensor) -> Tensor:
    """`(..., H)` as `(T, H)`. `reshape(-1, H)` would refuse an empty tensor."""
    return x if x.ndim == 2 else x.flatten(0, -2) if x.ndim > 2 else x.unsqueeze(0)


def with_batch_of(x: Tensor, rows: Tensor) -> Tensor:
    """Undoes `as_rows` for a new result. A view would lose FSDP's hook when changed in place."""
    shape = *x.shape[:-1], rows.shape[1]
    return rows if x.dim() == 2 else torch.ops.aten._unsafe_view.default(rows, shape)


def is_column_major(x: Tensor) -> bool:
    return x.dim() > 1 and bool(x.stride(-2) == 1 and x.stride(-1) != 1)
