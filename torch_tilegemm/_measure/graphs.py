"""Times products without the host: from CUDA graphs, on inputs that are not in the L2 cache."""

import contextlib
import functools
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from . import power, timing
from .workload import Expression, Inputs

_MAX_CALLS_PER_GRAPH = 64
_GRAPH_SECONDS = 5e-4  # Long beside the few microseconds that starting a graph takes.
_SUSTAINED_ROUNDS, _SUSTAINED_SECONDS = 3, 0.6


class _Graph(NamedTuple):
    replay: timing.Call
    calls: int
    estimated_seconds: float


def copies_to_rotate(input_bytes: int, device: torch.device) -> int:
    """Enough for three times the cache, or one for each call of a graph."""
    if device.type == "cpu":
        return 1
    return min(math.ceil(3 * _cache_bytes(device) / input_bytes), _MAX_CALLS_PER_GRAPH)


@contextlib.contextmanager
def timing_stream(device: torch.device) -> Iterator[None]:
    """Graphs can't be captured on the default stream, and cuBLAS sets up each stream once."""
    if device.type == "cpu":
        yield
        return
    with torch.cuda.device(device), torch.cuda.stream(_stream(device)):
        try:
            yield
        finally:
            torch.cuda.synchronize()
            # Memory of dead graphs is not reused until it is handed back.
            total = torch.cuda.get_device_properties(device).total_memory
            if torch.cuda.memory_reserved() > total // 4:
                torch.cuda.empty_cache()


def median_seconds(
    contenders: Mapping[str, Expression], copies: Sequence[Inputs], budget: float
) -> dict[str, float]:
    """Each contender's time per call, from about `budget` seconds of turns in all.

    Call this inside `timing_stream`, after each contender has run once there.
    """
    device = copies[0]["a"].device
    if device.type == "cpu":
        turns = {name: functools.partial(call, **copies[0]) for name, call in contenders.items()}
        return timing.median_host_seconds(turns, budget)

    graphs = _graphs(contenders, copies)
    round_seconds = sum(it.estimated_seconds for it in graphs.values())

    def turn(name: str) -> tuple[torch.cuda.Event, torch.cuda.Event]:
        # Even if the copies overflow it: our streamed loads would leave older lines in place.
        flush_cache(device)
        return _timed(graphs[name].replay)

    # The host does not wait for a turn, so its clock can't tell when the budget is spent.
    rounds = min(max(round(budget / round_seconds), timing.LEAST_ROUNDS), timing.MOST_ROUNDS)
    events = timing.take_turns(graphs, turn, 1 + rounds)
    torch.cuda.synchronize()
    return {
        # The first replay also uploads the graph.
        name: statistics.median(s.elapsed_time(e) for s, e in pairs[1:]) / 1e3 / graphs[name].calls
        for name, pairs in events.items()
    }


def median_sustained(
    contenders: Mapping[str, Expression], copies: Sequence[Inputs], rounds: int = _SUSTAINED_ROUNDS
) -> dict[str, power.Sustained]:
    """As `median_seconds`, from turns of a second each."""
    device, graphs = copies[0]["a"].device, _graphs(contenders, copies)

    def turn(name: str) -> power.Sustained:
        replay, calls, estimate = graphs[name]
        seconds, megahertz, joules = power.sustained(replay, estimate, device, _SUSTAINED_SECONDS)
        return power.Sustained(seconds / calls, megahertz, joules and joules / calls)

    turns = timing.take_turns(graphs, turn, rounds)
    return {name: sorted(it, key=lambda x: x.seconds)[len(it) // 2] for name, it in turns.items()}


def flush_cache(device: torch.device) -> None:
    _flush_buffer(device).sum()  # By reading: written lines would cost the next kernel.


def _graphs(contenders: Mapping[str, Expression], copies: Sequence[Inputs]) -> dict[str, _Graph]:
    pool, graphs = torch.cuda.graph_pool_handle(), {}
    for name, call in contenders.items():
        start, end = _timed(functools.partial(call, **copies[0]))
        end.synchronize()
        estimate = start.elapsed_time(end) / 1e3
        laps = min(math.ceil(_GRAPH_SECONDS / estimate), _MAX_CALLS_PER_GRAPH) / len(copies)
        calls = list(copies) * math.ceil(laps)
        graphs[name] = _Graph(_capture(call, calls, pool).replay, len(calls), estimate * len(calls))
    return graphs


def _timed(launch: timing.Call) -> tuple[torch.cuda.Event, torch.cuda.Event]:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    launch()
    end.record()
    return start, end


def _capture(
    call: Expression, copies: Sequence[Inputs], pool: "torch.cuda._POOL_HANDLE"
) -> torch.cuda.CUDAGraph:
    # Not torch.cuda.graph(), which collects garbage and empties the allocator's cache each time.
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool)
    try:
        for inputs in copies:
            call(**inputs)
    finally:
        graph.capture_end()
    return graph


def _cache_bytes(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).L2_cache_size)


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@functools.cache
def _flush_buffer(device: torch.device) -> torch.Tensor:
    return torch.zeros(3 * _cache_bytes(device) // 4, device=device)
