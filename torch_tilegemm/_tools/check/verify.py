"""Runs a case amid poisoned memory, and compares every element with the reference."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ... import reference
from ..._ops.api import fused_gemm, gemm, gemm_, grouped_gemm
from ..._ops.binding import ops
from . import blocks, bounds
from .blocks import BlockCase
from .case import Case, View

_GUARD = 256  # Elements on either side of a tensor. A multiple of every alignment.
_MOST_ELEMENTS_ON_HOST = 1 << 18  # A larger case is quicker to work out on the GPU.


class Mismatch(AssertionError):
    pass


def verify(case: Case | BlockCase, device: torch.device | str) -> None:
    """Raises Mismatch unless the call gives the reference's result."""
    device = torch.device(device)
    if isinstance(case, BlockCase):
        fault = blocks.fault(case, device)
        _require(case, device, not fault, fault)
    else:
        _verify_product(case, device)


def _verify_product(case: Case, device: torch.device) -> None:
    """The op must also write nothing but its results."""
    elements = math.prod(case.a.size[:-1]) * math.prod(case.b.size[-1:]) + case.a.span + case.b.span
    judge = torch.device("cpu") if case.on_host or elements <= _MOST_ELEMENTS_ON_HOST else device
    start = _GUARD * case.guarded
    views = case.views()
    generator = torch.Generator(judge).manual_seed(case.seed)
    before = {name: _memory(case, name, view, generator) for name, view in views.items()}
    memory = {name: _copy(content, device) for name, content in before.items()}
    if case.gram:
        before["b"], memory["b"] = before["a"], memory["a"]
    inputs: dict[str, Any] = {name: view.of(before[name], start) for name, view in views.items()}
    arguments: dict[str, Any] = {name: view.of(memory[name], start) for name, view in views.items()}
    if case.offsets:
        ends = torch.full((case.offsets.span,), -1, dtype=case.offsets.dtype)
        case.offsets.of(ends).copy_(torch.tensor(case.ends))
        inputs["offsets"] = case.offsets.of(_copy(ends, judge))
        arguments["offsets"] = case.offsets.of(_copy(ends, device))

    expected = _expected(case, inputs)
    if case.in_place:
        options = case.options()
        del options["out_dtype"]
        gemm_(**arguments, **options)
        results = [views["c"].of(_copy(memory["c"], judge), start)]
    else:
        # The allocator is likely to hand these blocks on, and an element left unwritten then shows.
        poisoned = [_poison(values.numel(), values.dtype, device) for _, values in expected]
        del poisoned
        results = tree_leaves(case.call(_op_of(case), arguments))
        _require(
            case, device, all(x.is_contiguous() for x in results), "a result is not contiguous"
        )
        results = [_copy(result, judge) for result in results]
    after = {name: _copy(content, judge) for name, content in memory.items()}
    torch.get_device_module(device).synchronize(device)

    for index, (result, (formula, values)) in enumerate(zip(results, expected, strict=True)):
        name = f"result {index}" if len(results) > 1 else "the result"
        found, wanted = (result.shape, result.dtype), (values.shape, values.dtype)
        _require(case, device, found == wanted, f"{name} is {found}, not {wanted}")
        fault = _fault(formula, inputs, result.resolve_conj().resolve_neg(), values)
        _require(case, device, not fault, f"in {name}, {fault}")
    for name, view in views.items():
        if case.in_place and name == "c":
            for content in (after[name], before[name]):
                content.as_strided(view.size, view.stride, start + view.offset).zero_()
        untouched = torch.equal(after[name].view(torch.uint8), before[name].view(torch.uint8))
        _require(case, device, untouched, f"memory in or around {name} was overwritten")


def _op_of(case: Case) -> Callable[..., Any]:
    if case.epilogue:
        return fused_gemm
    if case.pre_activation:
        name = "_grouped_gemm" if case.offsets else "_gemm"
        op: Callable[..., Any] = getattr(ops, f"{name}_with_pre_activation")
        return op
    return grouped_gemm if case.offsets else gemm


def _expected(case: Case, inputs: dict[str, Tensor]) -> list[tuple[Case, Tensor]]:
    """Each result, beside the case whose bounds it must keep."""
    if case.epilogue:
        return [(case, values) for values in case.call(reference.fused_gemm, inputs)]
    function: Callable[..., Tensor] = reference.grouped_gemm if case.offsets else reference.gemm
    formulas = [case, *[dataclasses.replace(case, activation=None)] * case.pre_activation]
    return [(formula, formula.call(function, inputs)) for formula in formulas]


def _copy(tensor: Tensor, device: torch.device) -> Tensor:
    """Does not wait: where processes share a GPU, each wait costs a turn of all the others."""
    return tensor.to(device, copy=True, non_blocking=True)


