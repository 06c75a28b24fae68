"""Finished libraries. Each is a shared object with a manifest that says what it was built for."""

import dataclasses
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .._paths import cache, write_atomically
from . import toolchain

_FORMAT = 1
_KEPT_IN_CACHE = 16  # Of each kind.


@dataclass(frozen=True)
class Library:
    path: Path
    kind: str  # "binding" or "kernels"
    size: int
    seconds: float
    sources: str  # A digest of the package's files that went into it.
    torch: str = ""  # The binding's only: kernels outlive a change of torch.
    hip: str = ""  # Unless its HIP runtime changes, which AMD's kernels share with it.
    architectures: tuple[str, ...] = ()
    spec: str = ""  # A digest of the spec file.
    selection: tuple[str, ...] = ()  # The names and patterns that chose the tiles; empty for all.
    sample: bool = False
    flags: tuple[str, ...] = ()
    tiles: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()  # Spills and serialised wgmma, as ptxas reported them.
    cuda: str = ""  # The version of the toolkit, whose runtime is inside NVIDIA's kernels.

    @property
    def manifest(self) -> Path:
        return self.path.with_suffix(".json")

    def needs_newer_driver(self) -> bool:
        """An installer that does not see the user's torch may have built with a later CUDA."""
        driver = toolchain.driver_version() if self.cuda else None
        return driver is not None and driver[0] < int(self.cuda.split(".")[0])

    def save(self, content: bytes) -> None:
        """The manifest goes last, so a library that has one is whole."""
        fields = {"format": _FORMAT, **dataclasses.asdict(self)}
        del fields["path"]
        write_atomically(self.path, content)
        write_atomically(self.manifest, json.dumps(fields, indent=2).encode())

    def remove(self) -> None:
        self.manifest.unlink(missing_ok=True)
        self.path.unlink(missing_ok=True)

    def copy_to(self, folder: Path) -> "Library":
        """Makes this the only library of its kind in `folder`."""
        copy = dataclasses.replace(self, path=folder / self.path.name)
        copy.save(self.path.read_bytes())
        for other in libraries(folder, self.kind):
            if other.path != copy.path:
                other.remove()
        return copy


def read(manifest: Path) -> Library | None:
    """None if the library is missing, damaged or of another format: it then gets rebuilt."""
    try:
        fields = json.loads(manifest.read_bytes())
        if fields.pop("format") != _FORMAT:
            return None
        fields = {key: tuple(v) if isinstance(v, list) else v for key, v in fields.items()}
        library = Library(path=manifest.with_suffix(".so"), **fields)
        return library if library.path.stat().st_size == library.size else None
    except (OSError, ValueError, TypeError, KeyError, AttributeError):
        return None


def libraries(folder: Path, kind: str) -> Iterator[Library]:
    return filter(None, map(read, sorted(folder.glob(f"{kind}-*.json"))))


def cache_folder() -> Path:
    return cache() / "libraries"


def prune_cache(kind: str) -> None:
    """Drops the oldest libraries. A process that has one loaded keeps running."""
    try:
        by_age = sorted(libraries(cache_folder(), kind), key=lambda it: it.path.stat().st_mtime)
    except FileNotFoundError:  # Another build is pruning.
        return
    for library in by_age[:-_KEPT_IN_CACHE]:
        library.remove()
