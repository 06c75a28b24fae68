"""Whether routing helps a user's own step, and why."""

import collections
import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch

from .._measure import timing, usage
from . import trials
from .policy import Policy, block
from .report import Entry, report

_WARM_UP_STEPS = 3  # For the allocator, and for `measure`'s verdicts.
_MOST_PRODUCTS = 12
_BUSY = 0.9


@dataclass(frozen=True)
class Gain:
    """What routing one shape saves in a step, in seconds. A loss is negative."""

    entry: Entry
    gpu_seconds: float
    host_seconds: float


@dataclass(frozen=True)
class Comparison:
    stock_seconds: float
    routed_seconds: float
    gpu_busy: float | None
    """The share of a routed step in which the GPU works. None where the profiler sees no GPU."""
    gains: tuple[Gain, ...]
    """For the routed shapes with the most arithmetic, each timed alone."""

    @property
    def ratio(self) -> float:
        return self.stock_seconds / self.routed_seconds

    @property
    def waits_for_host(self) -> bool | None:
        return None if self.gpu_busy is None else self.gpu_busy < _BUSY

    def __str__(self) -> str:
        lines = [
            f"A step takes {1e3 * self.stock_seconds:.2f} ms on stock PyTorch and "
            f"{1e3 * self.routed_seconds:.2f} ms routed: {self.ratio:.2f}x."
        ]
        if self.gpu_busy is not None:
            side = "host" if self.waits_for_host else "GPU"
            lines.append(
                f"The GPU works for {self.gpu_busy:.0%} of it, so it waits for the {side}."
            )
        if not self.gains:
            return "\n".join([*lines, "No product was routed."])
        lines += ["Saved in a step (+) or lost (-):", f"{'GPU ms':>8}{'host ms':>9}{'calls':>7}"]
        for gain in self.gains:
            it = gain.entry
            lines.append(
                f"{1e3 * gain.gpu_seconds:+8.2f}{1e3 * gain.host_seconds:+9.2f}{it.calls:7}  "
                f"{f'{it.batch}x' * (it.batch > 1)}{it.m}x{it.n}x{it.k} {it.dtype} {it.layout}"
                f"{f' {it.epilogue}' * (it.epilogue != 'none')}{' grouped' * it.grouped}"
            )
        return "\n".join(lines)


def compare(
    step: Callable[[], object],
    rounds: int = 10,
    *,
    always: bool = False,
    batch_invariant: bool = False,
    precision: str | None = None,
    measure: bool | None = None,
) -> Comparison:
    """Times `step()` with and without routing, taking turns, and prints what it finds.

    The step runs `2 * rounds + 8` times, with all its effects: an optimizer's step trains. The
    keywords are `enable`'s, and the setting from before returns afterwards.
    """
    if rounds < 1:
        raise ValueError(f"rounds is {rounds}, but must be at least 1")
    policy = Policy(always, batch_invariant, precision, measure)
    for side in (None, policy):
        with block(side):
            for _ in range(_WARM_UP_STEPS):
                step()

    def turn(side: Policy | None) -> float:
        with block(side):
            return timing.wall_seconds(step)

    routed, stock = timing.medians(timing.take_turns((policy, None), turn, rounds)).values()
    device = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")
    with block(policy):
        gains = tuple(_gain(entry, device) for entry in _routed_entries(step)[:_MOST_PRODUCTS])
        # Last, as the profiler can slow later launches.
        busy = sum(seconds for _, seconds in usage.kernels(step, device))
    comparison = Comparison(stock, routed, min(1, busy / routed) if busy else None, gains)
    print(comparison)
    return comparison


def _routed_entries(step: Callable[[], object]) -> list[Entry]:
    """Of one step, without clearing the user's report."""

    def counts() -> collections.Counter[Entry]:
        routed = (it for it in report().entries if it.routed)
        return collections.Counter({dataclasses.replace(it, calls=0): it.calls for it in routed})

    before = counts()
    step()
    entries = [dataclasses.replace(it, calls=calls) for it, calls in (counts() - before).items()]
    return sorted(entries, key=lambda entry: -entry.flops)


def _gain(entry: Entry, device: torch.device) -> Gain:
    product = _stock_call(entry, device)
    for ours in (True, False):
        with trials.on_side(ours):
            product()
    our_time, their_time = trials.race(product, device)
    scale = entry.calls / 1e6
    return Gain(
        entry, scale * (their_time.gpu - our_time.gpu), scale * (their_time.host - our_time.host)
    )


def _stock_call(entry: Entry, device: torch.device) -> timing.Call:
    """On the nearest shape that the vendor takes. The log has no strides, so operands are dense."""
    from .._measure.compound import workload_of  # Not earlier, to keep the import short.
    from .._measure.shape import Shape

    m, n, k, dtype, layout = entry.m, entry.n, entry.k, entry.dtype, entry.layout
    if entry.grouped:
        m, n, k = (size + -size % 16 for size in (m, n, k))
    if dtype.startswith("float8"):
        dtype, layout = "float8_e4m3fn", "nt"
    suite = "grouped" if entry.grouped else "recorded"
    workload = workload_of(
        Shape(m, n, k, entry.batch, dtype, layout, entry.epilogue, suite), device
    )
    peers = workload.peers()
    stock = peers["bitsandbytes"] if dtype == "4bit" else next(iter(peers.values()))
    return functools.partial(stock, **workload.make_inputs(1)[0])
