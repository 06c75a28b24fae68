"""Show which thread moves which element of a tile, and count the bank conflicts."""

from __future__ import annotations

import argparse
import re
from pathlib import Path

from ..._spec import Architecture, Spec, load
from ..._spec.distribution import Pattern
from ..._spec.document import parse_document, unknown
from ..._spec.elements import ELEMENTS
from ..._spec.shared import SWIZZLES, VECTOR_BYTES, SharedLayout
from ..._spec.tile import MAX_THREADS, read_pattern
from ..layout import Access, View, describe, draw, views_of

_MOST_ELEMENTS_A_THREAD = 2048  # More than any GPU's registers hold.
_TRIAL_DEFAULTS = {
    "type": "float16",
    "threads": 256,
    "write": "block_raked",
    "read": None,
    "swizzle": "xor",
    "padding": 0,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "tile", help="a tile of the spec, or ROWSxCOLUMNS to try a layout that is in none"
    )
    parser.add_argument("--spec", metavar="FILE", help="default: the package's own")
    parser.add_argument("--arch", help="default: the tile's last architecture")
    parser.add_argument(
        "--operand",
        type=str.lower,
        choices=("a", "b", "a/k", "a/m", "b/k", "b/n"),
        help="only this operand, or only with this axis contiguous",
    )
    parser.add_argument("--thread", type=int, help="list this thread's elements")
    parser.add_argument("--whole", action="store_true", help="print all of the map, not its corner")
    parser.add_argument("--svg", type=Path, metavar="FILE", help="the picture (default: TILE.svg)")
    parser.add_argument("--no-svg", action="store_true", help="write no picture")

    trial = parser.add_argument_group(
        "with ROWSxCOLUMNS",
        "A DISTRIBUTION is a name from the spec, or YAML such as '{rows: [...], columns: [...]}'.",
    )
    trial.add_argument("--type", type=str.lower, choices=ELEMENTS, help="default: float16")
    trial.add_argument("--threads", type=int, help="default: 256")
    trial.add_argument("--write", metavar="DISTRIBUTION", help="default: block_raked")
    trial.add_argument("--read", metavar="DISTRIBUTION")
    trial.add_argument("--swizzle", type=str.lower, choices=SWIZZLES, help="default: xor")
    trial.add_argument("--padding", type=int, metavar="BYTES", help="pad each row; no swizzle")


def run(args: argparse.Namespace) -> int:
    spec = load(args.spec)
    name = args.tile.lower()
    if shape := re.fullmatch(r"([1-9][0-9]{0,5})x([1-9][0-9]{0,5})", name):
        views = [_trial_view(spec, int(shape[1]), int(shape[2]), args)]
        threads = views[0].accesses[0].threads
    else:
        views = _tile_views(spec, name, args)
        threads = spec.tile(name).threads
    architecture = views[0].accesses[0].architecture
    if args.thread is not None and not 0 <= args.thread < threads:
        raise ValueError(f"--thread must be from 0 to {threads - 1}, not {args.thread}")

    title = f"{name} on {architecture.name}: {threads} threads, {architecture.banks} banks"
    print(title, *(describe(view, args.thread, args.whole) for view in views), sep="\n\n")
    if not args.no_svg:
        path = args.svg or Path(f"{name}.svg")
        path.write_text(draw(title, views), encoding="utf-8")
        print(f"\nWrote {path}")
    return 0


def _tile_views(spec: Spec, name: str, args: argparse.Namespace) -> list[View]:
    tile = spec.tile(name)
    for option in _TRIAL_DEFAULTS:
        if getattr(args, option) is not None:
            raise ValueError(f"--{option} goes with ROWSxCOLUMNS; a tile's comes from the spec")
    architecture = spec.architecture(args.arch) if args.arch else tile.hardware[-1]
    if architecture not in tile.hardware:
        raise ValueError(f"{name} is for {', '.join(tile.architectures)}, not {architecture.name}")
    views = views_of(tile, architecture)
    if not views:
        raise ValueError(f"{name} can't be shown: `layout` does not cover {tile.family} tiles")
    chosen = [view for view in views if view.name.startswith(args.operand or "")]
    if not chosen:
        raise ValueError(unknown(f"operand of {name}:", args.operand, [v.name for v in views]))
    return chosen


def _trial_view(spec: Spec, rows: int, columns: int, args: argparse.Namespace) -> View:
    given = {key: value for key in _TRIAL_DEFAULTS if (value := getattr(args, key)) is not None}
    options = argparse.Namespace(**(_TRIAL_DEFAULTS | given))
    if not args.arch:
        raise ValueError(f"ROWSxCOLUMNS needs --arch, one of {', '.join(spec.architectures)}")
    architecture = spec.architecture(args.arch)
    waves, remainder = divmod(options.threads, architecture.wave_size)
    if remainder or not 0 < options.threads <= MAX_THREADS:
        raise ValueError(
            f"--threads must be a multiple of {architecture.wave_size} up to {MAX_THREADS}, "
            f"not {options.threads}"
        )
    layout = _trial_layout(rows, columns, architecture, options, "swizzle" in given)

    accesses = []
    for kind, text in ("write", options.write), ("read", options.read):
        if text is not None:
            value = parse_document(text.encode(), Path(f"--{kind}"))
            inline = value.is_mapping
            pattern = (
                Pattern.read(kind, value) if inline else read_pattern(value, spec.distributions)
            )
            vector = VECTOR_BYTES // layout.element_bytes
            fitted = pattern.fit(
                (rows, columns), waves=waves, lanes=architecture.wave_size, vector=vector
            )
            if (held := fitted.count("register")) > _MOST_ELEMENTS_A_THREAD:
                raise ValueError(f"--{kind} gives each thread {held} elements; use more threads")
            accesses.append(Access(kind, fitted, layout, options.threads, architecture))
    return View("trial", options.type, tuple(accesses))


def _trial_layout(
    rows: int, columns: int, architecture: Architecture, options: argparse.Namespace, swizzled: bool
) -> SharedLayout:
    size = ELEMENTS[options.type].size
    if options.padding < 0 or options.padding % size:
        raise ValueError(f"--padding must be 0 or more, and a multiple of {size} bytes")
    if options.padding and swizzled and options.swizzle != "none":
        raise ValueError("rows are padded or swizzled, not both")
    swizzle = "none" if options.padding else options.swizzle
    layout = SharedLayout(
        rows, columns, size, architecture.banks, swizzle, padding_bytes=options.padding
    )
    if layout.size_bytes > architecture.shared_bytes:
        raise ValueError(
            f"the tile takes {layout.size_bytes} bytes, and {architecture.name} has "
            f"{architecture.shared_bytes} of shared memory"
        )
    return layout
