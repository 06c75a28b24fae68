"""Compares every tile with the reference, on random calls."""

import argparse
import dataclasses
import fnmatch
import random
import sys
from collections.abc import Sequence

import torch
from tqdm import tqdm

from ..._build.request import split_names
from ..._plans import Tile, tiles
from ..check import Mismatch, draw_case, draw_grouped_case, draw_program_case, verify
from ..check.draw import ANY_TILE
from ..check.verify import reproduction
from . import _options

_UNFORCED, _GROUPED, _PROGRAMS = "planner", "grouped", "programs"
_CASES_PER_PROGRAM = 10  # A program counts for more, since its kernel must be compiled.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _options.add_device(parser)
    add = parser.add_argument
    add("--cases", type=_options.positive_integer, default=100, help="per tile (%(default)s)")
    add("--seed", type=int, help="default: a new one each time")
    add(
        "--tiles",
        type=split_names,
        default=("*",),
        metavar="LIST",
        help=f"names, patterns or families; also '{_UNFORCED}', '{_GROUPED}' and '{_PROGRAMS}'",
    )
    add("--small", action="store_true", help="no large products, and the reference on the CPU")


def run(args: argparse.Namespace) -> int:
    device = _options.device(args)
    seed = random.randrange(10**6) if args.seed is None else args.seed
    subjects = _subjects(tiles(device), args.tiles)
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU, on ATen"
    print(f"Checking on {where}, with --seed {seed}", flush=True)
    large = device.type == "cuda" and not args.small

    passed = failed = 0
    for name, tile in tqdm(subjects.items(), desc="checking", unit="tile", disable=None):
        pick = random.Random(f"{seed} {name}").choice
        for _ in range(0, args.cases, _CASES_PER_PROGRAM if name == _PROGRAMS else 1):
            if name == _PROGRAMS:
                case = draw_program_case(pick, tiles(device), device, large)
            elif name == _GROUPED:
                case = draw_grouped_case(pick, large)
            else:
                case = draw_case(pick, tile, device, large)
            case = dataclasses.replace(case, on_host=args.small)
            try:
                verify(case, device)
            except Mismatch as mismatch:
                tqdm.write(f"FAILED {name}: {mismatch}")
                failed += 1
                break
            except RuntimeError as error:
                tqdm.write(f"FAILED {name}: {error}\n{reproduction(case, device)}")
                print("error: stopped, as the GPU may be unusable now", file=sys.stderr)
                return 1
            passed += 1
    print(f"{passed} passed, {failed} failed")
    return int(failed > 0)


def _subjects(built: Sequence[Tile], patterns: Sequence[str]) -> dict[str, Tile]:
    everything = {tile.name: tile for tile in built}
    everything |= dict.fromkeys([_UNFORCED, _GROUPED, _PROGRAMS], ANY_TILE)
    chosen: dict[str, Tile] = {}
    for pattern in patterns or ["*"]:
        matches = {
            name: tile
            for name, tile in everything.items()
            if fnmatch.fnmatchcase(name, pattern) or tile.family == pattern
        }
        if not matches:
            raise ValueError(
                f"--tiles has {pattern!r}, which matches none of {', '.join(everything)}"
            )
        chosen |= matches
    return chosen
