"""One call of an op, as plain values. Its repr is the code that makes it again."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from ..._ops.quantized_weight import QuantizedWeight
from .program import RandomProgram

T = TypeVar("T")

TENSORS = ("a", "b", "second_b", "c", "bias", "a_scale", "b_scale")


def _short_repr(record: Any) -> str:
    fields = ((field, getattr(record, field.name)) for field in dataclasses.fields(record))
    given = (f"{field.name}={value!r}" for field, value in fields if value != field.default)
    return f"{type(record).__name__}({', '.join(given)})"


@dataclass(frozen=True, repr=False)
class View:
    """How a tensor lies in memory."""

    dtype: torch.dtype
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int = 0  # Elements past an aligned address.
    conjugated: bool = False
    negated: bool = False

    __repr__ = _short_repr

    @property
    def span(self) -> int:
        """Elements from the first to the last."""
        reach = sum(
            (size - 1) * stride for size, stride in zip(self.size, self.stride, strict=True)
        )
        return 0 if 0 in self.size else reach + 1

    def of(self, memory: torch.Tensor, start: int = 0) -> torch.Tensor:
        tensor = memory.as_strided(self.size, self.stride, start + self.offset)
        tensor = tensor.conj() if self.conjugated else tensor
        return torch._neg_view(tensor) if self.negated else tensor


@dataclass(frozen=True, repr=False)
class Encoding:
    """Makes a QuantizedWeight of a case's `b`, which is then its codes, and of its `second_b`."""

    scales: View
    table: tuple[int, ...]
    high_first: bool = False
    transposed: bool = False

    __repr__ = _short_repr

    def weight(self, codes: torch.Tensor, scales: torch.Tensor) -> QuantizedWeight:
        weight = QuantizedWeight(codes, scales, self.table, high_first=self.high_first)
        return weight.mT if self.transposed else weight


@dataclass(frozen=True, repr=False)
class Case:
    a: View
    b: View
    c: View | None = None
    bias: View | None = None
    a_scale: View | None = None
    b_scale: View | None = None
    alpha: complex = 1
    beta: complex = 1
    activation: str | None = None
    a_transform: str | None = None
    b_transform: str | None = None
    c_transform: str | None = None
    out_dtype: torch.dtype | None = None
    precision: str | None = None
    batch_invariant: bool = False
    tile: str | None = None
    gram: bool = False  # b is a view of a's memory.
    in_place: bool = False  # gemm_, into c.
    pre_activation: bool = False  # It is returned too, as for a call that needs a gradient.
    epilogue: RandomProgram | None = (
        None  # This makes it a fused_gemm, whose inputs are c and the bias.
    )
    second_b: View | None = None
    terms: tuple[tuple[View, View], ...] = ()  # The further a and b of a fused_gemm's sum.
    encoding: Encoding | None = None
    offsets: View | None = None  # With `ends`, this makes it a grouped_gemm.
    ends: tuple[int, ...] = ()
    # "integers" are small enough for exact sums, "special" adds a NaN and an infinity to those.
    data: str = "integers"
    guarded: bool = True  # Otherwise each tensor ends with its memory, for the sanitizers.
    on_host: bool = False  # Even a large reference is the CPU's, so a sanitizer meets only us.
    seed: int = 0

    __repr__ = _short_repr

    def views(self) -> dict[str, View]:
        views = {name: view for name in TENSORS if (view := getattr(self, name))}
        for index, (a, b) in enumerate(self.terms):
            views |= {f"a{index}": a} | {f"{name}{index}": b for name in self._rights()}
        if self.encoding:
            views |= {f"{name}_group_scale": self.encoding.scales for name in self._rights()}
        return views

    def call(self, function: Callable[..., T], tensors: Mapping[str, torch.Tensor]) -> T:
        """`function` is this case's op, its reference, or anything with their arguments."""
        rest: dict[str, Any] = dict(tensors)
        for name in self._rights():
            if self.encoding:
                rest[name] = self.encoding.weight(rest[name], rest.pop(f"{name}_group_scale"))
        if not self.epilogue:
            return function(**rest, **self.options())

        def operand(name: str) -> Any:
            first, tail = rest.pop(name), [rest.pop(f"{name}{i}") for i in range(len(self.terms))]
            return (first, *tail) if tail else first

        a, *rights = map(operand, ["a", *self._rights()])
        inputs = [rest.pop(name) for name in ("c", "bias") if name in rest]
        b = tuple(rights) if self.second_b else rights[0]
        return function(a, b, self.epilogue, *inputs, **rest, **self.options())

    def _rights(self) -> list[str]:
        return ["b", "second_b"] if self.second_b else ["b"]

    def options(self) -> dict[str, Any]:
        """The arguments that are not tensors, for the op that this is a call of."""
        names = [] if self.epilogue else ["activation"]
        if not self.offsets and not self.epilogue:
            names += ["alpha", "beta", "a_transform", "b_transform", "c_transform"]
        if not self.offsets or self.epilogue:
            names += ["precision", "batch_invariant", "tile"]
        out_dtype = self.c.dtype if self.c and self.in_place else self.out_dtype
        return {name: getattr(self, name) for name in names} | {"out_dtype": out_dtype}
