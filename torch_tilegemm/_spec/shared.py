"""How an operand's tile lies in shared memory, and how it is written and read there."""

from __future__ import annotations

from dataclasses import dataclass

from .distribution import Distribution, Pattern, require

VECTOR_BYTES = 16
BANK_BYTES = 4
SWIZZLES = ("xor", "none")


@dataclass(frozen=True)
class SharedLayout:
    """A row-major tile, cut into lines: chunk c of line l is stored at chunk c ^ (l % period).

    With "xor", a line is the fewest rows that cover every bank, and the period its chunks. With
    "lane_groups", a line is `group_rows` rows, and the period the chunks that cover every bank.
    Where a group reads several `rows_at_once`, those move as one, and a finer swizzle parts them.
    With "tma", Hopper's own, lines are as for "xor", and the period is the chunks of a row.
    """

    rows: int
    columns: int
    element_bytes: int
    banks: int
    swizzle: str
    chunk_bytes: int = VECTOR_BYTES
    padding_bytes: int = 0  # After each row.
    group_rows: int = 1
    rows_at_once: int = 1

    def __post_init__(self) -> None:
        require(
            self.row_bytes % self.chunk_bytes == 0,
            f"a row of {self.row_bytes} bytes is no multiple of {self.chunk_bytes}",
        )
        if self.period > 1:
            require(
                self.row_bytes.bit_count() == 1,
                f"a swizzle needs rows of a power of two bytes, not {self.row_bytes}",
            )
            require(
                self.size_bytes % self.line_bytes == 0,
                f"the swizzle needs whole lines of {self.line_bytes} bytes, but a tile of "
                f"{self.rows} x {self.columns} has {self.size_bytes}",
            )

    @property
    def row_bytes(self) -> int:
        return self.columns * self.element_bytes

    @property
    def size_bytes(self) -> int:
        return self.rows * (self.row_bytes + self.padding_bytes)

    @property
    def line_bytes(self) -> int:
        return max(self.group_rows * self.row_bytes, self.banks * BANK_BYTES)

    @property
    def period(self) -> int:
        spans = {
            "xor": self.line_bytes,
            "lane_groups": self.banks * BANK_BYTES,
            "tma": self.row_bytes,
            "none": 0,
        }
        return max(1, spans[self.swizzle] // (self.chunk_bytes * self.rows_at_once))

    @property
    def _exchanges(self) -> list[tuple[int, int, int]]:
        """Each XOR, as the bytes of a line, the period and the bytes that move together."""
        if self.rows_at_once == 1 or self.period == 1:
            return [(self.line_bytes, self.period, self.chunk_bytes)]
        line = max(self.row_bytes, self.banks * BANK_BYTES)
        lines = max(1, self.rows_at_once * self.row_bytes // line)
        together = self.chunk_bytes * (
            lines if self.row_bytes > self.chunk_bytes else self.rows_at_once
        )
        return [(line, lines, self.chunk_bytes), (self.line_bytes, self.period, together)]

    def address(self, row: int, column: int) -> int:
        """The byte offset of an element."""
        offset = row * (self.row_bytes + self.padding_bytes) + column * self.element_bytes
        return self.swizzled(offset)

    def swizzled(self, offset: int) -> int:
        """Where a byte moves to, and so also where it came from."""
        for line_bytes, period, chunk_bytes in self._exchanges:
            offset ^= offset // line_bytes % period * chunk_bytes
        return offset

    def cpp(self) -> str:
        """The swizzle, as csrc/tile/swizzle.h spells it."""
        if self.period == 1:
            return "NoSwizzle"
        if self.swizzle == "xor":
            return f"XorSwizzle<{self.row_bytes}, {self.banks}, {self.chunk_bytes}>"
        each = [
            f"LineSwizzle<{line}, {period}, {chunk}>" for line, period, chunk in self._exchanges
        ]
        return each[0] if len(each) == 1 else f"BothSwizzles<{', '.join(each)}>"


@dataclass(frozen=True)
class Operand:
    """One stage of a or b, as it is stored: the columns are its contiguous axis."""

    name: str  # "a" or "b"
    major: str  # The contiguous axis: "k", or "mn" for the other one.
    layout: SharedLayout
    copy: Distribution  # From global to shared memory.
    read: Distribution | None = None  # To the matrix instruction; repeats to cover the tile.
    ldmatrix: bool = False  # Whether `read` gives the rows that lanes point ldmatrix at.
    transposes: bool = (
        False  # Whether `read` gives the runs that lanes point a transposing read at.
    )
    direct: bool = False  # Whether `copy` gives the places where chunks land, after the swizzle.

    @property
    def label(self) -> str:
        """Its part of a C++ name: AK, AMN, BK or BMN."""
        return (self.name + self.major).upper()


def fit_copy(pattern: Pattern, layout: SharedLayout, threads: int, wave_size: int) -> Distribution:
    """Fits a pattern that moves 16 bytes at a time."""
    vector = VECTOR_BYTES // layout.element_bytes
    require(threads % wave_size == 0, f"its {threads} threads are no whole number of waves")
    shape = layout.rows, layout.columns
    copy = pattern.fit(shape, waves=threads // wave_size, lanes=wave_size, vector=vector)
    require(
        copy.vector % vector == 0,
        f"the copy distribution {pattern.name} must end in a vector of {VECTOR_BYTES} bytes",
    )
    return copy


def require_every_thread(copy: Distribution, threads: int) -> None:
    busy = copy.count("thread") * copy.count("wave") * copy.count("lane")
    require(
        busy == threads,
        f"copying {copy.shape[0]} x {copy.shape[1]} elements has work for {busy} of its {threads} "
        "threads; use a larger block or fewer threads",
    )
