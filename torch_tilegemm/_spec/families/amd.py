"""AMD's matrix kernel: the mfma family for waves of 64 lanes, and wmma for waves of 32."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from ..distribution import Distribution, Factor, Pattern, axis_cpp, require
from ..document import Value
from ..elements import ELEMENTS
from ..shared import SWIZZLES, VECTOR_BYTES, Operand, SharedLayout, fit_copy, require_every_thread
from ..tile import Tile, orders_by_major, read_integer, read_pattern

_SIDE = 16  # Every atom gives 16 x 16 sums, and a lane one row of a and one column of b.
_STAGING_PADDING = 8  # Elements after each row of sums, in csrc/kernels/staging.h.
_16_BIT = ("float16", "bfloat16")


class _Atom(NamedTuple):
    cpp: str
    types: tuple[str, ...]
    instructions: str
    depth: int
    groups: int  # Of 16 lanes, which hold different parts of the depth.
    sum_rows: tuple[Factor, ...] = (Factor("lane", 4, 16), Factor("register", 4, 1))


class _Reading(NamedTuple):
    """How an operand with one major axis lies in shared memory, and is read from there."""

    pattern: Pattern
    swizzle: str


@dataclass(frozen=True, kw_only=True)
class _AmdTile(Tile):
    header = "hip/matrix_gemm.h"
    keys = ("wave", "atom", "stages", "copy", "k_major", "mn_major", "blocks_per_sm")
    atoms: ClassVar[dict[str, _Atom]]
    wave_size: ClassVar[int]

    atom: str
    wave: tuple[int, int]
    copy: Pattern
    k_major: _Reading
    mn_major: _Reading

    @classmethod
    def read(cls, entry: Value, patterns: Mapping[str, Pattern]) -> dict[str, Any]:
        def reading(value: Value, swizzles: tuple[str, ...]) -> _Reading:
            value.allow_keys(("read", "swizzle"))
            swizzle = value["swizzle"].choice("swizzle", swizzles)
            return _Reading(read_pattern(value["read"], patterns), swizzle)

        return {
            "wave": entry["wave"].integers("mn"),
            "atom": entry["atom"].choice("atom", cls.atoms),
            "stages": entry["stages"].integer(1, 2),
            "copy": read_pattern(entry["copy"], patterns),
            "k_major": reading(entry["k_major"], SWIZZLES),
            "mn_major": reading(entry["mn_major"], (*SWIZZLES, "lane_groups")),
            "blocks_per_sm": read_integer(entry, "blocks_per_sm", 1, 8),
        }

    def check(self) -> None:
        atom = self.atoms[self.atom]
        require(
            set(self.types) <= set(atom.types),
            f"the atom {self.atom} multiplies only {' and '.join(atom.types)}",
        )
        self.require_instructions(atom.instructions)
        require(
            len({architecture.banks for architecture in self.hardware}) == 1,
            "its architectures differ in their banks, which the swizzle depends on",
        )
        self.require_multiple("block", "wave", *zip(self.block, self.wave, strict=False))
        self.require_multiple("wave", "atom", *((extent, _SIDE) for extent in self.wave))
        require(
            self.block[2] % self.step_k == 0,
            f"the block's k ({self.block[2]}) is no multiple of the {self.step_k} read at a time",
        )
        self.require_registers(math.prod(self.wave) // self.wave_size, most=4 * self.wave_size)
        for operand in self.operands():
            require_every_thread(operand.copy, self.threads)

    @property
    def waves(self) -> tuple[int, int]:
        return self.block[0] // self.wave[0], self.block[1] // self.wave[1]

    @property
    def threads(self) -> int:
        return math.prod(self.waves) * self.wave_size

    @property
    def run(self) -> int:
        """How many neighbours along K a lane takes: 16 bytes, or an instruction's if more."""
        atom = self.atoms[self.atom]
        return max(atom.depth // atom.groups, VECTOR_BYTES // self.element_bytes)

    @property
    def step_k(self) -> int:
        return self.atoms[self.atom].groups * self.run

    @property
    def kernel(self) -> str:
        return "MatrixKernel"

    @property
    def launcher(self) -> str:
        return "launch_by_orders"

    def variants(self, majors: tuple[str, str] | None = None) -> list[str]:
        orders = [majors] if majors else itertools.product(("K", "MN"), repeat=2)
        return [f", Major::k{a}, Major::k{b}" for a, b in orders]

    @property
    def shared_bytes(self) -> int:
        m, n, k = self.block
        staged_sums = (
            self.products * _SIDE * (n + _STAGING_PADDING) * ELEMENTS[self.types[0]].sum_size
        )
        return max(self.stages * (m + self.products * n) * k * self.element_bytes, staged_sums)

    def operands(self) -> list[Operand]:
        operands = []
        for name, major, shape in self.stored_shapes():
            pattern, swizzle = self.k_major if major == "k" else self.mn_major
            read = self._fit_read(name, pattern)
            if major == "mn":
                read = _transposed(read)
            geometry = {}
            if swizzle == "lane_groups":
                span = _SIDE * math.gcd(read.vector * self.element_bytes, VECTOR_BYTES)
                geometry = {"chunk_bytes": span, "group_rows": self.run}
            banks = self.hardware[0].banks
            layout = SharedLayout(*shape, self.element_bytes, banks, swizzle, **geometry)
            copy = fit_copy(self.copy, layout, self.threads, self.wave_size)
            operands.append(Operand(name, major, layout, copy, read))
        return operands

    def _fit_read(self, name: str, pattern: Pattern) -> Distribution:
        """One step of K, as rows of a or columns of b by K. Waves are numbered row by row."""
        axis, wave_stride = (0, self.waves[1]) if name == "a" else (1, 1)
        waves, groups = self.waves[axis], self.atoms[self.atom].groups
        shape = self.block[axis], self.step_k
        read = pattern.fit(shape, waves=waves, lanes=_SIDE * groups, vector=self.run)

        depth = (Factor("lane", groups, _SIDE),) * (groups > 1) + (Factor("register", self.run, 1),)
        row_registers = [f for f in read.rows if f.owner == "register"]
        require(
            read.columns == depth
            and [f for f in read.rows if f.owner == "lane"] == [Factor("lane", _SIDE, 1)]
            and read.count("wave") == waves
            and row_registers == sorted(row_registers, key=lambda f: -f.stride),
            f"the atom can't take its operands from the distribution {pattern.name}, whose rows "
            "must have {lane: 16, stride: 1} and every wave, and whose columns be [lane, vector]",
        )
        rows = tuple(
            dataclasses.replace(f, stride=f.stride * wave_stride) if f.owner == "wave" else f
            for f in read.rows
        )
        return Distribution(rows, read.columns)

    def _sum_axis(self, name: str, pattern: Pattern) -> tuple[Factor, ...]:
        """The rows of the sums for a, or their columns for b: those that the lanes have read.

        Registers count the atom's own first, then the atoms down, then those across.
        """
        sum_rows = self.atoms[self.atom].sum_rows
        stride = Distribution(sum_rows, ()).count("register")
        if name == "b":
            stride *= self.wave[0] // _SIDE
        axis: list[Factor] = []
        for factor in self._fit_read(name, pattern).rows:
            if factor.owner == "register":
                axis.append(Factor("register", factor.extent, factor.stride // self.run * stride))
            else:
                axis += sum_rows if (name, factor.owner) == ("a", "lane") else [factor]
        return tuple(axis)

    def members(self) -> list[str]:
        lines = [
            f"using Sum = {ELEMENTS[self.types[0]].sum_cpp};",
            f"template <class T> using Atom = {self.atoms[self.atom].cpp}<T>;",
        ]
        for operand in self.operands():
            assert operand.read
            reading = self.k_major if operand.major == "k" else self.mn_major
            lines += [
                f"struct {operand.label} {{",
                f"  static constexpr Major kMajor = Major::k{operand.major.upper()};",
                f"  using Copy = {operand.copy.cpp()};",
                f"  using Read = {operand.read.cpp()};",
                f"  using Swizzle = {operand.layout.cpp()};",
                f"  using SumAxis = {axis_cpp(self._sum_axis(operand.name, reading.pattern))};",
                "};",
            ]
        return lines + orders_by_major(self.k_major_only)


def _transposed(read: Distribution) -> Distribution:
    """Numbers the registers along the rows first, which are then the contiguous axis."""
    run = read.columns[-1].extent
    rows_held = read.count("register") // run
    depth = (*read.columns[:-1], Factor("register", run, rows_held))
    across = tuple(
        dataclasses.replace(f, stride=f.stride // run) if f.owner == "register" else f
        for f in read.rows
    )
    return Distribution(depth, across)


@dataclass(frozen=True, kw_only=True)
class MfmaTile(_AmdTile):
    family = "mfma"
    allowed_types = (*_16_BIT, "float32", "float64")
    wave_size = 64
    atoms: ClassVar[dict[str, _Atom]] = {
        "m16n16k16": _Atom("Mfma16x16x16", _16_BIT, "mfma", 16, 4),
        "m16n16k32": _Atom("Mfma16x16x32", _16_BIT, "mfma_gfx950", 32, 4),
        "m16n16k4_f32": _Atom("Mfma16x16x4", ("float32",), "mfma", 4, 4),
        "m16n16k4_f64": _Atom(
            "Mfma16x16x4",
            ("float64",),
            "mfma",
            4,
            4,
            (Factor("register", 4, 1), Factor("lane", 4, 16)),
        ),
    }


@dataclass(frozen=True, kw_only=True)
class WmmaTile(_AmdTile):
    family = "wmma"
    allowed_types = _16_BIT
    wave_size = 32
    atoms: ClassVar[dict[str, _Atom]] = {
        "m16n16k16_gfx11": _Atom(
            "WmmaGfx11",
            _16_BIT,
            "wmma_gfx11",
            16,
            1,
            (Factor("register", 8, 1), Factor("lane", 2, 16)),
        ),
        "m16n16k16_gfx12": _Atom(
            "WmmaGfx12",
            _16_BIT,
            "wmma_gfx12",
            16,
            2,
            (Factor("lane", 2, 16), Factor("register", 8, 1)),
        ),
    }
