"""Draws cases from any source of choices: `random.choice` in `check`, Hypothesis in the tests."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from ..._ops.plans import Tile
from ..._ops.scales import BLOCK as SCALE_BLOCK
from .case import Case, View
from .choices import FLOAT8, OPERANDS, REAL, Draw, Pick, usual_result
from .forcing import forced, with_plan, with_tile
from .program import ENDINGS, STEPS, RandomProgram

# Stands in where no tile is forced: for the planner's own choice, and for the CPU's ATen path.
ANY_TILE = Tile("", "", OPERANDS, 32, 32, 16)


def draw_case(pick: Pick, tile: Tile, device: torch.device, large: bool = False) -> Case:
    """A valid `gemm` or `gemm_` call that `tile` can run, with extents about its edges.

    `large` allows more tiles than a GPU has multiprocessors, so that blocks take several each.
    """
    draw = Draw(pick)
    dtype = pick(tile.dtypes)
    if not dtype.is_complex and draw.one_in(2):
        case = _layer_case(draw, dtype, tile, large and draw.one_in(10))
        return with_plan(draw, case, tile, device) if tile.name else case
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
        fields["out_dtype"] = None if result == usual_result(dtype) else result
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
    fields["pre_activation"] = (
        bool(fields.get("activation")) and "in_place" not in fields and draw.one_in(3)
    )
    case = Case(**fields, guarded=not draw.one_in(4), seed=pick(range(1 << 16)))
    return with_plan(draw, case, tile, device) if tile.name else case


def _layer_case(draw: Draw, dtype: torch.dtype, tile: Tile, large: bool) -> Case:
    """What a model's layers ask for: aligned rows, and the usual types and formulas.

    Kernels have their fastest ways out for these, which independent choices almost never meet.
    """
    pick = draw.pick
    m, n = (-(-draw.extent(block, large) // 8) * 8 for block in (tile.block_m, tile.block_n))
    k = draw.depth(tile.block_k, large)
    narrow = dtype if dtype.itemsize == 2 else pick([torch.bfloat16, torch.float16])
    aim = pick(["bias", "activation", "activation", "residual", "accumulation"])
    result = torch.float32 if aim == "accumulation" else pick([narrow, narrow, torch.float32])
    fields: dict[str, Any] = {"out_dtype": result, "data": pick(["integers", "normal"])}
    if aim != "accumulation" and not draw.one_in(4):
        fields["bias"] = View(pick([result, torch.float32]), (n,), (1,))
    if aim in ("residual", "accumulation"):
        fields["c"] = View(result, (m, n), pick([(n, 1), (n + 8, 1), (n, 1), (1, m)]))
    if aim == "accumulation":
        fields |= {"in_place": True, "out_dtype": None, "alpha": pick([1, -2])}
    elif aim == "activation" or (aim == "residual" and draw.one_in(2)):
        fields |= {"activation": draw.transform(dtype, 1), "pre_activation": draw.one_in(2)}
    a, b = draw.view(dtype, (m, k)), draw.view(dtype, (k, n))
    return Case(a, b, **fields, guarded=not draw.one_in(4), seed=pick(range(1 << 16)))


def draw_program_case(
    pick: Pick, tiles: Sequence[Tile], device: torch.device, large: bool = False
) -> Case:
    """A `fused_gemm` call with a random epilogue, on one of `tiles` if that can run it."""
    draw = Draw(pick)
    tile = pick([tile for tile in tiles if not tile.dtypes[0].is_complex] or [ANY_TILE])
    dtype = pick([dtype for dtype in tile.dtypes if not dtype.is_complex])
    return with_tile(draw, program_case(draw, tile, dtype, large), tile, device)


def program_case(draw: Draw, tile: Tile, dtype: torch.dtype, large: bool) -> Case:
    pick, large = draw.pick, large and draw.one_in(4)
    m, n = draw.extent(tile.block_m, large), draw.extent(tile.block_n, large)
    n, k = -(-n // 8) * 8 if draw.one_in(2) else n, draw.depth(tile.block_k, large)
    fields: dict[str, Any] = {}
    a_batch = b_batch = () if large else draw.batch(many=False)
    if draw.one_in(4):
        ends = tuple(sorted(pick(range(m + 1)) for _ in range(pick([1, 2, 5]))))
        fields |= {"offsets": View(torch.int32, (len(ends),), (1,)), "ends": ends}
        a_batch, b_batch = (), (len(ends),)
    b = draw.view(dtype, (*b_batch, k, n))
    if draw.one_in(3):
        fields["second_b"] = dataclasses.replace(b, offset=pick([b.offset, b.offset, 1]))
    for name, size in (("c", draw.broadcast((*a_batch, m, n), 3)), ("bias", (n,))):
        if not draw.one_in(3):
            fields[name] = draw.view(pick([torch.bfloat16, torch.bfloat16, *REAL]), size)
    if dtype in FLOAT8 and not large and draw.one_in(2):
        fields |= draw.block_scales((*a_batch, m, k), b.size)
    steps = tuple(pick(list(STEPS)) for _ in range(pick([1, 3, 4])))
    endings = tuple(pick([*ENDINGS[:1] * 5, *ENDINGS]) for _ in range(pick([1, 2, 2, 3, 4])))
    return Case(
        draw.view(dtype, (*a_batch, m, k)),
        b,
        **fields,
        epilogue=RandomProgram(steps, endings),
        guarded=not draw.one_in(4),
        seed=pick(range(1 << 16)),
    )


def draw_scaled_case(
    pick: Pick, tiles: Sequence[Tile], device: torch.device, large: bool = False
) -> Case:
    """A float8 call with block scales, on one of `tiles` if that can run it. Its sums are exact."""
    draw = Draw(pick)
    capable = [tile for tile in tiles if set(tile.dtypes) & set(FLOAT8)]
    native = [tile for tile in capable if set(tile.dtypes) <= set(FLOAT8)]
    tile = pick(pick([native, native, capable]) or capable or [ANY_TILE])
    a_type, b_type = draw.operand_types(pick([it for it in tile.dtypes if it in FLOAT8]))
    large = large and draw.one_in(10)
    m, n = draw.extent(tile.block_m, large), draw.extent(max(tile.block_n, SCALE_BLOCK), large)
    k, batch = draw.depth(SCALE_BLOCK, large), () if large else draw.batch(many=False)
    a, b = draw.view(a_type, (*batch, m, k)), draw.view(b_type, (*pick([batch, ()]), k, n))
    result = pick([torch.bfloat16, torch.float32, torch.float16])
    fields: dict[str, Any] = draw.block_scales(a.size, b.size)
    if draw.one_in(3):
        fields |= {"in_place": True, "c": draw.view(result, (*batch, m, n), writable=True)}
    else:
        fields |= {"out_dtype": result, "activation": pick([None, None, "relu"])}
    if draw.one_in(2):
        fields |= {"bias": draw.view(result, (n,)), "alpha": pick([1, -2])}
    case = Case(a, b, **fields, guarded=not draw.one_in(4), seed=pick(range(1 << 16)))
    plan = f"{tile.name}{pick(['', '', '/swap'])}/split={pick([1, 1, 1, 3])}"
    return forced(case, [plan, tile.name, None] if tile.name else [None], device)


def draw_grouped_case(pick: Pick, large: bool = False) -> Case:
    """A `grouped_gemm` call with groups of any size, and sometimes data past the last end."""
    draw = Draw(pick)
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
        activation=(activation := draw.transform(dtype, one_in=3)),
        pre_activation=activation is not None and draw.one_in(2),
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
