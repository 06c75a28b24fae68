"""Turns a tile of the spec into the accesses that the analyser shows."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..._spec import Architecture, Tile
from ..._spec.distribution import Distribution, Factor
from ..._spec.shared import VECTOR_BYTES, SharedLayout
from .access import Access

_TMA_LINE_BYTES = 128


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
    if tile.family == "wgmma":
        return _hardware_views(tile, architecture)
    views = []
    for operand in tile.operands():
        layout = operand.layout
        accesses = [
            Access("write", operand.copy, layout, tile.threads, architecture, direct=operand.direct)
        ]
        if operand.read:
            read = operand.read.repeated((layout.rows, layout.columns))
            access = Access("read", read, layout, tile.threads, architecture, operand.ldmatrix)
            accesses.append(replace(access, transposes=operand.transposes))
        views.append(View(*_names(operand.name, operand.major), tuple(accesses)))
    return views


def _names(operand: str, major: str) -> tuple[str, str]:
    axis = "K" if major == "k" else {"a": "M", "b": "N"}[operand]
    return f"{operand}/{axis.lower()}", f"{operand} with {axis} contiguous"


def _hardware_views(tile: Tile, architecture: Architecture) -> list[View]:
    """TMA writes these tiles and wgmma reads them. Where M or N is contiguous, this is one box."""
    size = 2 if tile.math == "split" else tile.element_bytes
    vector = Factor("register", VECTOR_BYTES // size, 1)
    views = []
    for name, major, (rows, columns) in tile.stored_shapes():
        if major == "mn" and tile.k_major_only:
            continue
        if columns * size > _TMA_LINE_BYTES // 2:
            columns = _TMA_LINE_BYTES // size
        layout = SharedLayout(rows, columns, size, architecture.banks, "tma")
        chunks = columns // vector.extent
        line = Distribution(
            (Factor("lane", 8 // chunks, chunks),), (Factor("lane", chunks, 1), vector)
        )
        core_matrix = Distribution((Factor("lane", 8, 1),), (vector,))
        accesses = tuple(
            Access(kind, step.repeated((rows, columns)), layout, 32, architecture, unit=unit)
            for kind, step, unit in (("write", line, "TMA"), ("read", core_matrix, "wgmma"))
        )
        views.append(View(*_names(name, major), accesses))
    return views
