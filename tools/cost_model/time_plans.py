"""Times many plans for each shape, on a GPU, and writes what fit.py fits the cost model to."""

import argparse
import collections
import contextlib
import dataclasses
import itertools
import json
import random
import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from torch_tilegemm._measure import graphs
from torch_tilegemm._measure.compound import workload_of
from torch_tilegemm._measure.shape import Shape
from torch_tilegemm._measure.workload import Expression, Inputs
from torch_tilegemm._ops.plans import Plan, candidates, tiles
from torch_tilegemm._tools.bench import shapes

GPU = torch.device("cuda", 0)
EVENT_MICROSECONDS = 2.5  # What an event adds to a graph, on an H100.
SHORT_TURN_MICROSECONDS, FEW_CALLS = 150, 8
INPUT_BYTES = 1 << 30


class Campaign(NamedTuple):
    shapes: Sequence[str]
    families: Collection[str] = ("wgmma", "mma", "decoding", "unaligned", "fma", "small")
    precision: str | None = None
    laps: int = 1  # More for a warm card and less noise.
    stride: int = 1  # Among its shapes.
    turn_microseconds: int = SHORT_TURN_MICROSECONDS
    slack: float = 3  # How many times the best prediction a plan may have, and still be timed.


def _listed(name: str) -> str:
    return str(Path(__file__).with_name(name))


# Together they put every constant to the test.
CAMPAIGNS = {
    "all": Campaign(["all", "random", _listed("shapes.csv")]),
    "warm": Campaign(["large", "medium", "skinny", "fused", "float8"], laps=3),
    "sustained": Campaign([_listed("sustained.csv")], turn_microseconds=250_000, slack=1.2),
    "compound": Campaign([_listed("compound.csv")]),
    "quantized": Campaign([_listed("quantized.csv")], precision="float8"),
    "portable": Campaign(
        ["large", "medium", _listed("shapes.csv")], families=("mma", "fma"), stride=3
    ),
}


def every_plan(
    arguments: Mapping[str, Any], families: Collection[str], device: torch.device
) -> list[Plan]:
    """Also of the tiles that the planner gives up on early."""
    plans = []
    for tile in tiles(device, decoding=True):
        if tile.family in families and (
            arguments.get("precision") != "tf32" or "tf32" in tile.name
        ):
            with contextlib.suppress(RuntimeError):  # It is for another type.
                plans += candidates(**arguments, tile=tile.name)
    return sorted(plans, key=lambda plan: plan.predicted_microseconds)


def sample(plans: Sequence[Plan], count: int, slack: float) -> list[Plan]:
    """Mostly the predicted best, but every tile: the fit must learn where the model is wrong."""
    longest = slack * plans[0].predicted_microseconds
    plausible = [plan for plan in plans if plan.predicted_microseconds < longest]
    seen: collections.Counter[tuple[str | None, bool]] = collections.Counter()
    generator, urgency = random.Random(0), {}
    for rank, plan in enumerate(plausible):
        kind = plan.tile, plan.copies_a or plan.copies_b
        urgency[plan] = min(rank, 5 + 15 * seen[kind] + rank / 30, 1000 * generator.random() + 5)
        seen[kind] += 1
    return sorted(plausible, key=urgency.__getitem__)[:count]


def microseconds(
    contenders: Mapping[str, Expression], inputs: Iterator[Inputs], calls: int
) -> dict[str, float]:
    """From one graph for all the contenders, since making a graph takes longer than running it."""
    events = {
        name: [torch.cuda.Event(enable_timing=True, external=True) for _ in range(2)]
        for name in contenders
    }
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    for index, (name, call) in enumerate(contenders.items()):
        # These bring the kernel's code into the caches. A graph's first kernels also run slowly.
        for _ in range(1 if index else 3 * calls):
            call(**next(inputs))
        events[name][0].record()
        for _ in range(calls):
            call(**next(inputs))
        events[name][1].record()
    graph.capture_end()

    for _ in range(2 if calls <= FEW_CALLS else 1):  # The first replay uploads the graph.
        graphs.flush_cache(GPU)
        graph.replay()
    torch.cuda.synchronize()
    return {
        name: (1000 * start.elapsed_time(end) - EVENT_MICROSECONDS) / calls
        for name, (start, end) in events.items()
    }


def time_shape(shape: Shape, most: int, campaign: Campaign) -> dict[str, float]:
    workload = workload_of(shape, GPU, precision=campaign.precision)
    with graphs.timing_stream(GPU):
        (inputs,) = workload.make_inputs(1)
        plans = every_plan(workload.gemm_arguments(inputs), campaign.families, GPU)
        if not plans:
            return {}
        estimate = plans[0].predicted_microseconds
        turn = max(estimate, campaign.turn_microseconds)
        plans = sample(plans, min(most, max(12, round(15_000 / turn))), campaign.slack)
        contenders = [(plan.plan, workload.ours(plan.plan)) for plan in plans]
        random.shuffle(contenders)
        shortest_call = SHORT_TURN_MICROSECONDS / FEW_CALLS
        calls = max(2, round(campaign.turn_microseconds / max(estimate, shortest_call)))
        fitting = max(2, INPUT_BYTES // workload.input_bytes)
        copies = itertools.cycle(workload.make_inputs(min(fitting, len(contenders) * (calls + 1))))
        # In both orders, since the clocks drift.
        ways = (1, -1) * campaign.laps
        runs = [microseconds(dict(contenders[::way]), copies, calls) for way in ways]
    return {name: round(statistics.median(run[name] for run in runs), 3) for name in runs[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--campaigns", nargs="+", choices=CAMPAIGNS, default=[*CAMPAIGNS])
    parser.add_argument("--plans", type=int, default=70, help="for each shape (%(default)s)")
    parser.add_argument("--output", type=Path, required=True, help="a line of JSON for each shape")
    args = parser.parse_args()
    with args.output.open("w") as file:
        for name in args.campaigns:
            campaign = CAMPAIGNS[name]
            for shape in tqdm(
                shapes.resolve(campaign.shapes, {})[:: campaign.stride], name, disable=None
            ):
                row = {"shape": dataclasses.asdict(shape), "precision": campaign.precision}
                times = time_shape(shape, args.plans, campaign)
                print(json.dumps({**row, "plans": times}), file=file, flush=True)


if __name__ == "__main__":
    main()
