"""`QuantizedWeight`, and how one travels through an op, which takes only tensors and text."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .binding import ops

GROUPS = (32, 64, 128, 256)
_CODES = 16
_PLAIN = "plain"

# The quantiles of a normal distribution, from QLoRA (Dettmers et al., 2023).
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
TABLES = {
    "nf4": _NF4,
    "int4": tuple(map(float, range(-8, 8))),
    "mxfp4": (*_E2M1, *(-it for it in _E2M1)),
}
_FP4_OF_BITSANDBYTES = [it / 12 for it in (0, 0.0625, 8, 12, 4, 6, 2, 3)]
BITSANDBYTES_TABLES = {
    "nf4": _NF4,
    "fp4": (*_FP4_OF_BITSANDBYTES, 0.0, *(-it for it in _FP4_OF_BITSANDBYTES[1:])),
}


class QuantizedWeight:
    """An `(..., N, K)` weight of 4 bits, whose element is `table[code] * scale`.

    It or its transpose can be `b` in `gemm`, `grouped_gemm` and `fused_gemm`, or a weight of a
    fused block. It holds the given tensors, and copies nothing.

    Args:
        codes: uint8 `(..., N, K / 2)`.
        scales: `(..., N, K / group)`, of any floating type, for a group of 32, 64, 128 or 256.
        table: 16 numbers, or "nf4", "int4" or "mxfp4".
        high_first: Whether the first code of a byte is in its high bits.
    """

    requires_grad = False

    def __init__(
        self,
        codes: Tensor,
        scales: Tensor,
        table: str | Sequence[float] | Tensor,
        *,
        high_first: bool = False,
    ) -> None:
        _check(codes, scales)
        self.codes = codes
        self._decoding: Sequence[Tensor] = (scales,)
        self._format = format_text(_table(table), high_first)
        self._is_transposed = False

    @classmethod
    def from_bitsandbytes(cls, parameter: Any) -> "QuantizedWeight":
        """The weight of a `Linear4bit`, NF4 or FP4, with nested scales or without."""
        state: Any = getattr(parameter, "quant_state", None)
        if state is None:
            raise TypeError(
                f"parameter is a {type(parameter).__name__} with no quant_state, but must be a "
                "Params4bit that has been quantised, as moving it to its device does"
            )
        if parameter.requires_grad:
            raise ValueError("parameter requires a gradient, but a 4-bit weight gets none")
        shape, group, is_nested = tuple(state.shape), state.blocksize, state.nested
        if group not in GROUPS or len(shape) < 2 or shape[-1] % group:
            raise ValueError(
                f"parameter has shape {shape} and a blocksize of {group}, but that must be one of "
                f"{GROUPS}, and divide its rows"
            )
        with torch._C.DisableTorchFunctionSubclass():
            stored = parameter.detach().reshape(-1).view(torch.uint8)
        if getattr(state, "packing_format_for_cpu", False) or 2 * len(stored) != math.prod(shape):
            raise ValueError("parameter is a shard, or has been repacked for inference on a CPU")
        scales = state.absmax.view(*shape[:-1], -1)
        nesting = (state.state2.code, state.state2.absmax, state.offset) if is_nested else ()
        table = format_text(BITSANDBYTES_TABLES[state.quant_type], high_first=True)
        return assembled(stored.view(*shape[:-1], -1), (scales, *nesting), table, False)

    @property
    def scales(self) -> Tensor:
        scales, *nesting = self._decoding
        if not nesting:
            return scales
        values, factors, offset = nesting
        runs = factors.repeat_interleave(256)[: scales.numel()].view(scales.shape)
        return values[scales.int()] * runs + offset

    @property
    def table(self) -> tuple[float, ...]:
        return tuple(map(float, self._format.split()[1:]))

    @property
    def high_first(self) -> bool:
        return self._format[0] == "1"

    @property
    def is_transposed(self) -> bool:
        """Whether it is the transpose of what its codes and scales stand for."""
        return self._is_transposed

    @property
    def shape(self) -> torch.Size:
        *batch, lines, length = self.codes.shape
        matrix = (2 * length, lines) if self._is_transposed else (lines, 2 * length)
        return torch.Size((*batch, *matrix))

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def ndim(self) -> int:
        return self.codes.ndim

    def dim(self) -> int:
        return self.codes.ndim

    def numel(self) -> int:
        return 2 * self.codes.numel()

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def mT(self) -> "QuantizedWeight":
        return assembled(self.codes, self._decoding, self._format, not self._is_transposed)

    @property
    def T(self) -> "QuantizedWeight":
        if self.codes.ndim != 2:
            raise ValueError(f"the weight has shape {tuple(self.shape)}, so use mT, and not T")
        return self.mT

    def to(self, device: torch.device | str | int) -> "QuantizedWeight":
        device = torch.device(device)
        decoding = [it.to(device) for it in self._decoding]
        return assembled(self.codes.to(device), decoding, self._format, self._is_transposed)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Each product is taken in float32, or for float64 in that, and then rounded."""
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
            raise TypeError(f"dtype is {dtype}, but must be a floating type")
        (codes,), encodings, decoding = taken_apart([self])
        values: Tensor = ops._decode.default(codes, encodings, decoding, dtype)
        return values

    def __repr__(self) -> str:
        return f"QuantizedWeight(shape={tuple(self.shape)}, device='{self.device}')"


