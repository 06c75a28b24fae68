"""Times shapes, fused blocks or whole models beside stock PyTorch."""

import argparse
import importlib.util
import sys
from pathlib import Path

import torch

from ..._measure.compound import workload_of
from ..bench import blocks, contenders, measure, models, report
from ..bench.model_jobs import JOBS
from . import _options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        f"SHAPES may instead be the suite `blocks`, or any of {blocks.FORMS}. "
        f"Or it is `models`, followed by any of {', '.join(JOBS)}."
    )
    _options.add_shapes(parser, "*")
    _options.add_device(parser)
    add = parser.add_argument
    add("--tile", help="force a tile, or a plan as `explain` prints it")
    add("--batch-invariant", action="store_true")
    add("--seconds", type=_options.seconds, default=0.06, help="of timing per shape (%(default)s)")
    add("--sustained", action="store_true", help="turns of a second each, at the power limit")
    add("--max-autotune", action="store_true", help="also time torch.compile's best; slow")
    add("--host", action="store_true", help="time what a call costs the host, beside torch.mm")
    add("--profile", action="store_true", help="for blocks and models: list the kernels' times")
    add("--contenders", help=f"for models: some of {','.join(contenders.CONTENDERS)}")
    add("--json", type=Path, metavar="FILE")
    add("--plot", type=Path, metavar="FILE", help="a .png, .svg or .pdf; needs matplotlib")


def run(args: argparse.Namespace) -> int:
    device = _options.device(args)
    if args.shapes[:1] == ["models"]:
        return _run_models(args, device)
    if args.contenders:
        raise ValueError("--contenders is for `bench models`")
    if any(map(blocks.is_named_by, args.shapes)):
        return _run_blocks(args, device)
    if args.profile:
        raise ValueError("--profile is for blocks, such as mlp:4096x1024x4096, and for models")
    if not args.shapes and not args.host:
        args.shapes = ["all"] if device.type == "cuda" else ["256x256x256"]
    shapes = _options.chosen_shapes(args)
    if args.sustained and device.type != "cuda":
        raise ValueError("--sustained needs a GPU")
    if args.plot and args.plot.suffix.lower() not in {".png", ".svg", ".pdf"}:
        raise ValueError(f"--plot is '{args.plot}', but must end in .png, .svg or .pdf")
    if args.plot and not importlib.util.find_spec("matplotlib"):
        raise ValueError(f"--plot needs matplotlib: {sys.executable} -m pip install matplotlib")

    machine = _introduce(device, "A ratio above 1 means faster than stock.")
    labels = [f"{shape.name} {shape}".strip() for shape in shapes]
    table, results = report.Table(labels), []
    for label, shape in zip(labels, shapes, strict=True):
        options = {"precision": args.precision, "batch_invariant": args.batch_invariant}
        workload = workload_of(shape, device, **options)
        settings = args.seconds, args.tile, args.max_autotune, args.sustained
        results.append(measure.measure(workload, *settings))
        table.print(label, results[-1])
    if len(results) > 1:
        report.print_summary(results)

    host = measure.host_overhead(device) if args.host else {}
    for name, times in host.items():
        print(f"host time, {name}:", ", ".join(f"{k} {v * 1e6:.1f} us" for k, v in times.items()))
    if args.json:
        report.write_json(args.json, machine, results, host)
    if args.plot:
        report.plot(args.plot, machine, results)
    if failures := sum(bool(result.error) for result in results):
        print(f"error: {failures} of {len(results)} shapes failed", file=sys.stderr)
    return int(failures > 0)


def _run_blocks(args: argparse.Namespace, device: torch.device) -> int:
    _refuse_options_of_shapes(args, "blocks")
    cases = blocks.resolve(args.shapes, args.dtype, args.precision)
    machine = _introduce(device, "Forward and backward. The floor is stock's bare products.")
    results = blocks.run(cases, device, args.seconds, args.profile)
    if args.json:
        report.write_rows_json(args.json, machine, blocks=results)
    return int(any("failure" in result for result in results))


def _run_models(args: argparse.Namespace, device: torch.device) -> int:
    _refuse_options_of_shapes(args, "models", "precision")
    jobs, names = models.resolve(args.shapes[1:], args.contenders, device)
    machine = _introduce(device, "Forward and backward. Above 1, ours beats the fastest peer.")
    results = []
    for result in models.run(jobs, names, device, args.seconds, args.profile):
        results.append(result)
        if args.json:  # After each job, so that a run that is cut short keeps what it has.
            report.write_rows_json(args.json, machine, models=results)
    rows = [row for it in results for row in (it, *it.get("contenders", {}).values())]
    return int(any("failure" in it for it in rows) or not any("seconds" in it for it in rows))


def _refuse_options_of_shapes(args: argparse.Namespace, suite: str, *others: str) -> None:
    for option in ("tile", "batch_invariant", "max_autotune", "sustained", "host", "plot", *others):
        if getattr(args, option):
            raise ValueError(f"{suite} take no --{option.replace('_', '-')}")


def _introduce(device: torch.device, remark: str) -> dict[str, str]:
    machine = report.describe_machine(device)
    print(f"{machine['device']}, torch {machine['torch']}. {remark}")
    if device.type == "cpu":
        print("CPU tensors run on plain ATen, so these times say nothing of the kernels.")
    return machine
