"""Draws the cases whose operands are more than two tensors: sums, and 4-bit weights."""

import dataclasses
from collections.abc import Sequence

import torch

from ..._ops.plans import Tile
from ..._ops.quantized_weight import GROUPS
from .case import Case, Encoding, View
from .choices import REAL, Draw, Pick
from .draw import ANY_TILE, program_case
from .forcing import forced, with_plan, with_tile
from .program import RandomProgram

_WITHOUT_TERMS = ("small", "unaligned", "decoding")
_SCALE_TYPES = (torch.float32, torch.float8_e8m0fnu, *REAL, torch.float8_e4m3fn)


def draw_sum_case(
    pick: Pick, tiles: Sequence[Tile], device: torch.device, large: bool = False
) -> Case:
    """A `fused_gemm` call with further terms. The first may have a 4-bit weight."""
    draw = Draw(pick)
    capable = [it for it in tiles if _real_types(it) and it.family not in _WITHOUT_TERMS]
    tile = pick(capable or [ANY_TILE])
    case = program_case(draw, tile, dtype := pick(_real_types(tile)), large)
    if draw.one_in(2):  # The commonest program, whose kernel is then compiled already.
        bare = RandomProgram((), (("", 0),))
        case = dataclasses.replace(case, epilogue=bare, c=None, bias=None, second_b=None)
    (*rows, _), (*batch, _, n) = case.a.size, case.b.size
    depths = [
        pick([16, 8, 1, 0, draw.depth(tile.block_k, False)]) for _ in range(pick([1, 1, 2, 7]))
    ]
    terms = [(draw.view(dtype, (*rows, k)), draw.view(dtype, (*batch, k, n))) for k in depths]
    if tile.decodes or (dtype != torch.float64 and draw.one_in(4)):
        case = _encoded(draw, case, transposed=True)
    return with_tile(draw, dataclasses.replace(case, terms=tuple(terms)), tile, device)


def draw_four_bit_case(pick: Pick, tile: Tile, device: torch.device, large: bool = False) -> Case:
    """A `gemm` or `grouped_gemm` call with a QuantizedWeight, on `tile` if that can run it."""
    draw = Draw(pick)
    dtype = pick([it for it in _real_types(tile) if it != torch.float64])
    large = large and draw.one_in(10)
    m, n = draw.extent(tile.block_m, large and draw.one_in(2)), draw.extent(tile.block_n, large)
    k, batch = draw.depth(tile.block_k, large), () if large else draw.batch(many=False)
    a, b = draw.view(dtype, (*batch, m, k)), View(dtype, (*pick([(), batch]), k, n), ())
    case = Case(a, b, guarded=not draw.one_in(4), seed=pick(range(1 << 16)))
    if not tile.name and draw.one_in(3):
        ends = tuple(sorted(pick(range(m + 1)) for _ in range(pick([1, 2, 5]))))
        a, b = draw.view(dtype, (m, k)), View(dtype, (len(ends), k, n), ())
        offsets = View(torch.int32, (len(ends),), (1,))
        case = dataclasses.replace(case, a=a, b=b, offsets=offsets, ends=ends)
    case = _encoded(draw, case, transposed=tile.family == "decoding" or not draw.one_in(3))
    if not case.offsets and draw.one_in(2):
        n = case.b.size[-2] if case.encoding and case.encoding.transposed else 2 * case.b.size[-1]
        case = dataclasses.replace(
            case,
            bias=draw.view(dtype, (n,)),
            c=pick([None, draw.view(dtype, (m, n))]),
            alpha=pick([1, -2]),
            activation=pick([None, "relu"]),
            out_dtype=pick([None, torch.float32]),
        )
    if not tile.name:
        return case
    try:
        return with_plan(draw, case, tile, device)
    except RuntimeError:  # Codes that it can't load where they lie are decoded in a pass.
        return forced(case, [None], device)


def draw_four_bit_program_case(
    pick: Pick, tiles: Sequence[Tile], device: torch.device, large: bool = False
) -> Case:
    draw = Draw(pick)
    tile = pick([it for it in tiles if it.decodes] or [ANY_TILE])
    case = program_case(draw, tile, pick([torch.bfloat16, torch.float16]), large)
    return with_tile(draw, _encoded(draw, case, transposed=True), tile, device)


def _encoded(draw: Draw, case: Case, transposed: bool) -> Case:
    """Lengthens the axis that the codes run along, to whole groups."""
    pick, group = draw.pick, draw.pick([64, *GROUPS])
    *batch, k, n = case.b.size
    lines, groups = (n, -(-k // group)) if transposed else (k, -(-n // group))
    size = (*batch, lines, groups * group // 2)
    codes = draw.view(torch.uint8, size)
    if not draw.one_in(4):  # As checkpoints have them.
        codes = View(torch.uint8, size, torch.empty(size, device="meta").stride())
    step, first = pick([1, 3, 7, 11]), pick(range(16))
    encoding = Encoding(
        draw.view(pick(_SCALE_TYPES), (*batch, lines, groups)),
        tuple((first + step * code) % 16 - 8 for code in range(16)),
        high_first=draw.one_in(2),
        transposed=transposed,
    )
    a = draw.view(case.a.dtype, (*case.a.size[:-1], groups * group)) if transposed else case.a
    return dataclasses.replace(
        case, a=a, b=codes, second_b=case.second_b and codes, encoding=encoding
    )


def _real_types(tile: Tile) -> list[torch.dtype]:
    return [it for it in tile.dtypes if it in REAL]
