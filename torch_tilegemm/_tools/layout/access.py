"""Simulates a block's accesses to a tile in shared memory, phase by phase."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ..._spec import Architecture
from ..._spec.distribution import Distribution
from ..._spec.shared import BANK_BYTES, VECTOR_BYTES, SharedLayout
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
    unit: str | None = None  # "TMA" or "wgmma": the hardware does it, and lanes only stand for it.
    direct: bool = False  # As in Operand.
    transposes: bool = False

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
        if self.unit:
            return self.unit
        if self.direct:
            return "buffer_load_dwordx4 lds"
        if self.transposes:
            return "ds_read_b64_tr_b16"
        if self.architecture.vendor == "hip":
            letter = "u" if self.kind == "read" and self.width < BANK_BYTES else "b"
            return f"ds_{self.kind}_{letter}{8 * self.width}"
        if self.kind == "read":
            return "ldmatrix" if self.ldmatrix else f"ld.shared.b{8 * self.width}"
        return "cp.async" if self.width >= BANK_BYTES else f"st.shared.b{8 * self.width}"

    @cached_property
    def phases(self) -> Phases:
        found = phases(self.architecture, self.kind, self.width)
        if self.transposes:
            return dataclasses.replace(found, assumption="the phases of ds_read_b64")
        if not self.unit:
            return found
        assumed = "128 consecutive bytes" if self.kind == "write" else "16 bytes of each of 8 rows"
        return dataclasses.replace(found, assumption=f"{assumed} at a time")

    @property
    def registers(self) -> range:
        """The first register of each instruction."""
        return range(0, self.distribution.count("register"), self.vector)

    def element(self, thread: int, register: int) -> tuple[int, int]:
        row, column = self.distribution.element(thread, register, self.architecture.wave_size)
        if not self.direct:
            return row, column
        layout = self.layout
        source = layout.swizzled(row * layout.row_bytes + column * layout.element_bytes)
        return divmod(source // layout.element_bytes, layout.columns)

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
