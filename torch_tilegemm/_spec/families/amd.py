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
from ..shared import SWIZZLES, VECTOR_BYTES, Operand, SharedLayout, fit_copy
from ..tile import Tile, constants, orders_by_major, read_choice, read_integer, read_pattern

_SIDE = 16  # Every atom gives 16 x 16 sums, and a lane one row of a and one column of b.
_STAGING_PADDING = 8  # Elements after each row of sums, in csrc/kernels/staging.h.
_TRANSPOSED_ROWS = 4  # That 16 lanes take with one transposing read.
_PINGPONG_WAVES = 8  # Two on each SIMD.
_MOST_PENDING_LOADS = 63  # That a wait can name.
_SCALE_BLOCK = 128
_16_BIT = ("float16", "bfloat16")
_FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
_FNUZ = ("float8_e4m3fnuz", "float8_e5m2fnuz")


class _Atom(NamedTuple):
    cpp: str
    types: tuple[str, ...]
    instructions: str
    depth: int
    groups: int  # Of 16 lanes, which hold different parts of the depth.
    sum_rows: tuple[Factor, ...] = (Factor("lane", 4, 16), Factor("register", 4, 1))
    math: str = "native"


class _Reading(NamedTuple):
    """How an operand with one major axis lies in shared memory, and is read from there."""

    pattern: Pattern
    swizzle: str
    transposes: bool


