"""Draws cases from any source of choices: `random.choice` in `check`, Hypothesis in the tests.

Every list starts with its simplest entry, towards which Hypothesis shrinks, and repeats entries to
weight them.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

import torch

from ..._plans import Tile, explain
from ...reference import TRANSFORMS
from .case import Case, View

T = TypeVar("T")

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
REAL = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
COMPLEX = (torch.complex64, torch.complex128)
_PROMOTABLE = (*REAL, *COMPLEX, torch.int8)
OPERANDS = (*_PROMOTABLE, *FLOAT8)

# Stands in where no tile is forced: for the planner's own choice, and for the CPU's ATen path.
ANY_TILE = Tile("", "", OPERANDS, 32, 32, 16)


class Pick(Protocol):
    def __call__(self, choices: Sequence[T], /) -> T: ...


def draw_case(pick: Pick, tile: Tile, device: torch.device, large: bool = False) -> Case:
    """A valid `gemm` or `gemm_` call that `tile` can run, with extents about its edges.

    `large` allows more tiles than a GPU has multiprocessors, so that blocks take several each.
    """
    draw = _Draw(pick)
    dtype = pick(tile.dtypes)
    a_type, b_type = draw.operand_types(dtype)
    takes_parts = dtype in (torch.float32, torch.float64) and tile.family not in ("", "small")
    if takes_parts and "tf32" not in tile.name and draw.one_in(6):
        dtype = a_type = b_type = dtype.to_complex()
    gram = a_type == b_type and draw.one_in(8)
    large = large and draw.one_in(10)
    m, n = draw.extent(tile.block_m, large), draw.extent(tile.block_n, large)
    n, k = m if gram else n, draw.depth(tile.block_k, large)
    batch = () if large else draw.batch(many=tile.family == "small" and m * n * k <= 1 << 13)
    a_size, b_size = (*draw.broadcast(batch), m, k), (*draw.broadcast(batch), k, n)
    b_size = (*a_size[:-2], k, n) if gram else b_size
    batch = tuple(torch.broadcast_shapes(a_size[:-2], b_size[:-2]))
    size = (*batch, m, n)
    if m == 1 and not gram and len(a_size) == 2 and draw.one_in(2):
        a_size, size = (k,), (*batch, n)
    elif n == 1 and not gram and len(b_size) == 2 and draw.one_in(2):
        b_size, size = (k,), (*batch, m)

    fields: dict[str, Any] = {"a": draw.view(a_type, a_size), "b": draw.view(b_type, b_size)}
    if gram:
        fields |= {"gram": True, "b": _transposed(fields["a"], dtype.is_complex and draw.one_in(2))}
    fields["data"] = pick(["integers"] * 4 + ["normal"] * 3 + ["special"])
    result = draw.result_type(dtype)
    # A complex c would make a real product complex, and so another tile's.
    if draw.one_in(4) and result.is_complex == dtype.is_complex:
        fields |= {"in_place": True, "c": draw.view(result, size, writable=True)}
    else:
        fields["out_dtype"] = None if result == _usual_result(dtype) else result
    if not draw.one_in(4):  # Else the bare product, for which kernels have a path of their own.
        fields |= draw.scalars(dtype, result, exact=fields["data"] != "normal")
        if "c" not in fields and draw.one_in(2):
            fields["c"] = draw.view(draw.term_type(dtype, result), draw.broadcast(size, 5))
        if draw.one_in(2):
            fields["bias"] = draw.view(draw.term_type(dtype, result), (n,))
        if result != torch.int32:
            fields |= draw.transforms(dtype, fields.get("c"))
            fields |= draw.scales(dtype, batch, m, n)
    fields["batch_invariant"] = draw.one_in(10)
    fields["precision"] = pick([None, "ieee", "split", "tf32"]) if dtype == torch.float32 else None
    case = Case(**fields, guarded=not draw.one_in(4), seed=pick(range(1 << 16)))
    return _with_plan(draw, case, tile, device) if tile.name else case


def draw_grouped_case(pick: Pick, large: bool = False) -> Case:
    """A `grouped_gemm` call with groups of any size, and sometimes data past the last end."""
    draw = _Draw(pick)
    dtype = pick([torch.bfloat16, torch.float16, torch.bfloat16, torch.float32])
    large = large and draw.one_in(10)
    sizes = [0, 1, 7, 16, 63, 64, 65, 129, *([300, 1000, 1025] if large else [])]
    groups = pick([1, 2, 3, 5, *([40] if large else [])])
    ends = tuple(itertools.accumulate(pick(sizes) for _ in range(groups)))
    total = ends[-1] + pick([0, 0, 1, 70])
    n, other = draw.extent(64, large), draw.extent(64, False)
    fields: dict[str, Any] = {}
    if draw.one_in(2):
        a, b = draw.view(dtype, (other, total)), draw.view(dtype, (total, n))
    else:
        a, b = draw.view(dtype, (total, other)), draw.view(dtype, (groups, other, n))
        if draw.one_in(2):
            fields["bias"] = draw.view(pick([dtype, torch.float32]), (groups, n))
    return Case(
        a,
        b,
        **fields,
        activation=draw.transform(dtype, one_in=3),
        out_dtype=pick([None, None, torch.float32]),
        offsets=View(pick([torch.int32, torch.int64]), (groups,), (pick([1, 1, 3]),)),
        ends=ends,
        data=pick(["integers", "normal"]),
        guarded=not draw.one_in(4),
        seed=pick(range(1 << 16)),
    )


def _transposed(view: View, conjugates: bool) -> View:
    size, stride = ((*it[:-2], it[-1], it[-2]) for it in (view.size, view.stride))
    conjugated = view.conjugated != conjugates
    return dataclasses.replace(view, size=size, stride=stride, conjugated=conjugated)


def _usual_result(dtype: torch.dtype) -> torch.dtype:
    return torch.int32 if dtype == torch.int8 else torch.bfloat16 if dtype in FLOAT8 else dtype


def _with_plan(draw: "_Draw", case: Case, tile: Tile, device: torch.device) -> Case:
    """Forces the tile, mostly with choices that the cost model would not make at these sizes."""
    plan = tile.name + draw.pick(["", "/swap"])
    splits = draw.pick([1] * 5 + [2, 3, 4, 7])
    plans = [f"{plan}/split={splits}", tile.name]
    if tile.family == "wgmma":
        sides = draw.pick(["1x1"] * 4 + ["2x1", "1x2"] * 2 + ["2x2", "4x1", "1x4", "2x4", "4x2"])
        plans.insert(0, f"{plans[0]}/cluster={sides}x{draw.pick([1, splits])}")
        if draw.one_in(8):
            plans[0] = f"{plan}/split={splits}/placed"
    if draw.one_in(4):
        plans = [tile.name]
    # Not torch.empty: `explain` resolves a negated scale, and initcheck would report that read.
    tensors: dict[str, Any] = {
        name: view.of(torch.zeros(view.offset + view.span, dtype=view.dtype, device=device))
        for name, view in case.views().items()
    }
    refusal = None
    for forced, precision in itertools.product(plans, [case.precision, "tf32"]):
        attempt = dataclasses.replace(case, tile=forced, precision=precision)
        try:
            explain(**tensors, **attempt.options())
        except RuntimeError as error:
            refusal = error
        else:
            return attempt
    raise RuntimeError(f"{tile.name} refuses a call of one of its own types: {case}") from refusal


class _Draw:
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
        if dtype in FLOAT8:
            return dtype, self.pick([dtype, dtype, *FLOAT8])
        if not self.one_in(8):
            return dtype, dtype
        pairs = itertools.product(_PROMOTABLE, _PROMOTABLE)
        return self.pick([pair for pair in pairs if torch.promote_types(*pair) == dtype])

    def result_type(self, dtype: torch.dtype) -> torch.dtype:
        if dtype == torch.int8:
            return self.pick([torch.int32] * 3 + [torch.bfloat16, *REAL])
        if not self.one_in(4):
            return _usual_result(dtype)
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
