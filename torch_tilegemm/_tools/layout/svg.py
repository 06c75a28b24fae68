"""The analyser's picture: a tile coloured by thread, and by bank with and without its swizzle."""

from __future__ import annotations

import colorsys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from xml.sax.saxutils import escape

from ..._spec.shared import BANK_BYTES
from .access import Access
from .views import View

_CELL_WIDTH = 26
_CELL_HEIGHT = 14
_MARGIN = 24
_ROW_LABELS = 26
_MIN_PANEL_WIDTH = 220
_MOST_ROWS = 32
_MOST_VECTORS = 16
_INK = "#1a1a1a"
_FAINT_INK = "#666666"


@dataclass
class _Canvas:
    elements: list[str] = field(default_factory=list)

    def text(self, x: float, y: float, text: str, style: str) -> None:
        self.elements.append(f'<text x="{x:g}" y="{y:g}" class="{style}">{escape(text)}</text>')

    def box(self, x: float, y: float, width: float, paint: str) -> None:
        self.elements.append(
            f'<rect x="{x:g}" y="{y:g}" width="{width:g}" height="{_CELL_HEIGHT}" {paint}/>'
        )

    def svg(self, width: int, height: int) -> str:
        body = "\n".join(self.elements)
        return f"""\
<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" \
viewBox="0 0 {width} {height}" font-family="sans-serif" fill="{_INK}">
<style>
.title {{ font-size: 17px; font-weight: bold }}
.view {{ font-size: 14px; font-weight: bold }}
.panel {{ font-size: 12px; font-weight: bold }}
.note {{ font-size: 11px; fill: {_FAINT_INK} }}
.good {{ font-size: 11px; fill: #14692e }}
.bad {{ font-size: 11px; fill: #b3261e; font-weight: bold }}
.cell {{ font-size: 9px; text-anchor: middle }}
.axis {{ font-size: 9px; text-anchor: middle; fill: {_FAINT_INK} }}
</style>
<rect width="{width}" height="{height}" fill="white"/>
{body}
</svg>
"""


def _colour(hue: float, lightness: float) -> str:
    red, green, blue = (round(255 * part) for part in colorsys.hls_to_rgb(hue % 1, lightness, 0.7))
    return f"#{red:02x}{green:02x}{blue:02x}"


@dataclass(frozen=True)
class _Panel:
    """The top left corner of a tile, with a cell for each vector that a lane moves."""

    access: Access
    heading: str
    note: str
    note_style: str
    cell: Callable[[int, int], tuple[int, str]]  # A vector's label and colour.
    outlined: Sequence[tuple[int, int]] = ()

    @property
    def rows(self) -> range:
        return range(self.access.layout.rows)[:_MOST_ROWS]

    @property
    def columns(self) -> range:
        return range(0, self.access.layout.columns, self.access.vector)[:_MOST_VECTORS]

    @property
    def width(self) -> int:
        return max(_MIN_PANEL_WIDTH, _ROW_LABELS + len(self.columns) * _CELL_WIDTH)

    def paint(self, canvas: _Canvas, left: int, top: int) -> int:
        """Returns where the panel ends."""
        canvas.text(left, top, self.heading, "panel")
        canvas.text(left, top + 15, self.note, self.note_style)
        top += 36
        x_of = {c: left + _ROW_LABELS + i * _CELL_WIDTH for i, c in enumerate(self.columns)}
        for column, x in x_of.items():
            canvas.text(x + _CELL_WIDTH / 2, top - 4, str(column), "axis")
        for row in self.rows:
            y = top + row * _CELL_HEIGHT
            canvas.text(left + _ROW_LABELS / 2, y + 10, str(row), "axis")
            for column, x in x_of.items():
                label, colour = self.cell(row, column)
                canvas.box(x, y, _CELL_WIDTH, f'fill="{colour}" stroke="white"')
                canvas.text(x + _CELL_WIDTH / 2, y + 10, str(label), "cell")
        for row, column in self.outlined:
            if row in self.rows and column in x_of:
                outline = f'fill="none" stroke="{_INK}" stroke-width="1.5"'
                canvas.box(x_of[column], top + row * _CELL_HEIGHT, _CELL_WIDTH, outline)
        return top + len(self.rows) * _CELL_HEIGHT


def _by_thread(access: Access) -> _Panel:
    def cell(row: int, column: int) -> tuple[int, str]:
        thread = access.owners[row, column]
        wave, lane = divmod(thread, access.architecture.wave_size)
        return thread, _colour(
            0.58 + 0.382 * wave, 0.9 - 0.3 * lane / access.architecture.wave_size
        )

    heading = f"Thread that {access.kind}s"
    return _Panel(access, heading, "hue: wave; shade: lane", "note", cell)


def _by_bank(access: Access, arrangement: str) -> _Panel:
    banks = access.phases.banks

    def cell(row: int, column: int) -> tuple[int, str]:
        bank = access.layout.address(row, column) // BANK_BYTES % banks
        return bank, _colour(bank / banks, 0.78)

    worst = access.worst
    outlined = [access.element(thread, worst.register) for thread in worst.threads]
    style = "good" if worst.ways == 1 else "bad"
    note = f"{access.instruction}: {access.verdict}"
    return _Panel(access, f"First bank, {arrangement}", note, style, cell, outlined)


def _panels(view: View, access: Access) -> list[_Panel]:
    panels = [] if access.unit else [_by_thread(access)]
    panels.append(_by_bank(access.plain, "no swizzle"))
    if view.layout.period > 1 or view.layout.padding_bytes:
        panels.append(_by_bank(access, view.arrangement))
    return panels


def draw(title: str, views: Sequence[View]) -> str:
    canvas = _Canvas()
    canvas.text(_MARGIN, 32, title, "title")
    legend = (
        f"A cell is one lane's access, labelled by row and first column (at most {_MOST_ROWS} rows "
        f"by {_MOST_VECTORS} cells are shown).",
        "Outlined cells are served in the same phase, the worst one; those that share a bank wait.",
    )
    for index, line in enumerate(legend):
        canvas.text(_MARGIN, 52 + 15 * index, line, "note")

    width, y = 3 * (_MIN_PANEL_WIDTH + _MARGIN) + _MARGIN, 70
    for view in views:
        y += 32
        canvas.text(_MARGIN, y, view.summary, "view")
        for access in view.accesses:
            left, top = _MARGIN, y + 26
            for panel in _panels(view, access):
                y = panel.paint(canvas, left, top)
                left += panel.width + _MARGIN
            width = max(width, left)
            if assumption := access.phases.assumption:
                y += 16
                canvas.text(_MARGIN, y, f"Phases not published; assumed: {assumption}.", "note")
    return canvas.svg(width, y + _MARGIN)
