"""Repeats a call of one of ATen's ops, without touching the caller's tensors."""

import functools
import re
from typing import Any

import torch
from torch import Tensor

from .._measure import tolerance
from . import trials


class StandIn:
    """A call of one of ATen's ops on random tensors, laid out like the caller's."""

    def __init__(self, name: str, arguments: list[Any]) -> None:
        self._op: Any = functools.reduce(getattr, re.split(r"::|\.", name), torch.ops)
        self._op = getattr(self._op, "default", self._op)
        schema = self._op._schema.arguments
        self._originals = {it.name: value for it, value in zip(schema, arguments, strict=True)}
        self._positional = [it.name for it in schema if not it.kwarg_only]
        self._overwrites = any(it.alias_info for it in schema)
        self._device = arguments[0].device
        self._draw()

    def run(self) -> Tensor:
        result: Tensor = self._op(*self._args, **self._kwargs)
        return result

    def agrees(self, depth: int, rounds_to_tf32: bool) -> bool:
        """In every element, to within rounding."""
        with trials.on_side(ours=True):  # First, or it could inherit memory with the answer in it.
            ours = self._written_part(self.run())
        if self._overwrites:
            self._draw()
        with trials.on_side(ours=False):
            theirs = self._written_part(self.run())
        operand = self._args["beta" in self._originals].dtype
        return tolerance.agrees(
            ours,
            theirs,
            depth,
            rounds_to_tf32=rounds_to_tf32 and operand in (torch.float32, torch.complex64),
            lossy_operand=operand,
            alpha=self._originals.get("alpha", 1),
            beta=self._originals.get("beta", 0),
        )

    def _written_part(self, result: Tensor) -> Tensor:
        """The vendor may leave empty groups, and rows past the last end, as it found them."""
        ends = self._originals.get("offs")
        if ends is not None and result.dim() == 2:
            result[int(ends[-1]) :] = 0
        elif ends is not None:
            result.masked_fill_(ends.diff(prepend=ends.new_zeros(1))[:, None, None] <= 0, 0)
        return result

    def _draw(self) -> None:
        """Gives the same values each time."""
        generator = torch.Generator(self._device).manual_seed(0)
        buffers: dict[tuple[int, int, torch.dtype], Tensor] = {}

        def like(value: Any) -> Any:
            if isinstance(value, list):
                return [like(item) for item in value]
            if not isinstance(value, Tensor):
                return value
            shift = value.data_ptr() % 16 // value.element_size()
            steps = zip(value.shape, value.stride(), strict=True)
            span = 1 + sum((size - 1) * stride for size, stride in steps) if value.numel() else 0
            place = value.data_ptr(), span, value.dtype  # The operands of a Gram matrix share one.
            if place not in buffers:
                buffers[place] = _random(shift + span, value.dtype, generator)
            view = buffers[place].as_strided(value.shape, value.stride(), shift)
            return view.conj() if value.is_conj() else view

        self._args: list[Any] = []
        self._kwargs: dict[str, Any] = {}
        drawn = {name: it if name == "offs" else like(it) for name, it in self._originals.items()}
        self._args = [drawn.pop(name) for name in self._positional]
        self._kwargs = drawn


def _random(count: int, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    options: dict[str, Any] = {"generator": generator, "device": generator.device}
    if not dtype.is_floating_point and not dtype.is_complex:
        return torch.randint(-128, 128, (count,), dtype=torch.int8, **options).to(dtype)
    drawn_as = torch.float16 if dtype.itemsize == 1 else dtype
    return torch.randn(count, dtype=drawn_as, **options).to(dtype)
