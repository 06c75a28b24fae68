"""Fits the constants of csrc/plan/cost/constants.h to times from time_plans.py. Needs SciPy."""

import argparse
import collections
import ctypes
import functools
import itertools
import json
import re
import statistics
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from offline import CARDS, COST_MODEL, build_planner, planning_for
from scipy.optimize import least_squares

import torch_tilegemm
from torch_tilegemm._measure.compound import workload_of
from torch_tilegemm._measure.shape import Shape
from torch_tilegemm._ops.plans import candidates

Vector = NDArray[np.float64]

CONSTANTS = COST_MODEL.with_name("constants.h")
CONSTANT = re.compile(r"^constexpr double (k\w+) =\s+([\d.]+);", re.MULTILINE)

# Follows variables that stand in for the model's constants.
PROBE = """
#include <thread>
#define TILEGEMM_FITTING
#define predict_microseconds fitted_microseconds
#include "plan/cost/model.cpp"
#undef predict_microseconds
namespace tilegemm::detail {
static std::vector<Plan> plans;
double predict_microseconds(const Plan& plan, const Device&) { return plans.push_back(plan), 0; }
extern "C" __attribute__((visibility("default")))
int recorded() { return plans.size(); }
extern "C" __attribute__((visibility("default")))
void predict(const double* values, double* times) {
  std::copy_n(values, std::size(constants), constants);
  const Device device = query_device(0);
  const size_t count = plans.size(), share = count / std::thread::hardware_concurrency() + 1;
  std::vector<std::jthread> threads;
  for (size_t first = 0; first < count; first += share) {
    threads.emplace_back([=] {
      for (size_t i = first; i < std::min(first + share, count); ++i)
        times[i] = fitted_microseconds(plans[i], device) / handicap(plans[i]);
    });
  }
}
}
"""


@dataclass
class Timed:
    shape: Shape
    precision: str | None
    plans: list[str]
    microseconds: Vector

    @property
    def scatter(self) -> float:
        """At the power limit the clock wanders, so that equal plans differ by this much."""
        return 0.06 if self.shape.suite == "sustained" else 0

    @functools.cached_property
    def stress(self) -> float:
        """The named suites are shapes that people have, and would be lost among the random ones.

        Long products are where a run's time goes, and most of all those at the power limit. A
        wrong choice of float8 costs accuracy too.
        """
        if self.shape.suite == "sustained":
            return 20
        is_random = self.shape.suite.startswith(("fit", "random")) and not self.precision
        is_long = self.microseconds.min() > 300
        return (1 if is_random else 4) * (2 if is_long else 1)


def read(files: Sequence[Path]) -> list[Timed]:
    """Only the plans that today's spec still has."""
    rows = (json.loads(line) for file in files for line in file.read_text().splitlines())
    built = {tile.name for tile in torch_tilegemm.tiles("cpu", decoding=True)}
    timed = []
    for row in rows:
        times = {name: it for name, it in row["plans"].items() if name.split("/")[0] in built}
        if times:
            shape = Shape(**row["shape"])
            timed.append(Timed(shape, row.get("precision"), [*times], np.array([*times.values()])))
    return timed


def constants_in_source() -> dict[str, float]:
    return {name: float(value) for name, value in CONSTANT.findall(CONSTANTS.read_text())}


def build_probe(folder: Path) -> Path:
    """The planner, around a cost model whose constants can be set."""
    names = [*constants_in_source()]
    variables = f"static double constants[{len(names)}];\n" + "".join(
        f"static double& {name} = constants[{index}];\n" for index, name in enumerate(names)
    )
    source = folder / "probe.cpp"
    source.write_text(f'#include "plan/cost/model.h"\n{variables}{PROBE}')
    return build_planner(folder, source)


def predictor(library: Path, timings: Sequence[Timed]) -> Callable[[Vector], list[Vector]]:
    """Has the library record each timed plan, so that it can predict them all in one call."""
    probe, starts = ctypes.CDLL(str(library)), [0]
    for timed in timings:
        workload = workload_of(timed.shape, torch.device("meta"), precision=timed.precision)
        arguments = workload.gemm_arguments(workload.blank_inputs())
        for plan in timed.plans:
            candidates(**arguments, tile=plan)
            starts.append(probe.recorded())
    ends = np.cumsum([len(timed.plans) for timed in timings])

    def predict(constants: Vector) -> list[Vector]:
        times = np.empty(starts[-1])
        probe.predict(constants.ctypes, times.ctypes)
        # For a Gram matrix, one name stands for the best of several ways to mirror.
        return np.split(np.minimum.reduceat(times, starts[:-1]), ends)[:-1]

    return predict