def on_lines(weight: Any, select: Callable[[Tensor], Tensor]) -> Any:
    """For a tensor too. `select` may index and reshape all axes but the last."""
    if not isinstance(weight, QuantizedWeight):
        return select(weight)
    if weight._is_transposed:  # Its lines are the other way.
        raise ValueError(
            "the weight is a transposed QuantizedWeight, but must be one as it is stored"
        )
    return assembled(select(weight.codes), (select(weight.scales),), weight._format, False)


def values_of(operand: Any, dtype: torch.dtype) -> Tensor:
    """Of a QuantizedWeight. A tensor stays as it is."""
    return operand.dequantize(dtype) if isinstance(operand, QuantizedWeight) else operand


def format_text(table: Sequence[float], high_first: bool) -> str:
    if (
        torch.compiler.is_dynamo_compiling()
    ):  # With dynamic=True, even a global's floats are symbols.
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        table = [guard_scalar(it) for it in table]
    return " ".join([str(int(bool(high_first))), *map(repr, table)])


def encoding_text(format: str, is_transposed: bool, is_nested: bool) -> str:
    """csrc/torch/encoded.cpp reads it."""
    return ("1 " if is_transposed else "0 ") + ("1 " if is_nested else "0 ") + format


def assembled(
    codes: Tensor, decoding: Sequence[Tensor], format: str, is_transposed: bool
) -> QuantizedWeight:
    """Without checks. The ops make sure that the parts fit."""
    weight = object.__new__(QuantizedWeight)
    weight.codes, weight._decoding = codes, decoding
    weight._format, weight._is_transposed = format, is_transposed
    return weight


def taken_apart(values: Sequence[Any]) -> tuple[list[Any], str | None, list[Tensor] | None]:
    """The values with codes in place of weights, and an op's `encodings` and `decoding`."""
    stored, entries = [], []
    decoding: list[Tensor] = []
    for value in values:
        if isinstance(value, QuantizedWeight):
            parts = value._decoding
            _refuse_gradient(parts[0])
            stored.append(value.codes)
            entries.append(encoding_text(value._format, value._is_transposed, len(parts) > 1))
            decoding += parts
        else:
            stored.append(value)
            entries.append(_PLAIN)
    return (stored, ";".join(entries), decoding) if decoding else (stored, None, None)


def put_together(
    stored: Sequence[Any], encodings: str | None = None, decoding: Sequence[Tensor] | None = None
) -> list[Any]:
    """Undoes `taken_apart`."""
    values, parts = list(stored), list(decoding or ())
    for place, entry in enumerate(encodings.split(";") if encodings else ()):
        if entry != _PLAIN:
            count = 4 if entry[2] == "1" else 1
            values[place] = assembled(stored[place], parts[:count], entry[4:], entry[0] == "1")
            del parts[:count]
    return values


def _table(table: Any) -> Sequence[float]:
    if isinstance(table, str):
        if table not in TABLES:
            raise ValueError(f"table is {table!r}, but must be 16 numbers or one of {[*TABLES]}")
        return TABLES[table]
    values = table.tolist() if hasattr(table, "tolist") else table
    if not isinstance(values, Sequence) or not all(isinstance(it, numbers.Real) for it in values):
        raise TypeError(f"table is {table!r}, but must be 16 numbers or one of {[*TABLES]}")
    if len(values) != _CODES or not all(abs(it) <= torch.finfo(torch.float32).max for it in values):
        raise ValueError(f"table is {list(values)}, but must be 16 numbers, finite in float32")
    tiny = torch.finfo(torch.float32).tiny
    return [float(it) if abs(it) >= tiny else it * 0.0 for it in values]


def _check(codes: Any, scales: Any) -> None:
    if not isinstance(codes, Tensor) or codes.dtype != torch.uint8:
        raise TypeError(f"codes is {_kind(codes)}, but must be a uint8 tensor")
    if not isinstance(scales, Tensor) or not scales.is_floating_point():
        raise TypeError(
            f"scales is {_kind(scales)}, but must be a floating tensor. View the bytes of MXFP4's "
            "as torch.float8_e8m0fnu."
        )
    if codes.dim() < 2:
        raise ValueError(f"codes has shape {tuple(codes.shape)}, but must be (..., N, K / 2)")
    has_lines = scales.dim() == codes.dim() and scales.shape[:-1] == codes.shape[:-1]
    if not has_lines or not any(scales.shape[-1] * it == 2 * codes.shape[-1] for it in GROUPS):
        raise ValueError(
            f"scales has shape {tuple(scales.shape)} and codes {tuple(codes.shape)}, but they must "
            f"be (..., N, K / group) and (..., N, K / 2), for a group in {GROUPS}"
        )
    if scales.device != codes.device:
        raise ValueError(
            f"scales is on {scales.device}, but must be on {codes.device}, as codes is"
        )
    _refuse_gradient(scales)


def _refuse_gradient(scales: Tensor) -> None:
    if getattr(scales, "requires_grad", False):  # The back end has nodes in their place.
        raise ValueError("scales requires a gradient, but a QuantizedWeight gets none. Detach it.")


def _kind(value: Any) -> str:
    return str(value.dtype) if isinstance(value, Tensor) else f"a {type(value).__name__}"
