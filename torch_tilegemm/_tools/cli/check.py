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
from ..._ops.plans import Tile, tiles
from .. import check
from ..check.choices import Pick
from ..check.draw import ANY_TILE
from ..check.verify import reproduction
from . import _options

# What is tried beside the tiles, and how many cases one call counts for: some compile a kernel.
OTHER_SUBJECTS = {
    **dict.fromkeys(["planner", "grouped", "block-scales", "4-bit"], 1),
    **dict.fromkeys(["programs", "sums", "4-bit-programs", "blocks"], 10),
}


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
        help=f"names, patterns or families; also {', '.join(OTHER_SUBJECTS)}",
    )
    add("--small", action="store_true", help="no large products, and the reference on the CPU")


def run(args: argparse.Namespace) -> int:
    device = _options.device(args)
    seed = random.randrange(10**6) if args.seed is None else args.seed
    subjects = _subjects(tiles(device, decoding=True), args.tiles)
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU, on ATen"
    print(f"Checking on {where}, with --seed {seed}", flush=True)
    large = device.type == "cuda" and not args.small

    passed = failed = 0
    for name, tile in tqdm(subjects.items(), desc="checking", unit="tile", disable=None):
        pick = random.Random(f"{seed} {name}").choice
        for _ in range(0, args.cases, OTHER_SUBJECTS.get(name, 1)):
            case = dataclasses.replace(_draw(name, tile, pick, device, large), on_host=args.small)
            try:
                check.verify(case, device)
            except check.Mismatch as mismatch:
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


def _draw(
    name: str, tile: Tile, pick: Pick, device: torch.device, large: bool
) -> check.Case | check.BlockCase:
    match name:
        case "grouped":
            return check.draw_grouped_case(pick, large)
        case "block-scales":
            return check.draw_scaled_case(pick, tiles(device), device, large)
        case "programs":
            return check.draw_program_case(pick, tiles(device), device, large)
        case "sums":
            return check.draw_sum_case(pick, tiles(device, decoding=True), device, large)
        case "4-bit-programs":
            return check.draw_four_bit_program_case(pick, tiles(device, True), device, large)
        case "blocks":
            return check.draw_block_case(pick, large)
    if name == "4-bit" or tile.decodes:
        return check.draw_four_bit_case(pick, tile, device, large)
    return check.draw_case(pick, tile, device, large)


def _subjects(built: Sequence[Tile], patterns: Sequence[str]) -> dict[str, Tile]:
    everything = {tile.name: tile for tile in built}
    everything |= dict.fromkeys(OTHER_SUBJECTS, ANY_TILE)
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
