"""Gives a case a plan that the cost model would seldom choose for it."""

import contextlib
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from ..._ops.plans import Plan, Tile, explain
from .case import Case
from .choices import Draw
from .program import RandomProgram


def with_plan(draw: Draw, case: Case, tile: Tile, device: torch.device) -> Case:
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
    try:
        return forced(case, plans, device)
    except RuntimeError as refusal:
        raise RuntimeError(f"{tile.name} refuses a call of one of its types: {case}") from refusal


def with_tile(draw: Draw, case: Case, tile: Tile, device: torch.device) -> Case:
    """Forces the tile if it can run the case."""
    plans = [f"{tile.name}/split={draw.pick([1, 1, 1, 3])}", tile.name] if tile.name else []
    return forced(case, [*plans, None], device)


def forced(case: Case, plans: Sequence[str | None], device: torch.device) -> Case:
    """The case with the first of the plans that can run it."""
    choices = itertools.product(plans, [case.precision, "tf32"])
    *attempts, last = (dataclasses.replace(case, tile=x, precision=y) for x, y in choices)
    for attempt in attempts:
        with contextlib.suppress(RuntimeError):
            plan_of(attempt, device)
            return attempt
    plan_of(last, device)
    return last


def plan_of(case: Case, device: torch.device) -> Plan:
    def explain_fused(
        a: Any, b: Any, epilogue: RandomProgram, *inputs: Any, **options: Any
    ) -> Plan:
        return explain(a, b, epilogue=epilogue, inputs=inputs, **options)

    views = case.views() | ({"offsets": case.offsets} if case.offsets else {})
    # Not torch.empty: `explain` resolves a negated scale, and initcheck would report that read.
    tensors = {
        name: view.of(torch.zeros(view.offset + view.span, dtype=view.dtype, device=device))
        for name, view in views.items()
    }
    return case.call(explain_fused if case.epilogue else explain, tensors)
