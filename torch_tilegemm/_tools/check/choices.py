"""The parts of a case: shapes, views, types and scalars, each from any source of choices.

Every list starts with its simplest entry, towards which Hypothesis shrinks, and repeats entries to
weight them.
"""

import itertools
from collections.abc import Sequence
from typing import Protocol, TypeVar

import torch

from ..._ops.scales import BLOCK as SCALE_BLOCK
from ...reference import TRANSFORMS
from .case import View

T = TypeVar("T")

_OCP = (torch.float8_e4m3fn, torch.float8_e5m2)
_FNUZ = (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
FLOAT8 = (*_OCP, *_FNUZ)
REAL = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
COMPLEX = (torch.complex64, torch.complex128)
_PROMOTABLE = (*REAL, *COMPLEX, torch.int8)
OPERANDS = (*_PROMOTABLE, *FLOAT8)


class Pick(Protocol):
    def __call__(self, choices: Sequence[T], /) -> T: ...


def usual_result(dtype: torch.dtype) -> torch.dtype:
    return torch.int32 if dtype == torch.int8 else torch.bfloat16 if dtype in FLOAT8 else dtype


class Draw:
    def __init__(self, pick: Pick) -> None:
        self.pick = pick

    def one_in(self, count: int) -> bool:
        return self.pick(range(count)) == count - 1

    # Shapes.

    def extent(self, block: int, large: bool) -> int:
        if large:
            return (1500 // block + self.pick(range(8))) * block + self.pick([0, 1, -1, 8, 24])
        if self.one_in(60):
            return 0
        edges = [block, block + 1, max(1, block - 1), block + 8, block // 2 + 3, 2 * block + 1]
        return self.pick([1, 2, 3, 8, 13, 24, 37, block + 2, *edges, *edges])

    def depth(self, block: int, large: bool) -> int:
        """Often more steps than any tile has stages, so that each buffer is used again."""
        if self.one_in(30):
            return 0
        steps = self.pick([0, 0, 1, 1, 2, 3, 5, 9, *([17] if large else [])])
        return max(1, steps * block + self.pick([1, 0, -1, 0, 2, 3, 8, 16, block // 2 + 1]))

    def batch(self, many: bool) -> tuple[int, ...]:
        if many and not self.one_in(3):
            return self.pick([(31,), (257,), (3, 50), (700,)])
        if self.one_in(60):
            return (0,)
        return self.pick([(), (), (), (), (), (), (1,), (2,), (3,), (2, 2), (2, 1, 2), (2, 2, 2)])

    def broadcast(self, size: tuple[int, ...], one_in: int = 6) -> tuple[int, ...]:
        """A size that broadcasts to `size`."""
        if not size or not self.one_in(one_in):
            return size
        kept = size[self.pick(range(len(size) + 1)) :]
        return tuple(self.pick([extent, 1]) for extent in kept)

    def view(self, dtype: torch.dtype, size: tuple[int, ...], writable: bool = False) -> View:
        """Mostly aligned, padded rows: nothing else reaches every kernel unpacked."""
        kind = self.pick(
            ["aligned"] * 9 + ["dense"] * 3 + ["even", "padded", "shifted", "stepped", "expanded"]
        )
        order = list(reversed(range(len(size))))  # Fastest axis first.
        if len(size) >= 2 and self.one_in(2):
            order[:2] = order[1::-1]
        if len(size) >= 3 and self.one_in(6):  # As attention's heads lie within the rows.
            order[1:3] = order[2:0:-1]
        chunk = 2 if kind == "even" else 16 // dtype.itemsize
        stride, step = [0] * len(size), self.pick([2, 3]) if kind == "stepped" else 1
        for axis in order:
            stride[axis] = step
            step *= max(1, size[axis])
            if kind in ("aligned", "even", "shifted"):
                step = (-(-step // chunk) + self.pick([0, 1])) * chunk
            elif kind == "padded":
                step += self.pick([1, 2, 5])
        for axis, extent in enumerate(size):
            if extent == 1 and self.one_in(3):
                stride[axis] = self.pick([0, 1, 7, 1 << 33])
            elif kind == "expanded" and not writable and self.one_in(2):
                stride[axis] = 0
        offset = self.pick([1, 2, 3, chunk // 2]) if kind == "shifted" else 0
        return View(
            dtype,
            size,
            tuple(stride),
            offset,
            conjugated=dtype.is_complex and self.one_in(4),
            negated=dtype in (*REAL, *COMPLEX) and self.one_in(20),
        )

    # Types.

    def operand_types(self, dtype: torch.dtype) -> tuple[torch.dtype, torch.dtype]:
        """Now and then two types that promote to `dtype`."""
        if dtype in FLOAT8:  # An instruction mixes only types of one encoding.
            return dtype, self.pick([dtype, dtype, *(_FNUZ if dtype in _FNUZ else _OCP)])
        if not self.one_in(8):
            return dtype, dtype
        pairs = itertools.product(_PROMOTABLE, _PROMOTABLE)
        return self.pick([pair for pair in pairs if torch.promote_types(*pair) == dtype])

    def result_type(self, dtype: torch.dtype) -> torch.dtype:
        if dtype == torch.int8:
            return self.pick([torch.int32] * 3 + [torch.bfloat16, *REAL])
        if not self.one_in(4):
            return usual_result(dtype)
        return self.pick(COMPLEX if dtype.is_complex else (torch.float32, *REAL, torch.complex64))

    def term_type(self, dtype: torch.dtype, result: torch.dtype) -> torch.dtype:
        """For c and the bias."""
        if result == torch.int32:
            return self.pick([torch.int32, torch.int8])
        if not self.one_in(3) and (dtype.is_complex or not result.is_complex):
            return result
        return self.pick((torch.float32, *REAL, *(COMPLEX if dtype.is_complex else ())))

    # The rest of the formula.

    def scalars(self, dtype: torch.dtype, result: torch.dtype, exact: bool) -> dict[str, complex]:
        values: list[complex] = [1, 1, 1, -1, 2, -3]
        if result != torch.int32:
            values += [0.5, -0.25] if exact else [1.1, -0.3]
        if dtype.is_complex:
            values += [1j, 2 - 1j] if exact else [1.2j, 0.7 - 1.3j]
        alpha = 0 if self.one_in(25) else self.pick(values)
        return {"alpha": alpha, "beta": self.pick([*values, 0, 0])}

    def transform(self, dtype: torch.dtype, one_in: int) -> str | None:
        names = ["neg", "conj", "square"] if dtype.is_complex else list(TRANSFORMS)
        return self.pick(names) if self.one_in(one_in) else None

    def transforms(self, dtype: torch.dtype, c: View | None) -> dict[str, str | None]:
        return {
            "activation": self.transform(dtype, one_in=3),
            "a_transform": self.transform(dtype, one_in=8),
            "b_transform": self.transform(dtype, one_in=8),
            "c_transform": self.transform(c.dtype, one_in=4) if c else None,
        }

    def scales(self, dtype: torch.dtype, batch: tuple[int, ...], m: int, n: int) -> dict[str, View]:
        scales = {}
        for name, size in (("a_scale", (m, 1)), ("b_scale", (1, n))):
            if not dtype.is_complex and self.one_in(2 if dtype.itemsize == 1 else 8):
                scales[name] = self.view(torch.float32, self.pick([(), (1,), size, batch + size]))
        return scales

    def block_scales(self, a_size: tuple[int, ...], b_size: tuple[int, ...]) -> dict[str, View]:
        """For one operand or both."""
        *a_batch, m, k = a_size
        *b_batch, _, n = b_size
        depth, columns = -(-k // SCALE_BLOCK), self.pick([-(-n // SCALE_BLOCK), n])
        sizes = {"a_scale": (*a_batch, m, depth), "b_scale": (*b_batch, depth, columns)}
        names = self.pick([list(sizes)] * 4 + [["a_scale"], ["b_scale"]])
        return {name: self.view(torch.float32, sizes[name]) for name in names}
