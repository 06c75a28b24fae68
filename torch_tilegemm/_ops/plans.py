"""What was built, and what a call would run."""

import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._program.compile import can_compile, source_of
from .._program.graph import parse
from .._program.variant import Variant
from . import call, formula
from .binding import ops
from .operands import autocast
from .terms import Lefts, Right, Rights, Term, as_arguments

Device = torch.device | str | int

_DECODING = {None: "", "main loop": "decodes in the main loop, ", "pass": "decodes in a pass, "}


@dataclass(frozen=True)
class Tile:
    """One kernel configuration of the spec. `gemm(..., tile=name)` forces it."""

    name: str
    family: str
    dtypes: tuple[torch.dtype, ...]
    block_m: int
    block_n: int
    block_k: int
    decodes: bool = False
    """Whether it decodes a `QuantizedWeight` in its main loop. It then takes no other `b`."""


@dataclass(frozen=True)
class Plan:
    """How `gemm` or `fused_gemm` runs a call."""

    plan: str
    """All the choices in one string. As `gemm`'s `tile` argument, it runs exactly this plan."""
    tile: str | None = None
    """None where no kernel of ours runs: for CPU tensors, and for an empty result."""
    split_k: int = 1
    slices: int = 1
    """How many pieces the call is cut into to bound its scratch."""
    swapped: bool = False
    """Whether the transposed product is computed."""
    copies_a: bool = False
    copies_b: bool = False
    quantizes: bool = False
    """Whether `precision="float8"` does round the operands to float8."""
    scratch_bytes: int = 0
    predicted_microseconds: float = 0
    tuned: bool = False
    """Whether a stored result of `tune` chose the plan, rather than the cost model."""
    key: str = ""
    """Equal for calls that share a tuning result."""
    program: str | None = None
    """What the call's function was traced to, a line for each operation."""
    fused: bool = False
    """Whether the program runs inside the product's kernel."""
    source: str | None = None
    """The device code that the program becomes, if `explain` was asked for it."""
    decodes: str | None = None
    """Where a `QuantizedWeight` is decoded: in the "main loop", or in a "pass" before it."""

    def __str__(self) -> str:
        if self.program is None:
            return self._product()
        where = "inside the product's kernel" if self.fused else "after the product"
        return f"{self._product()}\nprogram, run {where}:\n{textwrap.indent(self.program, '  ')}"

    def _product(self) -> str:
        if self.tile is None:
            return "no tile: the result is empty, or ATen computes it on the CPU"
        copied = " and ".join(["a"] * self.copies_a + ["b"] * self.copies_b)
        return (
            f"{self.plan}: {'quantises' if self.quantizes else 'copies'} {copied or 'nothing'}, "
            f"{_DECODING[self.decodes]}{self.scratch_bytes:,} bytes of scratch, "
            f"{self.predicted_microseconds:.1f} us predicted{', tuned' if self.tuned else ''}"
        )


def tiles(device: Device | None = None, decoding: bool = False) -> list[Tile]:
    """The tiles built for a GPU, by default the current one. Empty without a GPU.

    With `decoding`, those that take only a `QuantizedWeight` are listed too.
    """
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    return [
        Tile(**fields | {"dtypes": tuple(getattr(torch, name) for name in fields["dtypes"])})
        for fields in ops._tiles(torch.device(device))
        if decoding or not fields["decodes"]
    ]


def explain(
    a: Lefts,
    b: Rights,
    *args: Any,
    epilogue: Callable[..., Any] | None = None,
    inputs: Sequence[Tensor | float] = (),
    source: bool = False,
    **kwargs: Any,
) -> Plan:
    """The plan that `gemm` would run for the same arguments, or with an `epilogue`, `fused_gemm`.

    With `offsets=` alone it is `grouped_gemm`'s. Raises what the call would, so with `tile=` it
    also says whether that tile can run it. For a function it compiles the kernel, and with
    `source` also returns the generated code.
    """
    if epilogue is not None:
        return _plan_of(call.lower(a, b, epilogue, inputs, *args, **kwargs), source)
    if not isinstance(a, Tensor) and not inputs:
        return _plan_of(call.lower(a, b, call.bare, (), *args, **kwargs), source)
    if inputs or not isinstance(a, Tensor) or not isinstance(b, Right):
        raise ValueError("explain has inputs or a pair of b, but no epilogue to take them")
    if any(map(callable, kwargs.values())):
        if "offsets" in kwargs:
            raise ValueError("with offsets, explain takes a function only as its epilogue")
        is_program = formula.needs_program(kwargs)
        a, b = formula.transform_operands(autocast(a), autocast(b), kwargs, is_program)
    if formula.needs_program(kwargs):
        return _plan_of(formula.lower(a, b, *args, **kwargs), source)
    plans = _formula_plans(False, a, b, args, kwargs)
    return plans[0] if plans else Plan("none")


def candidates(
    a: Lefts,
    b: Rights,
    epilogue: Callable[..., Any] | None = None,
    inputs: Sequence[Tensor | float] = (),
    **kwargs: Any,
) -> list[Plan]:
    """The plans worth timing for `explain`'s arguments, the predicted best first."""
    if epilogue is None and isinstance(a, Tensor):
        return _formula_plans(True, a, b, (), kwargs)
    fused = call.lower(a, b, epilogue or call.bare, inputs, **kwargs)
    return [Plan(**fields) for fields, *_ in _program_plans(True, fused)]


def _formula_plans(
    are_all: bool, a: Tensor, b: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> list[Plan]:
    left, rights, keywords = as_arguments([Term(autocast(a), [autocast(b)])])
    plans = ops._plans(a.device, are_all, left, rights, *args, **kwargs, **keywords)
    return [Plan(**fields) for fields, *_ in plans]


def _program_plans(are_all: bool, fused: call.Call) -> Any:
    names = [argument.name for argument in ops._fused_gemm.default._schema.arguments]
    arguments = dict(zip(names, fused.arguments(), strict=False))
    return ops._plans(fused.device, are_all, **arguments, **fused.keywords or {})


def _plan_of(fused: call.Call, with_source: bool) -> Plan:
    graph, device, plans = parse(fused.program.text), fused.device, _program_plans(False, fused)
    if not plans:
        return Plan("none", program=str(graph))
    fields, variant, *_ = plans[0]
    return Plan(
        **fields,
        program=str(graph),
        fused=can_compile(graph, variant, device) and Variant.parse(variant).tile != "epilogue",
        source=source_of(graph, variant) if with_source else None,
    )


def set_tuned(device: Device, key: str, plan: str, beats_vendor: bool) -> None:
    """Overrides the cost model for `key`. An empty plan forgets the key, an empty key all keys."""
    ops._set_tuned(torch.device(device), key, plan, beats_vendor)
