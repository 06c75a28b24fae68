"""Looks hard for a wrong answer on this machine's GPU. `make stress` runs it.

random      at least 100,000 cases of `check`, over every tile
repeats     10,000 runs of each tile's split and clustered plans beside a busy stream, bit for bit
sanitizers  compute-sanitizer's four tools on every tile
"""

import argparse
import functools
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

import torch_tilegemm
from torch_tilegemm import Tile
from torch_tilegemm._tools.cli.check import OTHER_SUBJECTS

CHECK = [sys.executable, "-m", "torch_tilegemm", "check"]
TILES = torch_tilegemm.tiles(decoding=True)
UNFORCED = list(OTHER_SUBJECTS)
ONLY_OURS = ["--kernel-name", "kns=tilegemm"]
REPORTING = ["--error-exitcode", "1", "--print-limit", "12", "--show-backtrace", "no"]
SANITIZERS = {
    "racecheck": ONLY_OURS,  # The slowest goes first.
    "memcheck": ONLY_OURS,
    "synccheck": ONLY_OURS,
    "initcheck": [],  # It must see every kernel's writes.
}
# initcheck does not see what TMA stores, so it must not look at whoever reads that.
BLIND_TO_TMA = [
    *("--check-api-memory-access", "no"),
    *("--kernel-name-exclude", "kns=ReduceKernel", "--kernel-name-exclude", "kns=MirrorKernel"),
]
# Blocks cooperate on a split through scratch. In a cluster they also share loads, and add up a
# split in each other's shared memory.
COOPERATION = {
    "wgmma": [
        "split=4",
        "split=1/cluster=2x1x1",
        "split=3/cluster=2x2x1",
        "split=4/cluster=1x1x4",
        "split=2/cluster=1x2x2",
    ],
}
CALLS_PER_GRAPH = 100
HANG_SECONDS = 20


class Outcome(NamedTuple):
    passed: int
    clean: bool


def run_check(command: Sequence[str], timeout: float, **variables: str) -> Outcome:
    try:
        process = subprocess.run(
            command,
            env=os.environ | {"OMP_NUM_THREADS": "1"} | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=timeout,
            check=False,
        )
        output, clean = process.stdout, process.returncode == 0
    except subprocess.TimeoutExpired as expired:
        output, clean = b"It ran out of time.\n" + (expired.stdout or b""), False
    if not clean:
        print(
            f"FAILED: {shlex.join(command)}\n{output[:4000].decode(errors='replace')}", flush=True
        )
    passed = re.search(rb"^(\d+) passed", output, re.MULTILINE)
    return Outcome(int(passed[1]) if passed else 0, clean)


def summarise(name: str, outcomes: Sequence[Outcome]) -> bool:
    passed, failed = sum(each.passed for each in outcomes), sum(not each.clean for each in outcomes)
    verdict = f"{failed} of {len(outcomes)} processes FAILED" if failed else "none wrong"
    print(f"{name}: {passed:,} cases over {len(TILES)} tiles, {verdict}")
    return not failed


def subjects() -> list[str]:
    return [*(tile.name for tile in TILES), *UNFORCED]


def random_cases(args: argparse.Namespace) -> bool:
    each = math.ceil(args.cases / args.jobs / len(subjects()))
    seeds = range(args.seed, args.seed + args.jobs)
    commands = [[*CHECK, f"--cases={each}", f"--seed={seed}"] for seed in seeds]
    with ThreadPoolExecutor(args.jobs) as pool:
        outcomes = list(pool.map(functools.partial(run_check, timeout=args.timeout), commands))
    return summarise("random", outcomes)


def sanitizers(args: argparse.Namespace) -> bool:
    program = shutil.which("compute-sanitizer")
    if program is None:
        print("sanitizers: FAILED: compute-sanitizer is not on PATH")
        return False
    # A case that a decoding tile can't take goes to the planner's choice.
    portable = [tile.name for tile in TILES if tile.family != "wgmma" and not tile.decodes]
    others = [name for name in subjects() if name not in portable]
    may_use_tma = others if others != UNFORCED else []
    count = math.ceil(args.jobs / len(SANITIZERS) / 2)
    shares = [names[first::count] for names in (others, portable) for first in range(count)]

    def run(tool: str, share: list[str]) -> Outcome:
        options = [*SANITIZERS[tool], *REPORTING]
        cases = ["--small", f"--cases={args.sanitized_cases}", f"--seed={args.seed}"]
        if tool == "initcheck" and share[0] in may_use_tma:
            options += BLIND_TO_TMA
        if tool == "initcheck":  # A program's kernel may read what TMA stored, under any plan.
            share = [name for name in share if OTHER_SUBJECTS.get(name, 1) == 1] or ["planner"]
        if tool == "racecheck":  # It makes cuBLAS fault, which a fused block may turn to.
            share = [name for name in share if name != "blocks"] or ["planner"]
        command = [program, "--tool", tool, *options, *CHECK, *cases, f"--tiles={','.join(share)}"]
        # Each tensor is then an allocation of its own, whose bounds the tools know.
        return run_check(command, args.timeout, PYTORCH_NO_CUDA_MEMORY_CACHING="1")

    with ThreadPoolExecutor(args.jobs) as pool:
        runs = {
            tool: pool.map(functools.partial(run, tool), filter(None, shares))
            for tool in SANITIZERS
        }
        verdicts = [summarise(tool, list(outcomes)) for tool, outcomes in runs.items()]
    return all(verdicts)


