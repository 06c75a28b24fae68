"""All that a program's kernel is compiled for, besides the program. The planner decides it."""

from typing import NamedTuple


class Slot(NamedTuple):
    dtype: str
    form: str
    """An enumerator of `Form` in csrc/epilogue/slots.h, or of `Major` for an operand."""


class Variant(NamedTuple):
    architecture: str
    tile: str
    """Or "epilogue", for the kernel that runs a program on stored sums."""
    grouped: bool
    tail: str | None
    """Of a sum of products: the type of the terms after the first."""
    operands: tuple[Slot, ...]
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    """With none, the kernel only stores its sums, and the program runs after it."""

    @classmethod
    def parse(cls, text: str) -> "Variant":
        """Reads what kernel_variant() in csrc/plan/program_passes.cpp writes."""
        words = text.split()
        architecture, tile, rows, tail, a, b, _, *inputs = words[: words.index("out")]
        outputs = words[words.index("out") + 1 :]
        slots = map(_slots, ([a, b], inputs, outputs))
        return cls(architecture, tile, rows == "grouped", None if tail == "alone" else tail, *slots)


def _slots(words: list[str]) -> tuple[Slot, ...]:
    return tuple(Slot(*word.split(":")) for word in words)