@dataclass(frozen=True, kw_only=True)
class _AmdTile(Tile):
    header = "hip/matrix_gemm.h"
    keys = (
        *("wave", "atom", "stages", "schedule", "load"),
        *("copy", "k_major", "mn_major", "blocks_per_sm"),
    )
    atoms: ClassVar[dict[str, _Atom]]
    wave_size: ClassVar[int]

    atom: str
    wave: tuple[int, int]
    schedule: str
    load: str
    copy: Pattern
    k_major: _Reading
    mn_major: _Reading | None

    @classmethod
    def read(cls, entry: Value, patterns: Mapping[str, Pattern]) -> dict[str, Any]:
        def reading(value: Value, is_mn_major: bool) -> _Reading:
            value.allow_keys(("read", "swizzle", *["transpose"] * is_mn_major))
            swizzle = value["swizzle"].choice(
                "swizzle", (*SWIZZLES, *["lane_groups"] * is_mn_major)
            )
            return _Reading(read_pattern(value["read"], patterns), swizzle, value.flag("transpose"))

        atom = entry["atom"].choice("atom", cls.atoms)
        mn_major = entry.get("mn_major")
        return {
            "wave": entry["wave"].integers("mn"),
            "atom": atom,
            "math": cls.atoms[atom].math,
            "stages": entry["stages"].integer(1, 2),
            "schedule": read_choice(entry, "schedule", ("cooperative", "pingpong")),
            "load": read_choice(entry, "load", ("registers", "direct")),
            "copy": read_pattern(entry["copy"], patterns),
            "k_major": reading(entry["k_major"], False),
            "mn_major": reading(mn_major, True) if mn_major else None,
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
        if self.pingpong:
            require(
                math.prod(self.waves) == _PINGPONG_WAVES and self.wave[0] % (2 * _SIDE) == 0,
                f"ping-pong needs {_PINGPONG_WAVES} waves, each of a multiple of {2 * _SIDE} rows",
            )
        require(self.k_major_only or self.element_bytes > 1, "8-bit types can have no mn_major")
        if self.mn_major and self.mn_major.transposes:
            require(self.atom == "m16n16k32", "only the atom m16n16k32 has transposing reads")
        operands = self.operands()
        if self.load == "direct":
            self._check_direct_loads(operands)

    def _check_direct_loads(self, operands: list[Operand]) -> None:
        self.require_instructions("mfma_gfx950")
        require(self.stages == 2, "direct loads fill one stage while another is read: it needs two")
        for operand in operands:
            copy, layout = operand.copy, operand.layout
            places = (copy.element(lane, 0, self.wave_size) for lane in range(self.wave_size))
            starts = [
                row * layout.row_bytes + column * self.element_bytes for row, column in places
            ]
            require(
                starts == [lane * VECTOR_BYTES for lane in range(self.wave_size)],
                f"a wave's direct loads land side by side, and those of {self.copy.name} don't",
            )
            loads = copy.count("register") * self.element_bytes // VECTOR_BYTES
            require(3 * loads <= _MOST_PENDING_LOADS, "each wave has too many loads to count")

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
    def pingpong(self) -> bool:
        return self.schedule == "pingpong"

    @property
    def k_major_only(self) -> bool:
        return self.mn_major is None

    @property
    def mixes_float8(self) -> bool:
        return self.types[0].startswith("float8")

    @property
    def takes_block_scales(self) -> bool:
        """A stage must be one block deep, and lie within one block's columns. A wave must hold
        all of it, and its lanes share out the scales of one unbroken run of lines."""
        (m, n), k = self.wave, self.block[2]
        if not self.mixes_float8 or self.pingpong or m * n > 64 * self.wave_size:
            return False
        lines = (self._fit_read(name, self.k_major.pattern).rows for name in "ab")
        is_unbroken = all(f.owner != "wave" for factors in lines for f in factors[1:])
        return k == _SCALE_BLOCK and k % self.block[1] == 0 and m.bit_count() == 1 and is_unbroken

    @property
    def kind(self) -> tuple[object, ...]:
        return *super().kind, self.schedule

    @property
    def kernel(self) -> str:
        return "MatrixKernel"

    @property
    def launcher(self) -> str:
        return "launch_blocks" if self.k_major_only else "launch_by_orders"

    def variants(self, majors: tuple[str, str] | None = None) -> list[str]:
        each = ("K",) if self.k_major_only else ("K", "MN")
        orders = [majors] if majors else itertools.product(each, repeat=2)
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
            reading = self._reading(major)
            if not reading:
                continue
            read = self._fit_read(name, reading.pattern)
            if major == "mn":
                read = _as_transposing(read) if reading.transposes else _as_stored(read)
            geometry = {}
            if reading.swizzle == "lane_groups":
                rows = _TRANSPOSED_ROWS if reading.transposes else 1
                span = _SIDE // rows * math.gcd(read.vector * self.element_bytes, VECTOR_BYTES)
                geometry = {"chunk_bytes": span, "group_rows": self.run, "rows_at_once": rows}
            banks = self.hardware[0].banks
            layout = SharedLayout(*shape, self.element_bytes, banks, reading.swizzle, **geometry)
            copy = fit_copy(self.copy, layout, self.threads, self.wave_size)
            ways = {"direct": self.load == "direct", "transposes": reading.transposes}
            operands.append(Operand(name, major, layout, copy, read, **ways))
        return operands

    def _reading(self, major: str) -> _Reading | None:
        return self.k_major if major == "k" else self.mn_major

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
        # Where a lane needs two reads, each has the groups side by side, as the swizzles expect.
        chunk = VECTOR_BYTES // self.element_bytes
        if groups > 1 and self.run > chunk:
            reads = Factor("register", self.run // chunk, chunk)
            depth = (reads, depth[0], Factor("register", chunk, 1))
        return Distribution(rows, depth)

    def _sum_axis(self, name: str, lines: tuple[Factor, ...]) -> tuple[Factor, ...]:
        """The rows of the sums for a, or their columns for b: the `lines` that the lanes have read.

        The instruction deals out b's anew. Registers count along a row first.
        """
        stride = 1
        if name == "a":
            stride = self.wave[1] * _SIDE // self.wave_size
        else:
            dealt = self.atoms[self.atom].sum_rows
            lines = tuple(new for f in lines for new in (dealt if f.owner == "lane" else (f,)))
        axis: list[Factor] = []
        for factor in reversed(lines):
            if factor.owner == "register":
                inner = axis.pop() if axis and axis[-1].owner == "register" else None
                first = inner.stride if inner else stride
                stride *= factor.extent
                axis.append(Factor("register", stride // first, first))
            else:
                axis.append(factor)
        return tuple(reversed(axis))

    def members(self) -> list[str]:
        types = "T, U" if self.mixes_float8 else "T"
        members = [
            f"using Sum = {ELEMENTS[self.types[0]].sum_cpp};",
            f"template <class T, class U> using Atom = {self.atoms[self.atom].cpp}<{types}>;",
            *constants(kPingpong=self.pingpong, kLoadsDirect=self.load == "direct"),
            *constants(kMixesFloat8=self.mixes_float8, kTakesBlockScales=self.takes_block_scales),
        ]
        for operand in self.operands():
            reading = self._reading(operand.major)
            assert operand.read and reading
            lines = self._fit_read(operand.name, reading.pattern).rows
            inside_lanes = tuple(itertools.takewhile(lambda f: f.owner != "lane", reversed(lines)))
            facts = constants(
                kTransposes=reading.transposes,
                kAtoms=Distribution(lines, ()).count("register"),
                kNeighbours=Distribution(inside_lanes, ()).count("register"),
            )
            members += [
                f"struct {operand.label} {{",
                f"  static constexpr Major kMajor = Major::k{operand.major.upper()};",
                *(f"  {fact}" for fact in facts),
                f"  using Copy = {operand.copy.cpp()};",
                f"  using Read = {operand.read.cpp()};",
                f"  using Swizzle = {operand.layout.cpp()};",
                f"  using SumAxis = {axis_cpp(self._sum_axis(operand.name, lines))};",
                "};",
            ]
        return members + orders_by_major(self.k_major_only)


def _as_stored(read: Distribution) -> Distribution:
    """Numbers the registers along the rows first, which are then the contiguous axis."""
    run = Distribution((), read.columns).count("register")
    rows_held = read.count("register") // run

    def restrided(factors: tuple[Factor, ...], times: int, over: int) -> tuple[Factor, ...]:
        return tuple(
            dataclasses.replace(f, stride=f.stride * times // over) if f.owner == "register" else f
            for f in factors
        )

    return Distribution(restrided(read.columns, rows_held, 1), restrided(read.rows, 1, run))


def _as_transposing(read: Distribution) -> Distribution:
    """Where the lanes must point for transposing reads to give them `read`."""
    require(
        read.rows[-1].owner == "lane",
        "a transposing read gives neighbouring rows to neighbouring lanes: end the rows in those",
    )
    groups, run = read.columns
    side = _TRANSPOSED_ROWS
    return Distribution(
        (groups, Factor("register", run.extent // side, side), Factor("lane", side, side)),
        (*read.rows[:-1], Factor("lane", side, 1), Factor("register", side, 1)),
    )


_ROWS_F64 = (Factor("register", 4, 1), Factor("lane", 4, 16))
_ROWS_GFX11 = (Factor("register", 8, 1), Factor("lane", 2, 16))
_ROWS_GFX12 = (Factor("lane", 2, 16), Factor("register", 8, 1))


@dataclass(frozen=True, kw_only=True)
class MfmaTile(_AmdTile):
    family = "mfma"
    allowed_types = (*_16_BIT, "float32", "float64", "int8", *_FLOAT8, *_FNUZ)
    wave_size = 64
    atoms: ClassVar[dict[str, _Atom]] = {
        "m16n16k16": _Atom("Mfma16x16x16", _16_BIT, "mfma", 16, 4),
        "m16n16k32": _Atom("Mfma16x16x32", _16_BIT, "mfma_gfx950", 32, 4),
        "m16n16k4_f32": _Atom("Mfma16x16x4", ("float32",), "mfma", 4, 4),
        "m16n16k8_tf32": _Atom("Mfma16x16x8", ("float32",), "mfma_gfx942", 8, 4, math="tf32"),
        "m16n16k4_f64": _Atom("Mfma16x16x4", ("float64",), "mfma", 4, 4, _ROWS_F64),
        "m16n16k16_i8": _Atom("Mfma16x16x16", ("int8",), "mfma_gfx90a", 16, 4),
        "m16n16k32_i8": _Atom("Mfma16x16x32", ("int8",), "mfma_gfx942", 32, 4),
        "m16n16k64_i8": _Atom("Mfma16x16x64", ("int8",), "mfma_gfx950", 64, 4),
        "m16n16k32_f8": _Atom("Mfma16x16x32", _FNUZ, "mfma_gfx942", 32, 4),
        "m16n16k128_f8": _Atom("Mfma16x16x128", _FLOAT8, "mfma_gfx950", 128, 4),
    }


@dataclass(frozen=True, kw_only=True)
class WmmaTile(_AmdTile):
    family = "wmma"
    allowed_types = (*_16_BIT, "int8", *_FLOAT8)
    wave_size = 32
    atoms: ClassVar[dict[str, _Atom]] = {
        "m16n16k16_gfx11": _Atom("WmmaGfx11", _16_BIT, "wmma_gfx11", 16, 1, _ROWS_GFX11),
        "m16n16k16_gfx11_i8": _Atom("WmmaGfx11", ("int8",), "wmma_gfx11", 16, 1, _ROWS_GFX11),
        "m16n16k16_gfx12": _Atom("WmmaGfx12", _16_BIT, "wmma_gfx12", 16, 2, _ROWS_GFX12),
        "m16n16k16_gfx12_i8": _Atom("WmmaGfx12", ("int8",), "wmma_gfx12", 16, 2, _ROWS_GFX12),
        "m16n16k16_gfx12_f8": _Atom("WmmaGfx12", _FLOAT8, "wmma_gfx12", 16, 2, _ROWS_GFX12),
    }
