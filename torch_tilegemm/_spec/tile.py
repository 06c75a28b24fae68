"""What the tiles of every kernel family have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from .architecture import Architecture
from .distribution import Pattern, require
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
    launcher: ClassVar[str]  # The header's function template, called with the config struct.
    keys: ClassVar[tuple[str, ...]]  # Beyond name, family, architectures, types and block.
    allowed_types: ClassVar[tuple[str, ...]]
    tensor_cores: ClassVar[bool] = True

    name: str
    hardware: tuple[Architecture, ...]
    types: tuple[str, ...]
    block: tuple[int, int, int]
    stages: int = 1
    math: str = "native"
    atom: str | None = None
    blocks_per_sm: int = 1  # The compiler keeps registers low enough for this many.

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

    @abstractmethod
    def members(self) -> list[str]:
        """The family's own declarations in the C++ config struct."""

    def operands(self) -> list[Operand]:
        """What the layout analyser can show of this tile."""
        return []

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