def _require(case: Case | BlockCase, device: torch.device, condition: bool, fault: str) -> None:
    if not condition:
        raise Mismatch(f"{fault}. {reproduction(case, device)}")


def reproduction(case: Case | BlockCase, device: torch.device) -> str:
    return (
        "To reproduce:\n"
        "    import torch; from torch_tilegemm._tools.check import *\n"
        f"    verify({case!r}, {str(device)!r})"
    )


def _fault(case: Case, inputs: dict[str, Tensor], result: Tensor, expected: Tensor) -> str:
    right = (result == expected) | (result.isnan() & expected.isnan())
    if not right.all() and not bounds.is_exact(case) and result.dtype != torch.int32:
        exact, allowed = bounds.allowed_error(case, inputs, result.dtype)
        right |= exact.isfinite() & (_distance(result, exact) <= allowed)
    if right.all():
        return ""
    wrong = (~right).nonzero()
    first, last = tuple(wrong[0].tolist()), tuple(wrong[-1].tolist())
    return (
        f"{len(wrong)} of {right.numel()} elements are wrong, from {first} to {last}: "
        f"the first is {result[first].item()}, not {expected[first].item()}"
    )


def _distance(result: Tensor, exact: Tensor) -> Tensor:
    """An infinity stands for every value past the largest finite one."""
    if result.is_complex():
        return _distance(result.real, exact.real).hypot(_distance(result.imag, exact.imag))
    shortfall = (torch.finfo(result.dtype).max - exact * result.sign()).clamp(min=0)
    return torch.where(result.isinf(), shortfall, (result - exact).abs())


def _poison(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    value = math.nan if dtype.is_floating_point or dtype.is_complex else 101
    return torch.full((count,), value, dtype=dtype, device=device)


def _memory(case: Case, name: str, view: View, generator: torch.Generator) -> Tensor:
    """A tensor's values, with poison wherever the op must not look."""
    guard = _GUARD * case.guarded
    # Whole chunks of 16 bytes, since compute-sanitizer takes a partial cp.async for a whole one.
    chunk = 16 // view.dtype.itemsize
    length = -(-(view.offset + view.span + 2 * guard) // chunk) * chunk
    memory = _poison(length, view.dtype, generator.device)
    if (
        (name in ("a", "b") and case.alpha == 0)
        or (name == "c" and case.beta == 0)
        or not view.span
    ):
        return memory
    stored = [
        1 if stride == 0 else size for size, stride in zip(view.size, view.stride, strict=True)
    ]
    tensor = memory.as_strided(stored, view.stride, guard + view.offset)
    tensor.copy_(_values(case, name, view.dtype, stored, generator))
    if case.offsets and name != "bias":  # Nothing past the last group's end may reach the result.
        by_rows = len(case.b.size) == 3
        axis = 1 if name == "a" and not by_rows else 0
        if (name == "a" or not by_rows) and view.stride[axis]:
            rest = tensor.transpose(0, axis)[max((0, *case.ends)) :]
            rest.copy_(_poison(1, view.dtype, generator.device))
    return memory


def _values(
    case: Case, name: str, dtype: torch.dtype, size: list[int], generator: torch.Generator
) -> Tensor:
    source: dict[str, Any] = {"generator": generator, "device": generator.device}

    def draw() -> Tensor:
        if dtype == torch.uint8:
            return torch.randint(256, size, **source).float()
        if case.data == "normal" and dtype in (torch.int8, torch.int32):
            return torch.randint(-128, 128, size, **source).float()
        if case.data == "normal":
            wide = torch.float64 if dtype.to_real() == torch.float64 else torch.float32
            values = torch.randn(size, dtype=wide, **source)
            return values + values.sign() / 64  # Clear of the subnormals that gfx90a flushes.
        if name.endswith("_scale"):  # A program's reductions have no bits to spare for fractions.
            return 2.0 ** torch.randint(0 if case.epilogue else -2, 2, size, **source)
        return torch.randint(-2, 3, size, **source).float()

    values = draw()
    if case.data == "special" and name in ("a", "b", "c") and not dtype.is_complex:
        # What a complex factor or GELU makes of an infinity differs between PyTorch's own kernels.
        real = not any(view.dtype.is_complex for view in case.views().values())
        infinite = (
            name == "b"
            and real
            and bounds.is_exact(case)
            and dtype not in reference._WITHOUT_INFINITY
        )
        if dtype.is_floating_point:
            place = torch.randint(values.numel(), (), **source)
            values.view(-1)[place] = -math.inf if infinite else math.nan
    return torch.complex(values, draw()) if dtype.is_complex else values
