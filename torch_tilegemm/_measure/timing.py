"""Times contenders fairly, in turns. Nothing here uses a CUDA graph, so a slow host shows."""

import math
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch

Call = Callable[[], object]
Name = TypeVar("Name")
Outcome = TypeVar("Outcome")

LEAST_ROUNDS, MOST_ROUNDS = 5, 1000
# The GPU idles for this long, while the host queues a turn: about 0.25 ms.
_HEAD_START_CLOCKS = 400_000


@dataclass(frozen=True)
class Time:
    """Of one call, in microseconds."""

    host: float
    gpu: float


def take_turns(
    names: Iterable[Name], turn: Callable[[Name], Outcome], rounds: int, budget: float = 0
) -> dict[Name, list[Outcome]]:
    """What `turn` gives for each name: in `rounds` rounds, and more until `budget` seconds pass.

    Each round starts with another contender, since clocks drift as the card warms.
    """
    outcomes: dict[Name, list[Outcome]] = {name: [] for name in names}
    order, deadline = list(outcomes), time.perf_counter() + budget
    for index in range(max(rounds, MOST_ROUNDS)):
        if index >= rounds and time.perf_counter() >= deadline:
            break
        for name in order:
            outcomes[name].append(turn(name))
        order.append(order.pop(0))
    return outcomes


def medians(seconds: Mapping[Name, Iterable[float]]) -> dict[Name, float]:
    return {name: statistics.median(turns) for name, turns in seconds.items()}


def median_step_seconds(
    steps: Mapping[Name, Call],
    device: torch.device,
    budget: float = 0,
    *,
    rounds: int = LEAST_ROUNDS,
    least_turn_seconds: float = 0,
) -> dict[Name, float]:
    """For whole training steps. A turn times two or more, and lasts `least_turn_seconds` or longer.

    An untimed step comes first, which lets the host get ahead if it can.
    """
    calls = dict.fromkeys(steps, 2)

    def turn(name: Name) -> float:
        while True:
            steps[name]()
            seconds = _call_time(steps[name], device, calls[name]).gpu / 1e6
            if seconds * calls[name] >= least_turn_seconds:
                return seconds
            calls[name] = math.ceil(1.1 * least_turn_seconds / seconds)

    take_turns(steps, turn, rounds=1)  # Warms the card, and finds the length of each turn.
    return medians(take_turns(steps, turn, rounds, budget))


def median_host_seconds(
    contenders: Mapping[Name, Call], budget: float, calls: int = 1
) -> dict[Name, float]:
    """For one call, from turns of `calls` each."""
    for call in contenders.values():  # The first call loads code and sets up libraries.
        call()
    return medians(
        take_turns(contenders, lambda it: host_seconds(contenders[it], calls), LEAST_ROUNDS, budget)
    )


def host_seconds(call: Call, calls: int = 1) -> float:
    """For one call, from an idle GPU and without waiting for it."""
    _synchronize()
    return _seconds_to_return(call, calls)


def wall_seconds(call: Call) -> float:
    """From an idle GPU until it is idle again."""

    def finish() -> None:
        call()
        _synchronize()

    return host_seconds(finish)


def queued_time(call: Call, device: torch.device, calls: int) -> Time:
    """The host gets a head start, so that the GPU's time holds no wait for it."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda._sleep(_HEAD_START_CLOCKS)
    return _call_time(call, device, calls)


def _call_time(call: Call, device: torch.device, calls: int) -> Time:
    if device.type == "cpu":  # It stands for the GPU, and has finished when it returns.
        return Time(0, 1e6 * _seconds_to_return(call, calls))
    with torch.cuda.device(device):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        host = _seconds_to_return(call, calls)
        end.record()
        end.synchronize()
    return Time(1e6 * host, 1e3 * start.elapsed_time(end) / calls)


def _seconds_to_return(call: Call, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return (time.perf_counter() - start) / calls


def _synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
