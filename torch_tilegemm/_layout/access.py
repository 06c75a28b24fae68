"""Simulates a block's accesses to a tile in shared memory, phase by phase."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from .._spec import Architecture, Tile
from .._spec.distribution import Distribution
from .._spec.shared import BANK_BYTES, VECTOR_BYTES, SharedLayout
from .phases import Phases, phases


class Phase(NamedTuple):
    """The lanes of one instruction that are served together."""

    ways: int  # Passes needed: the most different words that are asked of one bank.
    threads: tuple[int, ...]
    register: int


@dataclass(frozen=True)
class Access:
    """Every thread's writes, or reads, of one tile."""

    kind: str  # "write" or "read"
    distribution: Distribution  # Covers the whole layout.
    layout: SharedLayout
    threads: int
    architecture: Architecture
    ldmatrix: bool = False

    @cached_property
    def width(self) -> int:
        """The bytes that a lane moves with one instruction."""
        run_bytes = self.distribution.vector * self.layout.element_bytes
        return math.gcd(run_bytes, VECTOR_BYTES, self.layout.padding_bytes)

    @property
    def vector(self) -> int:
        return max(1, self.width // self.layout.element_bytes)

    @property
    def instruction(self) -> str:
        if self.architecture.vendor == "hip":
            letter = "u" if self.kind == "read" and self.width < BANK_BYTES else "b"
            return f"ds_{self.kind}_{letter}{8 * self.width}"
        if self.kind == "read":
            return "ldmatrix" if self.ldmatrix else f"ld.shared.b{8 * self.width}"
        return "cp.async" if self.width >= BANK_BYTES else f"st.shared.b{8 * self.width}"

    @cached_property
    def phases(self) -> Phases:
        return phases(self.architecture, self.kind, self.width)

    @property
    def registers(self) -> range:
        """The first register of each instruction."""
        return range(0, self.distribution.count("register"), self.vector)

    def element(self, thread: int, register: int) -> tuple[int, int]:
        return self.distribution.element(thread, register, self.architecture.wave_size)

    def address(self, thread: int, register: int) -> int:
        return self.layout.address(*self.element(thread, register))

    def words(self, thread: int, register: int) -> range:
        """The bank-wide words that one lane touches."""
        first = self.address(thread, register) // BANK_BYTES
        return range(first, first + max(1, self.width // BANK_BYTES))

    @cached_property
    def simulated(self) -> list[Phase]:
        served = []
        for first_thread in range(0, self.threads, self.architecture.wave_size):
            for register in self.registers:
                for lanes in self.phases.lanes:
                    threads = tuple(first_thread + lane for lane in lanes)
                    # Lanes that ask for the same word share one pass.
                    words = {word for thread in threads for word in self.words(thread, register)}
                    load = Counter(word % self.phases.banks for word in words)
                    served.append(Phase(max(load.values()), threads, register))
        return served

    @property
    def worst(self) -> Phase:
        return max(self.simulated, key=lambda phase: phase.ways)

    @property
    def verdict(self) -> str:
        return "conflict-free" if self.worst.ways == 1 else f"{self.worst.ways}-way conflicts"

    @cached_property
    def owners(self) -> dict[tuple[int, int], int]:
        """The first thread that moves each vector, by the vector's first element."""
        return {
            self.element(thread, register): thread
            for thread in reversed(range(self.threads))
            for register in self.registers
        }

    @cached_property
    def plain(self) -> Access:
        """The same access with neither swizzle nor padding."""
        layout = dataclasses.replace(self.layout, swizzle="none", padding_bytes=0)
        return dataclasses.replace(self, layout=layout)


@dataclass(frozen=True)
class View:
    """One tile in shared memory, with its write and, where there is one, its read."""

    name: str  # Such as "a/k".
    title: str
    accesses: tuple[Access, ...]

    @property
    def layout(self) -> SharedLayout:
        return self.accesses[0].layout

    @property
    def arrangement(self) -> str:
        layout = self.layout
        if layout.padding_bytes:
            return f"rows padded by {layout.padding_bytes} bytes"
        return "no swizzle" if layout.period == 1 else f"{layout.swizzle} swizzle"

    @property
    def summary(self) -> str:
        layout = self.layout
        shape = f"{layout.rows} x {layout.columns} elements of {layout.element_bytes} bytes"
        return f"{self.title}: {shape}, {self.arrangement}"


def views_of(tile: Tile, architecture: Architecture) -> list[View]:
    """Each operand of a tile, in each order that the kernel takes."""
    views = []
    for operand in tile.operands():
        layout = operand.layout
        accesses = [Access("write", operand.copy, layout, tile.threads, architecture)]
        if operand.read:
            read = operand.read.repeated((layout.rows, layout.columns))
            accesses.append(
                Access("read", read, layout, tile.threads, architecture, operand.ldmatrix)
            )
        axis = "K" if operand.major == "k" else {"a": "M", "b": "N"}[operand.name]
        name = f"{operand.name}/{axis.lower()}"
        views.append(View(name, f"{operand.name} with {axis} contiguous", tuple(accesses)))
    return views
