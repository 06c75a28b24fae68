"""How an operand's tile lies in shared memory, and how it is written and read there."""

from __future__ import annotations

from dataclasses import dataclass

from .distribution import Distribution, Pattern, require

VECTOR_BYTES = 16
BANK_BYTES = 4
SWIZZLES = ("xor", "none")


@dataclass(frozen=True)
class SharedLayout:
    """A row-major tile whose chunks are permuted within each line.

    A line is the fewest whole rows that cover every bank. With the XOR swizzle, chunk i of line j
    is stored at chunk i ^ (j % chunks per line), so that a column spreads over the banks.
    """

    rows: int
    columns: int
    element_bytes: int
    banks: int
    swizzle: str
    chunk_bytes: int = VECTOR_BYTES
    padding_bytes: int = 0  # After each row.

    def __post_init__(self) -> None:
        require(
            self.row_bytes % self.chunk_bytes == 0,
            f"a row of {self.row_bytes} bytes is no multiple of {self.chunk_bytes}",
        )
        if self.swizzle == "xor":
            require(
                self.row_bytes.bit_count() == 1,
                f"the XOR swizzle needs rows of a power of two bytes, not {self.row_bytes}",
            )
            require(
                self.size_bytes % self.line_bytes == 0,
                f"the XOR swizzle needs whole lines of {self.line_bytes} bytes, but a tile of "
                f"{self.rows} x {self.columns} has {self.size_bytes}",
            )

    @property
    def row_bytes(self) -> int:
        return self.columns * self.element_bytes

    @property
    def line_bytes(self) -> int:
        return max(self.row_bytes, self.banks * BANK_BYTES)

    @property
    def size_bytes(self) -> int:
        return self.rows * (self.row_bytes + self.padding_bytes)

    def address(self, row: int, column: int) -> int:
        """The byte offset of an element."""
        offset = row * (self.row_bytes + self.padding_bytes) + column * self.element_bytes
        if self.swizzle == "none":
            return offset
        line = offset // self.line_bytes
        return offset ^ (line % (self.line_bytes // self.chunk_bytes) * self.chunk_bytes)


@dataclass(frozen=True)
class Operand:
    """One stage of a or b, as it is stored: the columns are its contiguous axis."""

    name: str  # "a" or "b"
    major: str  # The contiguous axis: "k", or "mn" for the other one.
    layout: SharedLayout
    copy: Distribution  # From global to shared memory.
    read: Distribution | None = None  # From shared memory to the matrix instruction.
    ldmatrix: bool = False  # Whether `read` gives the rows that lanes point ldmatrix at.

    @property
    def label(self) -> str:
        """Its part of a C++ name: AK, AMN, BK or BMN."""
        return (self.name + self.major).upper()


def fit_copy(pattern: Pattern, layout: SharedLayout, threads: int, wave_size: int) -> Distribution:
    """Fits a pattern that moves 16 bytes at a time. A small tile leaves some threads copies."""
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
