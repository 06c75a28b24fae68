"""Validate a spec and list its tiles."""

from __future__ import annotations

import argparse
import sys

from ..._spec import Spec, SpecError, Tile, load

_HEADINGS = "tile", "family", "block", "stages", "threads", "shared", "types", "architectures"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", help="the spec (default: the package's own)")
    parser.add_argument(
        "--arch", action="append", help="list only this architecture's tiles; may be repeated"
    )


def run(args: argparse.Namespace) -> int:
    try:
        spec = load(args.file)
        tiles = spec.select(args.arch or spec.architectures).tiles
    except SpecError as error:
        print(error, file=sys.stderr)
        return 1
    rows = [_HEADINGS, *(_row(spec, tile) for tile in tiles)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    print(f"\nThe spec is valid. Tiles listed: {len(tiles)}.")
    return 0


def _row(spec: Spec, tile: Tile) -> tuple[str, ...]:
    return (
        tile.name,
        tile.family,
        "x".join(map(str, tile.block)),
        str(tile.stages),
        str(tile.threads),
        f"{tile.shared_bytes / 1024:.1f} KiB",
        " ".join(tile.types) + ("" if tile.math == "native" else f" ({tile.math})"),
        _architectures(spec, tile),
    )


def _architectures(spec: Spec, tile: Tile) -> str:
    """Lists them, with a pattern in place of all of a vendor's."""
    words = []
    for prefix in "sm_", "gfx":
        mine = [name for name in tile.architectures if name.startswith(prefix)]
        known = [name for name in spec.architectures if name.startswith(prefix)]
        words += [prefix + "*"] if mine == known and len(mine) > 1 else mine
    return " ".join(words)
