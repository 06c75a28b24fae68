"""The workloads whose operands are more than two tensors."""

import functools
import importlib.util
from typing import Any

import torch
from torch import Tensor

from .._ops import call
from .._ops.api import fused_gemm, gemm
from .._ops.four_bit import quantize_weight
from .._ops.quantized_weight import QuantizedWeight
from .._ops.scales import BLOCK, times_block_scales
from .programs import ProgramWorkload
from .shape import BLOCK_SCALED, PROGRAMS, Shape
from .workload import Expression, Inputs, Workload

_RANK = 16


def workload_of(shape: Shape, device: torch.device, **options: Any) -> Workload:
    if shape.dtype == "4bit":
        return _FourBits(shape, device, **options)
    if shape.epilogue in BLOCK_SCALED:
        return _BlockScaled(shape, device, **options)
    if shape.epilogue in PROGRAMS:
        return ProgramWorkload(shape, device, **options)
    return (_Adapter if shape.epilogue == "adapter" else Workload)(shape, device, **options)


class _FourBits(Workload):
    """An NF4 weight, beside the same values in bfloat16, and bitsandbytes where it is installed."""

    @property
    def input_bytes(self) -> int:
        _, lines, length = self._stored
        weights = self.shape.batch * lines * length
        return super().input_bytes - 2 * weights + weights // 2 + 4 * weights // self._group

    def make_inputs(self, copies: int) -> list[Inputs]:
        return [*map(self._encoded, super().make_inputs(copies))]

    def blank_inputs(self) -> Inputs:
        batch, lines, length = self._stored
        codes = torch.empty(*batch, lines, length // 2, dtype=torch.uint8)
        weight = self._weight(codes, torch.empty(*batch, lines, length // self._group))
        return super().blank_inputs() | {"b": weight}

    def ours(self, tile: str | None = None) -> Expression:
        return lambda decoded, **inputs: gemm(**inputs, **self.options, tile=tile)

    def gemm_arguments(self, inputs: Inputs) -> dict[str, Any]:
        return {name: it for name, it in inputs.items() if name != "decoded"} | self.options

    def peers(self) -> dict[str, Expression]:
        def on_decoded(peer: Expression) -> Expression:
            return lambda b, decoded, **inputs: peer(b=decoded, **inputs)

        peers = {f"bfloat16 {name}": on_decoded(it) for name, it in super().peers().items()}
        if importlib.util.find_spec("bitsandbytes") and not self._stored[0]:
            peers["bitsandbytes"] = self._bitsandbytes
        return peers

    @property
    def _stored(self) -> tuple[tuple[int, ...], int, int]:
        *batch, k, n = self._sizes()["b"][0]
        return (tuple(batch), n, k) if self.shape.layout[1] == "t" else (tuple(batch), k, n)

    @property
    def _group(self) -> int:
        return 32 if self._stored[2] % 64 else 64

    def _weight(self, codes: Tensor, scales: Tensor) -> Any:
        weight = QuantizedWeight(codes, scales, "nf4", high_first=True)  # As bitsandbytes has it.
        return weight.mT if self.shape.layout[1] == "t" else weight

    def _encoded(self, inputs: Inputs) -> Inputs:
        b = inputs["b"]
        rounded = quantize_weight(b.mT if self.shape.layout[1] == "t" else b, group=self._group)
        weight = self._weight(rounded.codes, rounded.scales)
        return inputs | {"b": weight, "decoded": b.copy_(weight.dequantize(b.dtype))}

    def _bitsandbytes(self, a: Tensor, b: Any, decoded: Tensor, bias: Any = None) -> Any:
        """What its `Linear4bit` runs, forward or backward."""
        theirs = importlib.import_module("bitsandbytes")
        state = theirs.functional.QuantState(
            b.scales.view(-1), torch.Size(self._stored[1:]), None, self._group, "nf4", a.dtype
        )
        if b.is_transposed:
            return theirs.matmul_4bit(a, b.codes, state, bias=bias)
        values = theirs.functional.dequantize_4bit(b.codes.view(-1, 1), state)
        return a @ values if bias is None else torch.addmm(bias, a, values)


class _BlockScaled(Workload):
    """The scales have the strides that `_scaled_mm` asks for."""

    def make_inputs(self, copies: int) -> list[Inputs]:
        return [*map(self._turned, super().make_inputs(copies))]

    def blank_inputs(self) -> Inputs:
        return self._turned(super().blank_inputs())

    def last_resort(self, a: Tensor, b: Tensor, **inputs: Tensor) -> Tensor:
        left = times_block_scales(a.float(), inputs["a_scale"]).bfloat16()
        right = times_block_scales(b.float(), inputs["b_scale"]).bfloat16()
        return left @ right

    @property
    def _columns(self) -> int:
        return BLOCK_SCALED[self.shape.epilogue]

    def _sizes(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        blocks, columns = -(-self.shape.k // BLOCK), -(-self.shape.n // self._columns)
        b_scale = (blocks, columns) if self._columns == 1 else (columns, blocks)
        scales = {"a_scale": (blocks, self.shape.m), "b_scale": b_scale}
        return super()._sizes() | {name: (it, torch.float32) for name, it in scales.items()}

    def _turned(self, inputs: Inputs) -> Inputs:
        names = ["a_scale"] if self._columns == 1 else ["a_scale", "b_scale"]
        return inputs | {name: inputs[name].T for name in names}


class _Adapter(Workload):
    """A sum with a second term of an adapter's depth, beside one product of joined operands."""

    def make_inputs(self, copies: int) -> list[Inputs]:
        return [*map(self._with_adapter, super().make_inputs(copies))]

    def blank_inputs(self) -> Inputs:
        return self._with_adapter(super().blank_inputs())

    def ours(self, tile: str | None = None) -> Expression:
        return lambda a, b, low_a, low_b, **_: fused_gemm(
            (a, low_a), (b, low_b), call.bare, **self.options, tile=tile
        )

    def gemm_arguments(self, inputs: Inputs) -> dict[str, Any]:
        return {name: (inputs[name], inputs[f"low_{name}"]) for name in "ab"} | self.options

    def peers(self) -> dict[str, Expression]:
        return {"matmul, joined beforehand": lambda joined_a, joined_b, **_: joined_a @ joined_b}

    def _with_adapter(self, inputs: Inputs) -> Inputs:
        for name, axis, letter in zip("ab", (-1, -2), self.shape.layout, strict=True):
            turn = functools.partial(torch.transpose, dim0=-1, dim1=-2 if letter == "t" else -1)
            stored, along = turn(inputs[name]), -3 - axis if letter == "t" else axis
            size = [*stored.shape]
            size[along] = _RANK
            low = stored.new_empty(size).normal_()
            inputs[f"low_{name}"] = turn(low)
            inputs[f"joined_{name}"] = turn(torch.cat([stored, low], along))
        return inputs
