"""Which lanes of a wave shared memory serves together. Only those can conflict."""

from __future__ import annotations

from dataclasses import dataclass

from ..._spec import Architecture
from ..._spec.shared import BANK_BYTES


@dataclass(frozen=True)
class Phases:
    lanes: tuple[tuple[int, ...], ...]
    banks: int
    assumption: str | None = None  # Set where nothing is published.


def _spans(*phases: str) -> tuple[tuple[int, ...], ...]:
    """Expands phases such as "0-3 20-23". Lanes 32 to 63 repeat them in phases of their own."""
    half = [
        [lane for span in phase.split() for lane in _inclusive(*map(int, span.split("-")))]
        for phase in phases
    ]
    return tuple(tuple(base + lane for lane in phase) for base in (0, 32) for phase in half)


def _inclusive(first: int, last: int) -> range:
    return range(first, last + 1)


# From nod-ai/amd-shark-ai's optimization guide and LDS measurements, and those of HipKittens.
_PUBLISHED = {
    ("gfx942", "read", 16): Phases(
        _spans("0-3 20-23", "4-7 16-19", "8-11 28-31", "12-15 24-27"), 32
    ),
    ("gfx942", "read", 8): Phases(_spans("0-15", "16-31"), 32),
    ("gfx942", "write", 16): Phases(_spans("0-7", "8-15", "16-23", "24-31"), 32),
    ("gfx950", "read", 16): Phases(_spans("0-3 12-15 20-27", "4-11 16-19 28-31"), 64),
    ("gfx950", "read", 8): Phases(_spans("0-31"), 64),
    ("gfx950", "write", 8): Phases(_spans("0-15", "16-31"), 32),
}


def phases(architecture: Architecture, kind: str, width: int) -> Phases:
    """For a "read" or a "write" of `width` bytes a lane."""
    if known := _PUBLISHED.get((architecture.name, kind, width)):
        return known
    if architecture.name == "gfx90a" and (known := _PUBLISHED.get(("gfx942", kind, width))):
        return Phases(known.lanes, known.banks, "the phases of gfx942")

    # gfx950's one measured write sees 32 banks, so its others are taken to as well.
    banks = 32 if kind == "write" else architecture.banks
    size = min(architecture.wave_size, banks * BANK_BYTES // max(width, BANK_BYTES))
    firsts = range(0, architecture.wave_size, size)
    lanes = tuple(tuple(range(first, first + size)) for first in firsts)
    if architecture.vendor == "cuda":
        return Phases(lanes, banks)
    return Phases(lanes, banks, f"{size} consecutive lanes a phase, over {banks} banks")
