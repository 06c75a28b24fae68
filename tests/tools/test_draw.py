"""The random cases reach every way out of the kernels. `pytest -s` shows the shares.

Which way a case takes is worked out here, from its real plan and the rules of
csrc/launch/cuda/wgmma.cu and csrc/launch/formula.h.
"""

import collections
import random

import offline
import pytest
import torch

import torch_tilegemm
from torch_tilegemm._tools.check import View, draw_case
from torch_tilegemm._tools.check.forcing import plan_of

CPU, CASES = torch.device("cpu"), 2000
USUAL_TYPES = (torch.float16, torch.bfloat16, torch.float32)
WAYS = {
    "wgmma": [
        *("rounding", "halves", "halves, pre-activation", "any", "any, pre-activation"),
        *("added by TMA", "column-major", "unaligned", "reduce pass"),
    ],
    "mma": ["rounding", "any", "any, pre-activation", "reduce pass"],
}


def lines_of(view, swapped):
    """Whether the kernel sees "rows" or "columns" of whole, aligned chunks; or None."""
    if len(view.size) < 2:
        return None
    for axis, name in ((-1, "rows"), (-2, "columns")):
        starts = [view.offset, view.size[axis], view.stride[-3 - axis], *view.stride[:-2]]
        if view.stride[axis] == 1 and all(x * view.dtype.itemsize % 16 == 0 for x in starts):
            return {"rows": "columns", "columns": "rows"}[name] if swapped else name
    return None


def ways_out(case, plan, family):
    if plan.tile is None or case.gram or min(len(case.a.size), len(case.b.size)) < 2:
        return []
    m, n = case.a.size[-2], case.b.size[-1]
    d = case.c if case.in_place else View(case.out_dtype or case.a.dtype, (m, n), (n, 1))
    c = case.c if case.beta != 0 else None
    terms = [view for view in (d, c, case.bias) if view]
    if case.a.dtype != case.b.dtype or case.a.dtype.is_complex or d.dtype.itemsize == 1:
        return []
    if d.dtype in (torch.int32, torch.float64) or (c and case.c_transform):
        return []  # The way depends on the type of the sums.
    in_scratch = plan.split_k > 1 and not plan.plan.endswith(f"x{plan.split_k}")
    if in_scratch or any(x.dtype not in USUAL_TYPES or x.negated for x in terms):
        return ["reduce pass"]

    lines, extra = lines_of(d, plan.swapped), ", pre-activation" * case.pre_activation
    is_plain = not (case.a_scale or case.b_scale or case.activation)
    only_rounds = is_plain and not c and case.alpha == 1
    if family != "wgmma":
        return ["rounding" if only_rounds and lines == "rows" else "any" + extra]
    if lines is None:
        return ["unaligned"]
    if is_plain and case.in_place and d.dtype == torch.float32 and case.beta == 1 and not case.bias:
        way = "added by TMA"
    elif only_rounds and d.dtype.itemsize == case.a.dtype.itemsize == 2:
        way = "rounding"
    else:
        halves = [
            x.dtype.itemsize == 2 and lines_of(x, plan.swapped) == "rows" for x in (d, c or d)
        ]
        way = ("halves" if all(halves) else "any") + extra
    return [way, *["column-major"] * (lines == "columns")]


@pytest.mark.parametrize("family", WAYS)
def test_each_way_out_gets_a_share(offline_planner, family):
    pick, counts = random.Random(0).choice, collections.Counter()
    with offline.planning_for("H100", offline_planner):
        tiles = [tile for tile in torch_tilegemm.tiles(CPU) if tile.family == family]
        for _ in range(CASES):
            case = draw_case(pick, pick(tiles), CPU)
            counts.update(ways_out(case, plan_of(case, CPU), family))
    shares = {way: counts[way] / CASES for way in WAYS[family]}
    print(family, *(f"{share:6.1%} {way}" for way, share in shares.items()), sep="\n")
    assert {way: share for way, share in shares.items() if not 0.02 <= share <= 0.4} == {}