def repeats(args: argparse.Namespace) -> bool:
    calls = [call for tile in TILES for call in cooperating_calls(tile)]
    load = load_on_another_stream()
    unstable = [call["tile"] for call in calls if not is_repeatable(call, args.repeats, load)]
    clustered = sum("cluster" in call["tile"] for call in calls)
    verdict = f"FAILED: {', '.join(unstable)} differed" if unstable else "all bit-identical"
    print(f"repeats: {len(calls)} plans ({clustered} clustered), {args.repeats:,} each, {verdict}")
    return not unstable


def cooperating_calls(tile: Tile) -> Iterator[dict[str, Any]]:
    """Ragged, with whole and partial clusters, and few enough steps along K to be quick."""
    if tile.family == "small":  # Its blocks never cooperate.
        return
    m, n, k = 5 * tile.block_m - 8, 3 * tile.block_n + 8, 12 * tile.block_k
    a, b = (torch.randn(rows, k, device="cuda").mul(4).to(tile.dtypes[0]) for rows in (m, n))
    weight = torch_tilegemm.quantize_weight(b) if tile.decodes else b
    operands: dict[str, Any] = {"a": a, "b": weight.T}
    if "tf32" in tile.name:
        operands["precision"] = "tf32"
    for choices in COOPERATION.get(tile.family, ["split=4"]):
        call: dict[str, Any] = operands | {"tile": f"{tile.name}/{choices}"}
        try:
            torch_tilegemm.explain(**call)
        except RuntimeError as refusal:  # Such as a tile too narrow for a cluster.
            print(f"repeats: left out, as {str(refusal).splitlines()[0]}")
        else:
            yield call


def load_on_another_stream() -> Callable[[], None]:
    """A function that keeps some of the multiprocessors busy, for as long as it is called."""
    stream = torch.cuda.Stream()
    x = torch.randn(2048, 2048, dtype=torch.bfloat16, device="cuda")

    def top_up() -> None:
        if stream.query():
            with torch.cuda.stream(stream):
                for rows in (256, 1024, 512):
                    torch.mm(x[:rows], x)

    return top_up


def is_repeatable(call: dict[str, Any], count: int, load: Callable[[], None]) -> bool:
    first = torch_tilegemm.gemm(**call).view(torch.uint8)
    differs = torch.zeros((), dtype=torch.bool, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = [torch_tilegemm.gemm(**call) for _ in range(CALLS_PER_GRAPH)]
        differs |= (torch.stack(results).view(torch.uint8) != first).any()
        torch._foreach_zero_(results)  # Or a replay that wrote nothing would pass.

    for _ in range(math.ceil(count / CALLS_PER_GRAPH)):
        load()
        graph.replay()
        done, deadline = torch.cuda.current_stream().record_event(), time.monotonic() + HANG_SECONDS
        while not done.query():
            load()
            if time.monotonic() > deadline:
                print(f"repeats: FAILED: {call['tile']} hangs", flush=True)
                os._exit(1)  # An orderly exit would wait for the GPU.
    return not differs.item()


def main() -> int:
    stages = {"random": random_cases, "repeats": repeats, "sanitizers": sanitizers}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--only", choices=list(stages), action="append")
    add("--cases", type=int, default=100_000, help="random cases in all (%(default)s)")
    add("--repeats", type=int, default=10_000, help="of each plan (%(default)s)")
    add("--sanitized-cases", type=int, default=3, help="for each tile and tool (%(default)s)")
    add("--seed", type=int, default=0)
    add("--jobs", type=int, default=min(16, len(os.sched_getaffinity(0))), help="processes at once")
    add("--timeout", type=float, default=1800, help="seconds for each process (%(default)s)")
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
