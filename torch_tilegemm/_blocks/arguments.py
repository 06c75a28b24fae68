"""Checks the blocks' arguments, and follows autocast."""

import torch
from torch import Tensor

HALF_TYPES = (torch.float16, torch.bfloat16)
FLOATING_TYPES = (*HALF_TYPES, torch.float32, torch.float64)
INDEX_TYPES = (torch.int32, torch.int64)


def product_type(operand: Tensor) -> torch.dtype:
    """The type in which `operand` would enter `torch.nn.functional.linear`."""
    device = operand.device.type
    is_cast = operand.dtype in (*HALF_TYPES, torch.float32) and device in ("cuda", "cpu")
    if is_cast and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return operand.dtype


def check_operands(input: Tensor, **weights: Tensor) -> torch.dtype:
    """Returns the type of the products."""
    check_tensor("input", input, FLOATING_TYPES, input)
    if input.dim() == 0:
        raise ValueError("input has shape (), but must have at least one dimension")
    dtype = product_type(input)
    for name, weight in weights.items():
        check_tensor(name, weight, FLOATING_TYPES, input)
        if product_type(weight) != dtype:
            raise TypeError(f"{name} is {weight.dtype}, but must be {input.dtype}, as input is")
    return dtype


def check_tensor(name: str, value: object, dtypes: tuple[torch.dtype, ...], input: Tensor) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}, but must be a tensor")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} is sparse or nested, but must be a dense tensor")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} is {value.dtype}, but must be {' or '.join(map(str, dtypes))}")
    if value.device != input.device:
        raise ValueError(f"{name} is on {value.device}, but must be on {input.device}, as input is")


def check_shape(name: str, tensor: Tensor, *wanted: int | str) -> None:
    """A string stands for any size."""
    if tensor.dim() != len(wanted) or any(
        not isinstance(size, str) and size != actual
        for size, actual in zip(wanted, tensor.shape, strict=True)
    ):
        sizes = ", ".join(map(str, wanted)) + "," * (len(wanted) == 1)
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but must have shape ({sizes})")


def as_rows(input: Tensor) -> Tensor:
    """`(..., H)` as `(T, H)`. `reshape(-1, H)` would refuse an empty tensor."""
    return input.unsqueeze(0).flatten(0, -2)


def wide_type(dtype: torch.dtype) -> torch.dtype:
    """The type of a product's sums."""
    return torch.promote_types(dtype, torch.float32)
