"""Writes the inline assembly that multiplies one stage of a wgmma tile.

Operand types and orders are spelled in the instruction, yet we choose them at run time. The branch
among the forms has to be inside one asm statement: around several, the compiler gives each its own
accumulators, and spills.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from ..elements import ELEMENTS

PTX_TYPES = {
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "tf32",
    "int8": "s8",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
}
_K_BYTES = 32  # Of one instruction.
_DESCRIPTOR_UNIT = 16
# Split float32: which of the three planes of a and of b meet, the smallest products first.
_SPLIT_TERMS = ((2, 0), (0, 2), (1, 1), (1, 0), (0, 1), (0, 0))


@dataclass(frozen=True)
class Stage:
    types: tuple[str, ...]
    math: str
    m: int
    n: int
    stored_n: int
    line_bytes: int

    @property
    def _type_pairs(self) -> list[tuple[str, str]]:
        if self.math == "split":
            return [("bfloat16", "bfloat16")]
        if self.types[0].startswith("float8"):
            return list(itertools.product(self.types, repeat=2))
        return [(name, name) for name in self.types]

    @property
    def _element_bytes(self) -> int:
        return ELEMENTS[self._type_pairs[0][0]].size

    @property
    def _orders(self) -> list[tuple[int, ...]]:
        """Whether a and b are MN-major, which only 16-bit operands can be."""
        return list(itertools.product((0, 1) if self._element_bytes == 2 else (0,), repeat=2))

    def form_function(self) -> list[str]:
        """C++ that finds a launch's form: its index among the pairs of types and of orders."""
        pair = "".join(
            f"launch.a.type == DType::{ELEMENTS[a].enumerator} && "
            f"launch.b.type == DType::{ELEMENTS[b].enumerator} ? {index} : "
            for index, (a, b) in enumerate(self._type_pairs[:-1])
        )
        order = "2 * int(launch.a_major) + int(launch.b_major)" if self._orders[1:] else "0"
        return [
            "static TILEGEMM_DEVICE int form_of(const Launch& launch) {",
            f"  return {len(self._orders)} * ({pair}{len(self._type_pairs) - 1}) + {order};",
            "}",
        ]

    def issue_function(self) -> list[str]:
        """C++ that fences, issues and commits d = a * b, or d += a * b, over the stage's K."""
        count = self.n // 2
        forms = [self._form(*form) for form in itertools.product(self._type_pairs, self._orders)]
        lines = [
            "{ .reg .pred accumulate, upper; .reg .b32 form; .reg .b64 a0, b0, a, b;",
            f"mov.b32 form, %{count}; mov.b64 a0, %{count + 1}; mov.b64 b0, %{count + 2};",
            f"setp.ne.b32 accumulate, %{count + 3}, 0;",
            *_choose(forms, 0),
            "done: }",
        ]
        constraint = "+r" if self.types == ("int8",) else "+f"
        outputs = ", ".join(f'"{constraint}"(d[{index}])' for index in range(count))
        return [
            f"static TILEGEMM_DEVICE void issue_stage(Array<Sum, {count}>& d, int form,",
            "                                        uint64_t a, uint64_t b, bool accumulate) {",
            "  asm volatile(",
            *(f'      "{line}\\n"' for line in lines),
            f"      : {outputs}",
            '      : "r"(form), "l"(a), "l"(b), "r"(int(accumulate)) : "memory");',
            "}",
        ]

    def _form(self, types: tuple[str, str], order: tuple[int, ...]) -> list[str]:
        integer = types[0] == "int8"
        name = (
            f"wgmma.mma_async.sync.aligned.m64n{self.n}k{_K_BYTES // self._element_bytes}"
            f".{'s32' if integer else 'f32'}.{PTX_TYPES[types[0]]}.{PTX_TYPES[types[1]]}"
        )
        registers = ", ".join(f"%{index}" for index in range(self.n // 2))
        signs = "" if integer else ", 1, 1"
        transposes = f", {order[0]}, {order[1]}" if self._orders[1:] else ""

        lines = ["wgmma.fence.sync.aligned;"]
        terms = _SPLIT_TERMS if self.math == "split" else ((0, 0),)
        steps = itertools.product(terms, range(self.line_bytes // _K_BYTES))
        for index, ((a_plane, b_plane), k) in enumerate(steps):
            a = a_plane * self.m * self.line_bytes + k * _k_step(self.m, order[0])
            b = b_plane * self.stored_n * self.line_bytes + k * _k_step(self.n, order[1])
            lines += [
                f"add.s64 a, a0, {a // _DESCRIPTOR_UNIT}; add.s64 b, b0, {b // _DESCRIPTOR_UNIT};",
                f"{name} {{{registers}}}, a, b, {'1' if index else 'accumulate'}"
                f"{signs}{transposes};",
            ]
        return [*lines, "wgmma.commit_group.sync.aligned;", "bra.uni done;"]


def _k_step(extent: int, mn_major: int) -> int:
    """Bytes from one instruction's K to the next: along a line, or 16 lines on."""
    return 16 * 2 * min(extent, 64) if mn_major else _K_BYTES


def _choose(forms: list[list[str]], first: int) -> list[str]:
    """A binary search for `form` among `forms`, which are numbered from `first`."""
    if len(forms) == 1:
        return forms[0]
    half = len(forms) // 2
    middle = first + half
    return [
        f"setp.ge.s32 upper, form, {middle}; @upper bra.uni from_{middle};",
        *_choose(forms[:half], first),
        f"from_{middle}:",
        *_choose(forms[half:], middle),
    ]
