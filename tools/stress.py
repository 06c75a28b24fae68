"""Looks hard for a wrong answer on this machine's GPU. `make stress` runs it.

random      at least 100,000 cases of `check`, over every tile
repeats     10,000 runs of each split and clustered plan beside a busy stream, bit for bit
sanitizers  compute-sanitizer's four tools on every kernel family
"""

import argparse
import math
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

import torch_tilegemm
from torch_tilegemm import Tile

CHECK = [sys.executable, "-m", "torch_tilegemm", "check"]
SANITIZERS = ("memcheck", "racecheck", "initcheck", "synccheck")
CALLS_PER_GRAPH = 50
HANG_SECONDS = 60


def run_checks(
    commands: Sequence[Sequence[str]], jobs: int, environment: Mapping[str, str]
) -> Iterator[tuple[int, bool]]:
    """For each command, how many cases passed, and whether all did."""

    def run(command: Sequence[str]) -> tuple[int, bool]:
        result = subprocess.run(
            command,
            env={**os.environ, "OMP_NUM_THREADS": "1", **environment},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )
        if result.returncode != 0:
            print(" ".join(command), result.stdout[:6000], sep="\n", flush=True)
        passed = re.search(r"^(\d+) passed", result.stdout, re.MULTILINE)
        return int(passed[1]) if passed else 0, result.returncode == 0

    with ThreadPoolExecutor(jobs) as pool:
        yield from pool.map(run, commands)


def random_cases(args: argparse.Namespace) -> bool:
    tiles = len(torch_tilegemm.tiles())
    each = str(math.ceil(args.cases / args.jobs / (tiles + 2)))  # check adds two unforced subjects.
    commands = [[*CHECK, "--cases", each, "--seed", str(args.seed + i)] for i in range(args.jobs)]
    passed, clean = zip(*run_checks(commands, args.jobs, {}), strict=True)
    print(
        f"random: {sum(passed):,} cases right over {tiles} tiles, {clean.count(False)} runs failed"
    )
    return all(clean)


def sanitizers(args: argparse.Namespace) -> bool:
    program = shutil.which("compute-sanitizer")
    if program is None:
        print("sanitizers: FAILED: compute-sanitizer is not on PATH")
        return False
    families = [*dict.fromkeys(tile.family for tile in torch_tilegemm.tiles()), "grouped"]
    check = [*CHECK, "--small", "--cases", str(args.sanitized_cases), "--seed", str(args.seed)]
    commands = [
        [program, "--tool", tool, "--error-exitcode", "1", *check, "--tiles", family]
        for tool in SANITIZERS
        for family in families
    ]
    # Each tensor is then an allocation of its own, whose bounds the tools know.
    results = list(run_checks(commands, args.jobs, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}))
    for index, tool in enumerate(SANITIZERS):
        passed, clean = zip(*results[index * len(families) :][: len(families)], strict=True)
        verdict = "clean" if all(clean) else "FAILED"
        print(f"{tool}: {sum(passed)} cases of {', '.join(families)}: {verdict}")
    return all(clean for _, clean in results)


def repeats(args: argparse.Namespace) -> bool:
    plans = [(tile, plan) for tile in torch_tilegemm.tiles() for plan in _cooperating_plans(tile)]
    unstable = [plan for tile, plan in plans if not _is_repeatable(tile, plan, args.repeats)]
    print(
        f"repeats: {len(plans)} plans, {args.repeats:,} times each; differing: {unstable or 'none'}"
    )
    return not unstable


def _cooperating_plans(tile: Tile) -> list[str]:
    suffixes = [] if tile.family == "small" else ["split=4"]
    if tile.family == "wgmma":
        suffixes += ["split=1/cluster=2x1", "split=3/cluster=1x2"]
    return [f"{tile.name}/{suffix}" for suffix in suffixes]


def _is_repeatable(tile: Tile, plan: str, count: int) -> bool:
    a, b = (torch.randn(rows, 1024, device="cuda").mul(4).to(tile.dtypes[0]) for rows in (600, 520))
    precision = "tf32" if "tf32" in tile.name else None
    first = torch_tilegemm.gemm(a, b.T, precision=precision, tile=plan)
    differs = torch.zeros_like(first, dtype=torch.bool)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(CALLS_PER_GRAPH):
            result = torch_tilegemm.gemm(a, b.T, precision=precision, tile=plan)
            differs |= result != first
            result.zero_()  # The next call gets this memory.

    load, other_stream = (
        torch.randn(2048, 2048, dtype=torch.bfloat16, device="cuda"),
        torch.cuda.Stream(),
    )
    torch.cuda.synchronize()
    for _ in range(math.ceil(count / CALLS_PER_GRAPH)):
        graph.replay()
        done, deadline = torch.cuda.current_stream().record_event(), time.monotonic() + HANG_SECONDS
        while not done.query():  # Meanwhile the other stream holds some multiprocessors.
            if other_stream.query():
                with torch.cuda.stream(other_stream):
                    load[:1024] @ load
            if time.monotonic() > deadline:
                print(f"repeats: FAILED: {plan} hangs", flush=True)
                os._exit(1)  # An orderly exit would wait for the GPU.
    torch.cuda.synchronize()
    return not differs.any()


def main() -> int:
    stages = {"random": random_cases, "repeats": repeats, "sanitizers": sanitizers}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--only", choices=list(stages), action="append")
    add("--cases", type=int, default=100_000, help="random cases in all (%(default)s)")
    add("--repeats", type=int, default=10_000, help="of each plan (%(default)s)")
    add("--sanitized-cases", type=int, default=10, help="for each tile and tool (%(default)s)")
    add("--seed", type=int, default=0)
    add("--jobs", type=int, default=min(12, len(os.sched_getaffinity(0))), help="processes at once")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no GPU here")

    clean = True
    for name in args.only or stages:
        start = time.monotonic()
        clean &= stages[name](args)
        print(f"{name} took {time.monotonic() - start:.0f} s", flush=True)
    return int(not clean)


if __name__ == "__main__":
    sys.exit(main())
