"""Runs a call for long enough that the card's clock settles at its power limit, as in training."""

import importlib.util
import itertools
import math
import time
from typing import Any, NamedTuple

import torch

from .timing import Call

_SETTLING_SECONDS, _BATCH_SECONDS = 0.4, 0.02


class Sustained(NamedTuple):
    """Of one call. The last two need NVML: `pip install nvidia-ml-py`."""

    seconds: float
    megahertz: float | None = None
    joules: float | None = None


class _Sample(NamedTuple):
    time: float
    megahertz: float
    joules: float


def sustained(call: Call, call_seconds: float, device: torch.device, seconds: float) -> Sustained:
    """`call_seconds` is an estimate. Two batches are always queued, so the GPU never idles."""
    calls, meter = math.ceil(_BATCH_SECONDS / call_seconds), _Meter.of(device)
    events: list[torch.cuda.Event] = []
    samples, start = [], time.perf_counter() + _SETTLING_SECONDS
    queued = torch.cuda.current_stream().record_event()
    while len(events) < 2 or time.perf_counter() < start + seconds:
        for _ in range(calls):
            call()
        queued, earlier = torch.cuda.Event(enable_timing=True), queued
        queued.record()
        earlier.synchronize()
        if time.perf_counter() > start:
            events.append(queued)
            samples += [meter.read()] if meter else []
    queued.synchronize()
    each = events[0].elapsed_time(events[-1]) / 1e3 / (len(events) - 1) / calls

    # The counter of energy moves about ten times a second, so only its steps tell a time.
    steps = [new for old, new in itertools.pairwise(samples) if new.joules != old.joules]
    if len(steps) < 2:
        return Sustained(each)
    watts = (steps[-1].joules - steps[0].joules) / (steps[-1].time - steps[0].time)
    return Sustained(each, sum(it.megahertz for it in samples) / len(samples), watts * each)


class _Meter(NamedTuple):
    nvml: Any
    card: Any

    @classmethod
    def of(cls, device: torch.device) -> "_Meter | None":
        if torch.version.hip or not importlib.util.find_spec("pynvml"):
            return None
        nvml = importlib.import_module("pynvml")
        try:
            nvml.nvmlInit()
            uuid = torch.cuda.get_device_properties(device).uuid
            meter = cls(nvml, nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}"))
            meter.read()
        except nvml.NVMLError:  # A slice of a card has no counter.
            return None
        return meter

    def read(self) -> _Sample:
        millijoules = self.nvml.nvmlDeviceGetTotalEnergyConsumption(self.card)
        now = time.perf_counter()
        megahertz = self.nvml.nvmlDeviceGetClockInfo(self.card, self.nvml.NVML_CLOCK_SM)
        return _Sample(now, megahertz, millijoules / 1e3)
