"""Loads a spec, refusing any tile that can't work, and selects tiles from it."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NoReturn

from .architecture import Architecture
from .distribution import Impossible, Pattern, require
from .document import SpecError, Value, read_document, unknown
from .families import FAMILIES
from .tile import MAX_THREADS, Tile

VERSION = 1

_PACKAGE = Path(__file__).resolve().parent.parent
# An installed package holds its specs; a checkout has them beside it.
DEFAULT_PATH = (_PACKAGE if (_PACKAGE / "specs").is_dir() else _PACKAGE.parent) / "specs/tiles.yaml"

_COMMON_KEYS = ("name", "family", "architectures", "types", "block")


@dataclass(frozen=True)
class Spec:
    path: Path
    architectures: Mapping[str, Architecture]
    distributions: Mapping[str, Pattern]
    tiles: tuple[Tile, ...]

    def _refuse(self, cause: str) -> NoReturn:
        raise SpecError(self.path, None, cause)

    def architecture(self, name: str) -> Architecture:
        found = self.architectures.get(name.lower())
        return found or self._refuse(unknown("architecture", name, self.architectures))

    def tile(self, name: str) -> Tile:
        tiles = {tile.name: tile for tile in self.tiles}
        return tiles.get(name.lower()) or self._refuse(unknown("tile", name, tiles))

    def select(
        self, architectures: Iterable[str], names: Iterable[str] | None = None, sample: bool = False
    ) -> Spec:
        """Narrows the spec to some architectures.

        `names` keeps only the tiles that match a tile name, a family or a pattern such as "mma_*".
        `sample` keeps, for each architecture, the first tile of each kind.
        """
        chosen = {found.name: found for found in map(self.architecture, architectures)}
        tiles = []
        sampled = set()
        for tile in self.tiles if names is None else self._named(names):
            hardware = tuple(a for a in tile.hardware if a.name in chosen)
            if sample:
                kind = tile.kind
                hardware = tuple(a for a in hardware if (a, kind) not in sampled)
                sampled |= {(a, kind) for a in hardware}
            if hardware:
                tiles.append(dataclasses.replace(tile, hardware=hardware))
        return dataclasses.replace(self, architectures=chosen, tiles=tuple(tiles))

    def _named(self, names: Iterable[str]) -> list[Tile]:
        wanted = set()
        for name in map(str.lower, names):
            found = {t.name for t in self.tiles if t.family == name or fnmatchcase(t.name, name)}
            wanted |= found or {self.tile(name).name}
        return [tile for tile in self.tiles if tile.name in wanted]


def load(path: str | os.PathLike[str] | None = None) -> Spec:
    """Reads and validates a spec, by default the package's own. Raises SpecError."""
    root = read_document(DEFAULT_PATH if path is None else Path(path))
    if (version := root["version"].integer(0, 999)) != VERSION:
        root["version"].fail(f"this release reads specs of version {VERSION}, not {version}")
    root.allow_keys(("version", "architectures", "distributions", "tiles"))

    listed = [Architecture.read(key, value) for key, value in root["architectures"].entries()]
    architectures = {architecture.name: architecture for architecture in listed}
    named = root.get("distributions")
    patterns = {
        key.name(): Pattern.read(key.name(), value)
        for key, value in (named.entries() if named else [])
    }

    lines: dict[str, int] = {}
    tiles = []
    for entry in root["tiles"].items():
        name = entry["name"].name()
        if name in lines:
            entry.fail(f"the tile name {name} is repeated; it is first on line {lines[name]}")
        lines[name] = entry.line
        tiles.append(_read_tile(entry, architectures, patterns))
    return Spec(root.path, architectures, patterns, tuple(tiles))


def _read_tile(
    entry: Value, architectures: Mapping[str, Architecture], patterns: Mapping[str, Pattern]
) -> Tile:
    if not entry.get("family"):  # Perhaps misspelt, which makes the better message.
        entry.allow_keys(sorted({*_COMMON_KEYS, *(k for f in FAMILIES.values() for k in f.keys)}))
    family = FAMILIES[entry["family"].choice("family", FAMILIES)]
    entry.allow_keys(_COMMON_KEYS + family.keys)
    name = entry["name"].name()
    kind = f"type for the {family.family} family:"
    types = [item.choice(kind, family.allowed_types) for item in entry["types"].items()]
    if len(set(types)) < len(types):
        entry["types"].fail("a type is repeated")
    m, n, k = entry["block"].integers("mnk")

    try:
        tile = family(
            name=name,
            hardware=_read_hardware(entry["architectures"], architectures),
            types=tuple(types),
            block=(m, n, k),
            **family.read(entry, patterns),
        )
        tile.check()
        _check_limits(tile)
    except Impossible as cause:
        entry.fail(f"the tile {name} can't work: {cause}")
    return tile


def _read_hardware(value: Value, known: Mapping[str, Architecture]) -> tuple[Architecture, ...]:
    names = set()
    for item in value.items():
        pattern = item.matching(r"[a-z0-9_]+\*?", "an architecture, or a prefix and * as in sm_*")
        found = {name for name in known if fnmatchcase(name, pattern)}
        names |= found or item.fail(unknown("architecture", pattern, known))
    return tuple(architecture for name, architecture in known.items() if name in names)


def _check_limits(tile: Tile) -> None:
    threads, shared_bytes = tile.threads, tile.shared_bytes
    require(threads <= MAX_THREADS, f"it has {threads} threads, and a block at most {MAX_THREADS}")
    for architecture in tile.hardware:
        require(
            threads % architecture.wave_size == 0,
            f"its {threads} threads are no whole number of {architecture.name}'s waves of "
            f"{architecture.wave_size}",
        )
        require(
            shared_bytes <= architecture.shared_bytes,
            f"it needs {shared_bytes} bytes of shared memory, and {architecture.name} has "
            f"{architecture.shared_bytes}; use fewer stages or a smaller block",
        )
