"""Times the candidate plans for some shapes, and stores the winners for later runs."""

import argparse
import dataclasses
import json
import sys
from pathlib import Path

from tqdm import tqdm

from ... import _library, _tuning
from ..._measure.compound import workload_of
from ..._paths import write_atomically
from ..bench import measure
from . import _options

_NOISE = 1.01  # A plan must win by more than this to displace the planner's choice, or the vendor.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _options.add_shapes(parser, "+")
    _options.add_device(parser)
    add = parser.add_argument
    add("--plans", type=_options.positive_integer, default=16, help="per shape (%(default)s)")
    add("--seconds", type=_options.seconds, default=0.02, help="of timing per plan (%(default)s)")
    add("--dry-run", action="store_true", help="store nothing")
    add("--json", type=Path, metavar="FILE", help="every plan's predicted and measured time")


def run(args: argparse.Namespace) -> int:
    device = _options.device(args)
    shapes = _options.chosen_shapes(args)
    if device.type != "cuda":
        raise ValueError("tuning needs a GPU: CPU tensors run on plain ATen, which has no plans")
    if grams := sum(shape.gram for shape in shapes):
        print(f"Skipping {grams} Gram matrices: each shares a result with the plain product.")
    distinct = {f"{it}{' grouped' * it.grouped}": it for it in shapes if not it.gram}
    file = _library.tuning_file(device.index)
    if file is None and not args.dry_run:
        raise ValueError("TILEGEMM_TUNING turns tuning results off; unset it, or use --dry-run")

    sweeps, failures = [], 0
    for label, shape in tqdm(distinct.items(), desc="tuning", unit="shape", disable=None):
        try:
            sweep = measure.sweep(
                workload_of(shape, device, precision=args.precision), args.seconds, args.plans
            )
        except RuntimeError as error:
            tqdm.write(f"{label}: FAILED: {str(error).splitlines()[0]}")
            failures += 1
            continue
        sweeps.append(sweep)
        for plan in sweep.wrong_plans:
            tqdm.write(f"{label}: FAILED: the result of {plan} differs from stock PyTorch's")
            failures += 1
        if sweep.plans:
            key, winner = choose(sweep)
            tqdm.write(
                f"{label}: {winner.plan}, {winner.seconds * 1e6:.1f} us: "
                f"{sweep.plans[0][1] / winner.seconds:.2f}x untuned, "
                f"{sweep.peer_seconds / winner.seconds:.2f}x stock"
            )
            if file and not args.dry_run:
                file.add(key, winner)  # At once, so that an interrupted run loses nothing.
    if args.json:
        rows = [dataclasses.asdict(sweep) for sweep in sweeps]
        write_atomically(args.json, json.dumps({"format": 1, "sweeps": rows}).encode())
    if file and sweeps and not args.dry_run:
        print(f"Stored in {file.path}")
    if failures:
        print(f"error: {failures} failures", file=sys.stderr)
    return int(failures > 0)


def choose(sweep: measure.Sweep) -> tuple[str, _tuning.Winner]:
    plan, seconds = min(sweep.plans, key=lambda timed: timed[1])
    if sweep.plans[0][1] <= seconds * _NOISE:
        plan, seconds = sweep.plans[0]
    return plan.key, _tuning.Winner(plan.plan, seconds * _NOISE < sweep.peer_seconds, seconds)
