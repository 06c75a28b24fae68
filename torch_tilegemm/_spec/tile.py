"""What the tiles of every kernel family have in common."""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from .architecture import Architecture
from .distribution import Impossible, Pattern, require
from .document import Value
from .elements import ELEMENTS
from .shared import Operand

MAX_THREADS = 1024
_REGISTER_BYTES = 4


@dataclass(frozen=True, kw_only=True)
class Tile(ABC):
    """One entry of the spec. A family is a subclass, listed in families/__init__.py."""

    family: ClassVar[str]
    header: ClassVar[str]
    keys: ClassVar[tuple[str, ...]]  # Beyond name, family, architectures, types and block.
    allowed_types: ClassVar[tuple[str, ...]]
    tensor_cores: ClassVar[bool] = True

    # What the planner may ask of the family. The properties below say more.
    merit: ClassVar[int] = 2  # Batch invariance keeps to the highest: the newest instructions.
    takes_any_strides: ClassVar[bool] = False
    loads_chunks: ClassVar[bool] = True  # Of 16 bytes, and so it needs aligned lines.
    splits_k: ClassVar[bool] = True
    parking_bytes: ClassVar[int] = 0  # Of shared memory that the kernel adds to `shared_bytes`.
    persistent: ClassVar[bool] = False  # Its blocks take many tiles each, and can form clusters.

    name: str
    hardware: tuple[Architecture, ...]
    types: tuple[str, ...]
    block: tuple[int, int, int]
    stages: int = 1
    math: str = "native"
    atom: str | None = None
    blocks_per_sm: int = 1  # The compiler keeps registers low enough for this many.
    decoders: int = 0  # Teams that decode a 4-bit b in the main loop. Such a tile takes no other b.
    decodes_a: bool = False  # Instead it swaps the operands, and decodes into its registers.
    products: int = 1  # 2 in a copy that multiplies a pair.
    tail: str | None = None  # In a copy that sums products: the type of the terms after the first.

    @classmethod
    @abstractmethod
    def read(cls, entry: Value, patterns: Mapping[str, Pattern]) -> dict[str, Any]:
        """Turns the family's own keys into fields."""

    @abstractmethod
    def check(self) -> None:
        """Raises Impossible unless the kernel can work. The loader checks threads and memory."""

    @property
    @abstractmethod
    def threads(self) -> int: ...

    @property
    @abstractmethod
    def shared_bytes(self) -> int: ...

    @property
    @abstractmethod
    def kernel(self) -> str:
        """The header's class template. It takes the config struct, a program and a variant."""

    @abstractmethod
    def members(self) -> list[str]:
        """The family's own declarations in the C++ config struct."""

    @property
    def launcher(self) -> str:
        """One of those in csrc/launch/tile.h."""
        return "launch_blocks"

    def variants(self, majors: tuple[str, str] | None = None) -> list[str]:
        """The further template arguments of each kernel, or of the one for these operand orders."""
        return [""]

    def operands(self) -> list[Operand]:
        """What the layout analyser can show of this tile."""
        return []

    @property
    def kind(self) -> tuple[object, ...]:
        """What sets its code apart, beyond numbers. A sample of the spec has one tile of each."""
        return self.family, self.atom, self.math

    @property
    def k_major_only(self) -> bool:
        return False

    @property
    def pingpong(self) -> bool:
        return False

    @property
    def realigns(self) -> bool:
        return False

    @property
    def loads_pairs(self) -> bool:
        return False

    @property
    def mixes_float8(self) -> bool:
        return False

    @property
    def takes_block_scales(self) -> bool:
        return False

    @property
    def quantizes_results(self) -> bool:
        """Whether a program's results can leave as float8, with a scale for each 1 x 128."""
        return False

    @property
    def takes_wide_terms(self) -> bool:
        """Whether 16-bit terms can follow a float8 one."""
        return False

    @property
    def reads_a_itself(self) -> bool:
        """Whether float32 a can pass through registers, and so needs no packed copy."""
        return False

    @property
    def takes_groups(self) -> bool:
        return self.math != "split"

    @property
    def matrices_at_once(self) -> int:
        """That a thread works on, or a block if each of its waves has one."""
        return 1

    @property
    def fused_products(self) -> int:
        """How many products a program may have, to run inside this tile's kernel."""
        if not self._walks_programs:
            return 0
        try:
            pair = self.for_program(self.types, 2)
            pair.check()
        except Impossible:
            return 1
        fits = all(pair.shared_bytes <= it.shared_bytes for it in self.hardware)
        return 2 if fits and pair._walks_programs else 1

    @property
    def _walks_programs(self) -> bool:
        """Whether each thread keeps to its columns, as reductions need. Split float32 mends some
        sums afterwards, too late for a program."""
        n = self.block[1]
        is_even = n in (16, 32, 64, 128, 256) and self.threads % (n // 2) == 0
        return is_even and self.math != "split" and not self.types[0].startswith("complex")

    @property
    def reduced_rows(self) -> int:
        """The rows that make one partial result of a column's reduction."""
        return self.block[0]

    def for_program(self, types: tuple[str, ...], products: int) -> Tile:
        """The copy that is compiled at run time. Of a pair, each b has half of the columns."""
        m, n, k = self.block
        changes: dict[str, Any] = {"block": (m, n // products, k)}
        if wave := getattr(self, "wave", None):
            changes["wave"] = wave[0], wave[1] // products
        return dataclasses.replace(self, types=types, products=products, **changes)

    def with_room_for(self, vectors: int, inputs: int, outputs: int) -> tuple[Tile, int, int]:
        """A copy for a program, and how many vectors and 16-bit matrices that copy can stage."""
        return self, 0, 0

    @property
    def store_run_bytes(self) -> int:
        """How much of an unaligned result's row, at most, is stored at one go."""
        return 64

    @property
    def element_bytes(self) -> int:
        sizes = {ELEMENTS[name].size for name in self.types}
        require(len(sizes) == 1, "its types differ in size; give each size a tile of its own")
        return sizes.pop()

    @property
    def architectures(self) -> tuple[str, ...]:
        return tuple(architecture.name for architecture in self.hardware)

    def stored_shapes(self) -> list[tuple[str, str, tuple[int, int]]]:
        """Each operand's name, major axis and (rows, contiguous columns)."""
        m, n, k = self.block
        return [("a", "k", (m, k)), ("a", "mn", (k, m)), ("b", "k", (n, k)), ("b", "mn", (k, n))]

    def require_instructions(self, instructions: str) -> None:
        for architecture in self.hardware:
            require(
                instructions in architecture.instructions,
                f"{architecture.name} does not list the {instructions} instructions",
            )

    def require_multiple(self, whole: str, part: str, *pairs: tuple[int, int]) -> None:
        for axis, (extent, step) in zip("mnk", pairs, strict=False):
            cause = f"the {whole}'s {axis} ({extent}) is no multiple of the {part}'s ({step})"
            require(extent % step == 0, cause)

    def require_parking(self) -> None:
        for architecture in self.hardware:
            require(
                not 0 <= architecture.shared_bytes - self.shared_bytes < self.parking_bytes,
                f"its stages fill the shared memory of {architecture.name}, and the kernel needs "
                f"{self.parking_bytes} bytes more",
            )

    def require_registers(self, sums: int, most: int) -> None:
        """Refuses `sums` accumulators a thread if they need more than `most` registers."""
        registers = sums * max(ELEMENTS[t].sum_size for t in self.types) // _REGISTER_BYTES
        require(
            registers <= most,
            f"each thread's sums need {registers} registers, and only {most} can be spared; "
            "use a smaller block or more threads",
        )


def read_pattern(value: Value, patterns: Mapping[str, Pattern]) -> Pattern:
    return patterns[value.choice("distribution", patterns)]


def read_choice(entry: Value, key: str, choices: tuple[str, ...]) -> str:
    """Reads a key that defaults to the first choice."""
    value = entry.get(key)
    return value.choice(key, choices) if value else choices[0]


def read_integer(entry: Value, key: str, least: int, most: int) -> int:
    """Reads a key that defaults to the least value."""
    value = entry.get(key)
    return value.integer(least, most) if value else least


def constants(**values: int | bool) -> list[str]:
    """C++ declarations of compile-time constants."""
    return [
        f"static constexpr {type(value).__name__} {name} = {str(value).lower()};"
        for name, value in values.items()
    ]


def orders_by_major(k_major_only: bool) -> list[str]:
    """The templates A and B, which choose among a config's AK, AMN, BK and BMN."""
    choice = "{0}K" if k_major_only else "std::conditional_t<kMajor == Major::kK, {0}K, {0}MN>"
    return [f"template <Major kMajor> using {name} = {choice.format(name)};" for name in "AB"]
