"""Times contenders fairly: in turns, on inputs that are not in the L2 cache, from CUDA graphs."""

import contextlib
import functools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

Contender = Callable[..., object]
Inputs = Mapping[str, torch.Tensor]

_MAX_CALLS_PER_GRAPH = 64
_GRAPH_SECONDS = 5e-4  # Long beside the few microseconds that starting a graph takes.
_MIN_ROUNDS, _MAX_ROUNDS = 5, 1000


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
    contenders: Mapping[str, Contender], copies: Sequence[Inputs], budget: float
) -> dict[str, float]:
    """Each contender's time per call, from about `budget` seconds of turns in all.

    Call this inside `timing_stream`, after each contender has run once there.
    """
    device = copies[0]["a"].device
    if device.type == "cpu":
        turns = {name: functools.partial(call, **copies[0]) for name, call in contenders.items()}
        return host_seconds(turns, budget)

    pool = torch.cuda.graph_pool_handle()
    graphs, calls, round_seconds = {}, {}, 0.0
    for name, call in contenders.items():
        start, end = _timed(functools.partial(call, **copies[0]))
        end.synchronize()
        estimate = start.elapsed_time(end) / 1e3
        laps = min(math.ceil(_GRAPH_SECONDS / estimate), _MAX_CALLS_PER_GRAPH) / len(copies)
        calls[name] = math.ceil(laps) * len(copies)
        graphs[name] = _capture(call, list(copies) * math.ceil(laps), pool)
        round_seconds += estimate * calls[name]

    events: dict[str, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {n: [] for n in graphs}
    for name in _turns(list(graphs), 1 + _rounds(budget, round_seconds)):
        # Even if the copies overflow it: our streamed loads would leave older lines in place.
        flush_cache(device)
        events[name].append(_timed(graphs[name].replay))
    torch.cuda.synchronize()
    return {
        # The first replay also uploads the graph.
        name: statistics.median(s.elapsed_time(e) for s, e in pairs[1:]) / 1e3 / calls[name]
        for name, pairs in events.items()
    }


def step_seconds(
    steps: Mapping[str, Callable[[], object]], budget: float, device: torch.device
) -> dict[str, float]:
    """For whole training steps, which run without graphs, so that a slow host shows.

    Each turn times two steps after an untimed one, which lets the host get ahead if it can.
    """
    if device.type == "cpu":
        return host_seconds(steps, budget)

    def turn(name: str) -> float:
        steps[name]()
        start, end = _timed(lambda: [steps[name]() is None for _ in range(2)])
        end.synchronize()
        return float(start.elapsed_time(end)) / 2e3

    seconds: dict[str, list[float]] = {name: [] for name in steps}
    with torch.cuda.device(device):
        for name in _turns(list(steps), _rounds(budget, 3 * sum(map(turn, steps)))):
            seconds[name].append(turn(name))
    return {name: statistics.median(times) for name, times in seconds.items()}


def flush_cache(device: torch.device) -> None:
    _flush_buffer(device).sum()  # By reading: written lines would cost the next kernel.


def host_seconds(
    contenders: Mapping[str, Callable[[], object]], budget: float, calls: int = 1
) -> dict[str, float]:
    """Median wall-clock time per call, not waiting for the GPU."""

    def turn(name: str) -> float:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            contenders[name]()
        return time.perf_counter() - start

    for call in contenders.values():  # The first call loads code and sets up libraries.
        call()
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for name in _turns(list(contenders), _rounds(budget, sum(map(turn, contenders)))):
        seconds[name].append(turn(name) / calls)
    return {name: statistics.median(times) for name, times in seconds.items()}


def _rounds(budget: float, round_seconds: float) -> int:
    return min(max(round(budget / round_seconds), _MIN_ROUNDS), _MAX_ROUNDS)


def _turns(names: list[str], rounds: int) -> Iterator[str]:
    """Each round starts with another contender, since clocks drift as the card warms."""
    for index in range(rounds):
        first = index % len(names)
        yield from names[first:] + names[:first]


def _timed(launch: Callable[[], object]) -> tuple[torch.cuda.Event, torch.cuda.Event]:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    launch()
    end.record()
    return start, end


def _capture(
    call: Contender, copies: Sequence[Inputs], pool: "torch.cuda._POOL_HANDLE"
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
