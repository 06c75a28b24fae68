"""Benchmark results as a table, as JSON and as a plot."""

import dataclasses
import json
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ..._paths import write_atomically
from .measure import Result

_FORMAT = 1
_HEADINGS = "       us  TFLOP/s   GB/s  stock us  ratio  plan | peer"


def describe_machine(device: torch.device) -> dict[str, str]:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    return {"device": name, "torch": str(torch.__version__)}


class Table:
    """Prints each row as it is measured."""

    def __init__(self, labels: Sequence[str]) -> None:
        self._width = max(map(len, labels), default=0)
        self._suite = ""

    def print(self, label: str, result: Result) -> None:
        if result.shape.suite != self._suite:
            self._suite = result.shape.suite
            print(f"\n{self._suite:{self._width}} {_HEADINGS}")
        if result.error:
            print(f"{label:{self._width}}  FAILED: {result.error}  {result.plan}", flush=True)
            return
        row = (
            f"{label:{self._width}} {result.seconds * 1e6:9.1f} {_teraflops(result):8.1f} "
            f"{_gigabytes(result):6.0f} {result.peers[result.peer] * 1e6:9.1f} "
            f"{result.ratio:6.2f}  {result.plan or '-'} | {result.peer}"
        )
        if result.max_autotune_seconds:
            row += f" | max-autotune {result.max_autotune_seconds * 1e6:.1f} us"
        if (theirs := result.peers.get("bitsandbytes")) and result.peer != "bitsandbytes":
            row += f" | bitsandbytes {theirs * 1e6:.1f} us"
        for name, (_, megahertz, joules) in result.sustained.items():
            row += f" | {name} {megahertz:.0f} MHz, {joules * 1e3:.1f} mJ" if joules else ""
        print(row, flush=True)


def summarise(results: Sequence[Result]) -> dict[str, dict[str, Any]]:
    return {
        suite: {
            "shapes": len(timed),
            "geometric_mean": statistics.geometric_mean(result.ratio for result in timed),
            "worst": min(result.ratio for result in timed),
            "worst_shape": str(min(timed, key=lambda result: result.ratio).shape),
        }
        for suite, timed in _by_suite(results).items()
    }


def print_summary(results: Sequence[Result]) -> None:
    print("\nsuite            shapes  geometric mean  worst")
    for suite, row in summarise(results).items():
        print(
            f"{suite:16} {row['shapes']:6} {row['geometric_mean']:15.3f} {row['worst']:6.2f}"
            f"  {row['worst_shape']}"
        )


def write_json(
    path: Path,
    machine: Mapping[str, str],
    results: Sequence[Result],
    host: Mapping[str, Mapping[str, float]],
) -> None:
    rows = []
    for result in results:
        row = dataclasses.asdict(result.shape) | {"plan": result.plan}
        if result.error:
            row["error"] = result.error
        else:
            row |= {
                "seconds": result.seconds,
                "teraflops": _teraflops(result),
                "gigabytes_per_second": _gigabytes(result),
                "peer_seconds": result.peers,
                "max_autotune_seconds": result.max_autotune_seconds,
                "ratio": result.ratio,
            }
        if result.sustained:
            row["sustained"] = {name: it._asdict() for name, it in result.sustained.items()}
        rows.append(row)
    document = {"format": _FORMAT, **machine, "suites": summarise(results), "host_seconds": host}
    write_atomically(path, json.dumps(document | {"shapes": rows}, indent=1).encode())


def write_rows_json(path: Path, machine: Mapping[str, str], **rows: Sequence[object]) -> None:
    document = {"format": _FORMAT, **machine, **rows}
    write_atomically(path, json.dumps(document, indent=1).encode())


def plot(path: Path, machine: Mapping[str, str], results: Sequence[Result]) -> None:
    """A row per suite, a dot per shape, and a bar at the geometric mean."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import FixedLocator, NullLocator, StrMethodFormatter

    suites = _by_suite(results)
    figure = Figure(figsize=(8, 1.4 + 0.42 * len(suites)), layout="constrained")
    axes = figure.subplots()
    labels = []
    for row, (suite, timed) in enumerate(suites.items()):
        ratios = [result.ratio for result in timed]
        heights = [row + 0.5 * ((index + 0.5) / len(ratios) - 0.5) for index in range(len(ratios))]
        colours = ["#1b7837" if ratio >= 1 else "#c0392b" for ratio in ratios]
        axes.scatter(ratios, heights, s=14, c=colours, alpha=0.75, linewidths=0)
        mean = statistics.geometric_mean(ratios)
        axes.vlines(mean, row - 0.36, row + 0.36, color="black")
        labels.append(f"{suite}  {mean:.2f}x")
    axes.axvline(1, color="grey", linewidth=0.8, zorder=0)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(FixedLocator([0.1, 0.2, 0.5, 0.7, 1, 1.5, 2, 3, 5, 10, 20, 50]))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}x"))
    axes.set_yticks(range(len(labels)), labels, parse_math=False)
    axes.invert_yaxis()
    axes.set_xlabel("Speed over stock PyTorch: a dot per shape, a bar at the geometric mean")
    axes.set_title(f"{machine['device']}, torch {machine['torch']}")
    axes.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)


def _by_suite(results: Sequence[Result]) -> dict[str, list[Result]]:
    suites: dict[str, list[Result]] = {}
    for result in results:
        if not result.error:
            suites.setdefault(result.shape.suite, []).append(result)
    return suites


def _teraflops(result: Result) -> float:
    return result.shape.flops / result.seconds / 1e12


def _gigabytes(result: Result) -> float:
    return result.moved_bytes / result.seconds / 1e9
