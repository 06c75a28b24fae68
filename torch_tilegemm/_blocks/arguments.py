"""Checks the blocks' arguments, and follows autocast."""

import torch
from torch import Tensor

from .._ops.operands import autocast_type
from .._ops.quantized_weight import QuantizedWeight
from .._ops.terms import Right

HALF_TYPES = (torch.float16, torch.bfloat16)
FLOATING_TYPES = (*HALF_TYPES, torch.float32, torch.float64)
INDEX_TYPES = (torch.int32, torch.int64)


def check_operands(input: Tensor, **weights: Right) -> torch.dtype:
    """Returns the type of the products."""
    check_tensor("input", input, FLOATING_TYPES, input)
    if input.dim() == 0:
        raise ValueError("input has shape (), but must have at least one dimension")
    dtype = autocast_type(input)
    for name, weight in weights.items():
        if isinstance(weight, QuantizedWeight):
            check_tensor(name, weight.codes, (torch.uint8,), input)
            if dtype == torch.float64:
                raise TypeError(
                    f"input is {dtype}, but {name} is a QuantizedWeight, which takes none"
                )
            continue
        check_tensor(name, weight, FLOATING_TYPES, input)
        if autocast_type(weight) != dtype:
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


def check_shape(name: str, tensor: Right, *wanted: int | str) -> None:
    """A string stands for any size."""
    shape = tensor.shape
    fits = len(shape) == len(wanted)
    for size, actual in zip(wanted, shape, strict=False):
        fits = fits and (isinstance(size, str) or size == actual)
    if not fits:
        sizes = ", ".join(map(str, wanted)) + "," * (len(wanted) == 1)
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but must have shape ({sizes})")
