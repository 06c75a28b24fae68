"""The analyser's text."""

from __future__ import annotations

import textwrap

from .access import Access
from .views import View

_MAP_ROWS = 8
_MAP_VECTORS = 16


def describe(view: View, thread: int | None = None, whole: bool = False) -> str:
    """Shows `thread`'s elements if given; else the corner of the map, or the `whole` of it."""
    lines = [view.summary]
    for access in view.accesses:
        lines.append(f"  {access.kind} by {access.instruction}: {_cost(access)}")
        details = ["no thread takes part" if access.unit else str(access.distribution)]
        if access.phases.assumption:
            details.append(f"phases not published; assumed: {access.phases.assumption}")
        if not access.unit:
            details += _map(access, whole) if thread is None else _partition(access, thread)
        lines.append(textwrap.indent("\n".join(details), "    "))
    return "\n".join(lines)


def _cost(access: Access) -> str:
    passes = sum(phase.ways for phase in access.simulated)
    cost = f"{access.verdict}, {passes} passes for {len(access.simulated)} phases"
    if access.layout.period == 1 and not access.layout.padding_bytes:
        return cost
    return f"{cost} (plain rows: {access.plain.verdict})"


def _map(access: Access, whole: bool) -> list[str]:
    rows = range(access.layout.rows)
    columns = range(0, access.layout.columns, access.vector)
    shown_rows, shown = (rows, columns) if whole else (rows[:_MAP_ROWS], columns[:_MAP_VECTORS])
    more = " ..." if shown != columns else ""
    lines = ["thread at column" + "".join(f"{column:5}" for column in shown) + more]
    for row in shown_rows:
        threads = "".join(f"{access.owners[row, column]:5}" for column in shown)
        lines.append(f"{f'row {row}':>16}{threads}{more}")
    if shown_rows != rows:
        lines.append(f"{'...':>16}")
    return lines


def _partition(access: Access, thread: int) -> list[str]:
    wave, lane = divmod(thread, access.architecture.wave_size)
    lines = [f"thread {thread} (wave {wave}, lane {lane}):"]
    for register in access.registers:
        row, column = access.element(thread, register)
        words = access.words(thread, register)
        lines.append(
            f"  row {row:3}, columns {_span(column, access.vector):>8}, "
            f"at byte {access.address(thread, register):6}, "
            f"banks {_span(words[0] % access.phases.banks, len(words))}"
        )
    return lines


def _span(first: int, count: int) -> str:
    return f"{first}-{first + count - 1}" if count > 1 else str(first)
