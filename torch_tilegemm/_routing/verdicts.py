"""`enable(measure=True)`: whether a kind of product is right on this GPU, and whether it wins.

The binding asks, from within the product. Both sides then run on random stand-ins for its tensors,
since the caller's own might be all zeros, or NaN, and must not change.
"""

import contextlib
import functools
import math
import time
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .. import _library
from .._measure.timing import Time
from .._ops.binding import ops
from .._tuning import TuningFile
from . import trials
from .stand_in import StandIn

# Timing may take this long, and then this share of the run. The kinds left over have to wait.
_FREE_SECONDS = 0.6
_SHARE = 0.01
_LONGEST_PAUSE = 1000  # Calls.
_HOST_LOSS = 3  # As in csrc/plan/cost/vendor.cpp.


class _Budget:
    def __init__(self) -> None:
        self.start = time.monotonic()
        self.spent = 0.0

    def is_used_up(self) -> bool:
        return self.spent > _FREE_SECONDS + _SHARE * (time.monotonic() - self.start)


_budget = _Budget()


def renew_budget() -> None:
    global _budget
    _budget = _Budget()


class Verdict(NamedTuple):
    """As in csrc/torch/python.h. None is open."""

    agrees: bool | None
    wins: bool | None
    calls_to_skip: int = 0


@dataclass
class _Attempts:
    """Spaces out the attempts at a kind that stays open."""

    calls_to_skip: int
    pause: int = 0

    def is_due(self, calls: int) -> bool:
        self.calls_to_skip -= calls
        if self.calls_to_skip >= 0:
            return False
        self.calls_to_skip, self.pause = self.pause, min(2 * self.pause + 1, _LONGEST_PAUSE)
        return True


_attempts: dict[tuple[torch.device, str], _Attempts] = {}
conclusions: dict[Hashable, Any] = {}
"""What others have drawn from the answers, and is forgotten with them."""


@functools.cache
def answers_on(device: torch.device) -> dict[str, bool]:
    """By kind. It starts with those of earlier runs."""
    file = file_of(device)
    return file.read_verdicts() if file else {}


def record(device: torch.device, found: dict[str, bool]) -> None:
    answers_on(device).update(found)
    if found and (file := file_of(device)):
        with contextlib.suppress(OSError, ValueError):  # A later run can measure again.
            file.add_verdicts(found)


def forget() -> None:
    answers_on.cache_clear()
    conclusions.clear()
    _attempts.clear()
    ops._forget_routes()


def judge(op: str, arguments: list[Any], facts: dict[str, Any], calls: int) -> Verdict:
    """Measures the product, if its kind is open and its turn has come after this many calls."""
    device = arguments[0].device
    agrees, wins = _kinds(facts)
    answers = answers_on(device)
    untimed = "" if wins in answers else wins
    if answers.get(agrees) is False or (agrees in answers and not untimed):
        return Verdict(answers[agrees], answers.get(wins))
    # Only what recurs is worth timing.
    attempts = _attempts.setdefault((device, untimed or agrees), _Attempts(int(bool(untimed))))
    if attempts.is_due(calls):
        record(device, _measure(op, arguments, facts, agrees, untimed))
        if answers.get(agrees) is False:  # Other sizes on these kernels may have been let through.
            ops._forget_routes()
    return Verdict(answers.get(agrees), answers.get(wins), attempts.calls_to_skip)


def near(sizes: Iterable[int]) -> str:
    return "x".join(str(2 ** round(math.log2(size))) for size in sizes)


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _kinds(facts: dict[str, Any]) -> tuple[str, str]:
    """Being right is a matter of the kernels that run, and being faster one of the sizes."""

    def said(*names: str) -> str:
        return " ".join(f"{name}={facts[name]}" for name in names if facts[name])

    form = said("dtype", "result", "layout", "epilogue", "grouped", "gram", "alignments")
    sizes = near(facts[it] for it in ("batch", "m", "n", "k"))
    wins = f"wins: {form} near {sizes} {said('precision', 'against_tf32', 'against_float16_sums')}"
    agrees = f"agrees: {form} {said('tile', 'swapped', 'split', 'packed')}"
    return agrees, "" if facts["is_forced"] else wins


def _measure(
    op: str, arguments: list[Any], facts: dict[str, Any], agrees: str, wins: str
) -> dict[str, bool]:
    """Answers the kind `agrees`, and `wins` if there is one, or leaves them for a later call."""
    device = arguments[0].device
    if is_capturing(device):
        return {}
    if wins and (torch.are_deterministic_algorithms_enabled() or _budget.is_used_up()):
        return {}

    start = time.monotonic()
    found: dict[str, bool] = {}
    # There is no room for the stand-ins, or the vendor refuses the call and will now say so itself.
    with contextlib.suppress(RuntimeError, ValueError):
        product = StandIn(op, arguments)
        found[agrees] = product.agrees(facts["k"], facts["rounds_to_tf32"])
        if wins and found[agrees]:
            found[wins] = is_win(*trials.race(product.run, device))
    _budget.spent += time.monotonic() - start
    return found


def is_win(ours: Time, theirs: Time) -> bool:
    """Host time can decide a tie on the GPU, but not make up for a loss there.

    Short products nearly always wait for the host, so time that is lost there counts most.
    """
    lost = ours.host - theirs.host
    return (
        ours.gpu + max(lost, _HOST_LOSS * lost) < theirs.gpu and ours.gpu <= 1.04 * theirs.gpu + 1
    )


def file_of(device: torch.device) -> TuningFile | None:
    return _library.tuning_file(device.index) if device.type == "cuda" else None