def untested(predict: Callable[[Vector], list[Vector]]) -> list[str]:
    """The constants on which no prediction depends, so that the fit can't move them."""
    constants = constants_in_source()
    values = np.array([*constants.values()])
    usual = np.concatenate(predict(values))
    return [
        name
        for name, step in zip(constants, np.eye(len(values)), strict=True)
        if np.allclose(np.concatenate(predict(values * (1 + step))), usual, rtol=0.001)
    ]


def fit(
    timings: Sequence[Timed], predict: Callable[[Vector], list[Vector]], start: Vector
) -> Vector:
    """Least squares on logarithms. Plans count most that nearly win, or were ever predicted to."""
    weights = [(timed.microseconds.min() / timed.microseconds) ** 4 for timed in timings]

    def residuals(steps: Vector) -> Vector:
        parts = [0.15 * steps]  # A constant that no plan tests stays where it is.
        predictions = predict(start * np.exp(steps))
        for timed, weight, times in zip(timings, weights, predictions, strict=True):
            error = np.log(times / timed.microseconds)
            parts.append(timed.stress * weight * (error - 0.5 * np.average(error, weights=weight)))
        return np.concatenate(parts)

    found = 0 * start
    for _ in range(3):
        for weight, times in zip(weights, predict(start * np.exp(found)), strict=True):
            np.maximum(weight, (times.min() / times) ** 4, out=weight)
        found = least_squares(residuals, found, loss="soft_l1", f_scale=0.15, max_nfev=12).x
    return np.asarray(start * np.exp(found))


def polish(
    timings: Sequence[Timed], predict: Callable[[Vector], list[Vector]], start: Vector
) -> Vector:
    """Moves one constant at a time, to lose least by the plans that the model would choose."""
    counts = [len(timed.plans) for timed in timings]
    firsts = np.cumsum([0, *counts[:-1]])
    measured = np.log(np.concatenate([timed.microseconds for timed in timings]))
    stresses = np.array([timed.stress for timed in timings])

    def above_least(logarithms: Vector) -> Vector:
        return np.asarray(logarithms - np.repeat(np.minimum.reduceat(logarithms, firsts), counts))

    # Neither a stray time nor the scatter of the others must move the constants.
    scatter = np.repeat([timed.scatter for timed in timings], counts)
    excess = np.clip(above_least(measured) - scatter, 0, 0.5)
    losses = excess * (1 + 8 * excess)  # Bad choices count most.

    def cost(constants: Vector) -> float:
        predicted = np.log(np.concatenate(predict(constants)))
        chances = np.exp(-above_least(predicted) / 0.007)  # A near tie may go either way.
        outcomes = chances * (losses + 0.5 * np.minimum((predicted - measured) ** 2, 0.25))
        expected = np.add.reduceat(outcomes, firsts) / np.add.reduceat(chances, firsts)
        return float(np.dot(stresses, expected) + 0.7 * np.sum(np.log(constants / start) ** 2))

    best, least = start, cost(start)
    for step in (1.4, 1.15, 1.4, 1.05, 1.15, 1.02):
        for index, factor in itertools.product(range(len(start)), (step, 1 / step)):
            trial = best.copy()
            trial[index] *= factor
            if (found := cost(trial)) < least:
                best, least = trial, found
    return best


def report(title: str, timings: Sequence[Timed], predictions: Sequence[Vector]) -> None:
    suites = collections.defaultdict(list)
    for timed, times in zip(timings, predictions, strict=True):
        chosen = timed.microseconds[times.argmin()]
        suites[timed.shape.suite].append(timed.microseconds.min() / chosen)
    print(f"{title}: the speed of the chosen plan over the best that was timed")
    for suite, ratios in suites.items():
        print(f"  {suite:16} {statistics.geometric_mean(ratios):.3f}, at worst {min(ratios):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--write", action="store_true", help="put the constants in the source")
    parser.add_argument("--card", choices=CARDS, default="H100", help="that the times are from")
    args = parser.parse_args()

    start = np.array([*constants_in_source().values()])
    with tempfile.TemporaryDirectory() as folder:
        library = build_probe(Path(folder))
        with planning_for(args.card, library):
            timings = read(args.files)
            predict = predictor(library, timings)
    if names := untested(predict):
        print("No timed plan depends on", ", ".join(names))
    report("before", timings, predict(start))
    constants = polish(timings, predict, fit(timings, predict, start))
    report("after", timings, predict(constants))
    if args.write:
        texts = (np.format_float_positional(it, 3, fractional=False, trim="-") for it in constants)
        CONSTANTS.write_text(
            CONSTANT.sub(
                lambda it: f"constexpr double {it[1]} = {next(texts)};", CONSTANTS.read_text()
            )
        )


if __name__ == "__main__":
    main()
