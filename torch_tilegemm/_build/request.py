"""What the environment asks to be built, and putting that into a folder."""

import contextlib
import os
import re
from pathlib import Path

from .._paths import write_atomically
from . import targets, toolchain
from .driver import build
from .recipes import DEFAULT_SPEC, Binding, Kernels
from .store import Library
from .toolchain import BuildError

SPEC_COPY = "spec.yaml"  # A user's spec, kept beside the kernels so that a rebuild uses it too.


def spec_from_environment() -> Path | None:
    chosen = os.environ.get("TILEGEMM_SPEC")
    return Path(chosen).expanduser().absolute() if chosen else None


def split_names(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\s,;]+", text))


def selection_from_environment() -> tuple[str, ...]:
    return split_names(os.environ.get("TILEGEMM_TILES", ""))


def kernels_from_environment() -> Kernels | None:
    """None if there is no GPU to build for."""
    architectures = tuple(targets.from_environment())
    if not architectures:
        return None
    spec = spec_from_environment() or DEFAULT_SPEC
    return Kernels(architectures, spec, selection_from_environment()).supported()


def missing_requirements() -> list[str]:
    """What an installer must add so that the kernels that the environment asks for can be built."""
    with contextlib.suppress(BuildError):  # The build itself reports a bad list of architectures.
        vendors = set(map(targets.vendor_of, targets.from_environment()))
        if vendors == {"cuda"} and (requirement := toolchain.missing_nvcc_requirement()):
            return [requirement]
    return []


def install(recipe: Binding | Kernels, folder: Path) -> Library:
    """Builds a library, or takes it from the cache, and puts it into `folder`."""
    library = build(recipe).copy_to(folder)
    if isinstance(recipe, Kernels):
        if recipe.spec == DEFAULT_SPEC:
            (folder / SPEC_COPY).unlink(missing_ok=True)
        else:
            write_atomically(folder / SPEC_COPY, recipe.spec.read_bytes())
    return library
