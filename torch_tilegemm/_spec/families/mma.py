"""The cp.async, ldmatrix and mma.sync kernel, for sm_80 and later."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..distribution import Distribution, Factor, Pattern, require
from ..document import Value
from ..elements import ELEMENTS
from ..shared import SWIZZLES, Operand, SharedLayout, fit_copy, require_every_thread
from ..tile import Tile, constants, orders_by_major, read_choice, read_integer, read_pattern
from .mma_reads import fragment_read

_WAVE_SIZE = 32
_BANKS = 32
_SPLIT_PLANES = 3


class _Atom(NamedTuple):
    cpp: str
    shape: tuple[int, int, int]
    instructions: dict[tuple[str, str], str]  # The set that each (type, math) needs.


_ATOMS = {
    "m16n8k16": _Atom(
        "Mma16x8x16",
        (16, 8, 16),
        {("float16", "native"): "mma", ("bfloat16", "native"): "mma", ("float32", "split"): "mma"},
    ),
    "m16n8k32": _Atom("Mma16x8x32", (16, 8, 32), {("int8", "native"): "mma"}),
    "m16n8k8": _Atom(
        "Mma16x8x8", (16, 8, 8), {("float32", "tf32"): "mma", ("float64", "native"): "mma_sm90"}
    ),
    "m16n8k4": _Atom("Mma16x8x4", (16, 8, 4), {("float64", "native"): "mma_sm90"}),
    "m8n8k4": _Atom("Mma8x8x4", (8, 8, 4), {("float64", "native"): "mma"}),
}


@dataclass(frozen=True, kw_only=True)
class MmaTile(Tile):
    family = "mma"
    parking_bytes = 64  # Behind the stages, for the work item.
    header = "cuda/mma_gemm.h"
    keys = ("wave", "atom", "math", "stages", "copy", "swizzle", "blocks_per_sm")
    allowed_types = ("float16", "bfloat16", "float32", "float64", "int8")

    atom: str
    wave: tuple[int, int]
    copy: Pattern
    swizzle: str

    @classmethod
    def read(cls, entry: Value, patterns: Mapping[str, Pattern]) -> dict[str, Any]:
        return {
            "wave": entry["wave"].integers("mn"),
            "atom": entry["atom"].choice("atom", _ATOMS),
            "math": read_choice(entry, "math", ("native", "tf32", "split")),
            "stages": entry["stages"].integer(2, 8),
            "copy": read_pattern(entry["copy"], patterns),
            "swizzle": read_choice(entry, "swizzle", (*SWIZZLES, "lane_groups", "padded")),
            "blocks_per_sm": read_integer(entry, "blocks_per_sm", 1, 8),
        }

    def check(self) -> None:
        atom = _ATOMS[self.atom]
        runs = ", ".join(f"{name} ({math})" for name, math in atom.instructions)
        for name in self.types:
            require(
                (name, self.math) in atom.instructions,
                f"the atom {self.atom} runs {runs}, but not {name} with `math: {self.math}`",
            )
            self.require_instructions(atom.instructions[name, self.math])
        self.require_multiple("block", "wave", *zip(self.block, self.wave, strict=False))
        share = (*self.wave, self.block[2])
        self.require_multiple("wave", "atom", *zip(share, atom.shape, strict=True))
        require(
            self.block[2] % (2 * atom.shape[2]) == 0,
            "the block's k must be an even number of atoms",
        )
        self.require_registers(self.wave[0] * self.wave[1] // _WAVE_SIZE, most=128)
        for operand in self.operands():
            require_every_thread(operand.copy, self.threads)
        self.require_parking()

    @property
    def kernel(self) -> str:
        return "MmaKernel"

    @property
    def waves(self) -> tuple[int, int]:
        return self.block[0] // self.wave[0], self.block[1] // self.wave[1]

    @property
    def threads(self) -> int:
        return self.waves[0] * self.waves[1] * _WAVE_SIZE

    @property
    def stored_bytes(self) -> int:
        """The size of an element in shared memory."""
        return 2 if self.math == "split" else self.element_bytes

    @property
    def k_major_only(self) -> bool:
        # ldmatrix transposes only 16-bit elements, and split planes are packed in any case.
        return self.element_bytes in (1, 4)

    @property
    def chunk_bytes(self) -> int:
        return 32 if self.stored_bytes == 8 else 16  # Four lanes read one chunk together.

    @property
    def shared_bytes(self) -> int:
        planes = _SPLIT_PLANES if self.math == "split" else 1
        a, b = (
            max(operand.layout.size_bytes for operand in self.operands() if operand.name == name)
            for name in "ab"
        )
        return self.stages * planes * (a + self.products * b)

    def operands(self) -> list[Operand]:
        operands = []
        for name, major, shape in self.stored_shapes():
            if major == "k" or not self.k_major_only:
                padding = self.chunk_bytes if self.swizzle == "padded" else 0
                swizzle = "none" if padding else self.swizzle
                layout = SharedLayout(
                    *shape, self.stored_bytes, _BANKS, swizzle, self.chunk_bytes, padding
                )
                copy = fit_copy(self.copy, layout, self.threads, _WAVE_SIZE)
                read = self._fragment_read(name, major)
                operands.append(Operand(name, major, layout, copy, read, self.stored_bytes < 8))
        return operands

    def _fragment_read(self, name: str, major: str) -> Distribution:
        axis, wave_stride = (0, self.waves[1]) if name == "a" else (1, 1)
        shape = _ATOMS[self.atom].shape
        waves = Factor("wave", self.waves[axis], wave_stride)
        return fragment_read(
            major, self.block[axis], (shape[axis], shape[2]), waves, self.stored_bytes
        )

    def members(self) -> list[str]:
        stored = "bfloat16" if self.math == "split" else self.types[0]
        return [
            f"using Element = {ELEMENTS[stored].cpp};",
            *constants(kWavesM=self.waves[0], kWavesN=self.waves[1]),
            *constants(kParkingBytes=self.parking_bytes),
            f"template <class T> using Atom = {_ATOMS[self.atom].cpp}<T>;",
            *map(self._storage, self.operands()),
            *orders_by_major(self.k_major_only),
        ]

    def _storage(self, operand: Operand) -> str:
        layout = operand.layout
        padding = layout.padding_bytes // layout.element_bytes
        arguments = (
            f"Major::k{operand.major.upper()}, {operand.copy.cpp()}, {layout.cpp()}, {padding}"
        )
        return f"using {operand.label} = Storage<{arguments}>;"
