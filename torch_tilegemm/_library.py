"""Finds the binding and the kernels that fit this torch and GPU, and rebuilds those that don't.

It looks in TILEGEMM_LIBRARIES, then in the installed package, then in the cache. Nothing here
initialises CUDA before the first product on a GPU.
"""

import functools
import os
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from ._build import Binding, BuildError, Kernels, Library, build, request, store, targets
from ._build.driver import say
from ._build.recipes import DEFAULT_SPEC, digest
from ._paths import CSRC, INSTALLED_LIBRARIES
from ._tuning import TuningFile

_COMMANDS_THAT_MULTIPLY = {"bench", "check", "tune"}


def command_needs_no_ops() -> bool:
    """Whether `python -m torch_tilegemm` is importing the package for a command like `info`.

    Those must work while the binding is stale, and Python imports a package before its __main__.
    """
    if getattr(sys, "argv", [])[:1] != ["-m"]:
        return False
    module = sys.orig_argv[-len(sys.argv)].removeprefix("-m")
    return module == __package__ and _COMMANDS_THAT_MULTIPLY.isdisjoint(sys.argv[1:2])


@functools.cache
def load_binding() -> Library:
    """Registers the ops."""
    library = _obtain(Binding())
    try:
        torch.ops.load_library(str(library.path))
    except OSError as error:
        raise BuildError(
            f"{library.path} does not load: {error.__cause__ or error}\n"
            "Delete that file, and the next import rebuilds it."
        ) from None
    return library


def provide_kernels(device: int) -> None:
    """The binding calls this when a GPU is first used, from any thread."""
    torch.ops.tilegemm._load_backend(str(kernels_for(targets.of_device(device)).path))
    if file := tuning_file(device):
        file.apply(torch.device("cuda", device))


def tuning_file(device: int) -> TuningFile | None:
    kernels = kernels_for(targets.of_device(device))
    properties = torch.cuda.get_device_properties(device)
    # A slice of a card has the card's name, but not its multiprocessors.
    gpu = f"{properties.name}, {properties.multi_processor_count}"
    build_digest = digest(
        kernels.sources, kernels.spec, kernels.selection, kernels.sample, kernels.flags
    )
    return TuningFile.from_environment(gpu, build_digest)


def include_dir() -> Path:
    return CSRC


@functools.cache
def kernels_for(architecture: str) -> Library:
    return _obtain(kernel_recipe(architecture))


def kernel_recipe(architecture: str) -> Kernels:
    """The spec and tiles that the environment names, or else those chosen at the install."""
    installed = next(store.libraries(INSTALLED_LIBRARIES, Kernels.kind), None)
    spec, selection = request.spec_from_environment(), request.selection_from_environment()
    if spec or selection or not installed:
        return Kernels((architecture,), spec or DEFAULT_SPEC, selection)
    copy = INSTALLED_LIBRARIES / request.SPEC_COPY
    spec = copy if copy.exists() else DEFAULT_SPEC
    return Kernels((architecture,), spec, installed.selection, installed.sample, installed.flags)


def find(recipe: Binding | Kernels) -> Library | None:
    """A library that can be used with no build."""
    identity = recipe.identity()
    # Libraries that the user points at are trusted as far as they can be loaded at all.
    essential = {key: identity[key] for key in identity.keys() & {"torch", "architectures"}}
    pinned = filter(None, os.environ.get("TILEGEMM_LIBRARIES", "").split(os.pathsep))
    places = [(Path(folder).absolute(), essential) for folder in pinned]
    for folder, wanted in (
        *places,
        (INSTALLED_LIBRARIES, identity),
        (store.cache_folder(), identity),
    ):
        for library in store.libraries(folder, recipe.kind):
            if not any(_differences(library, wanted)):
                return library
    return None


def why_not_installed(recipe: Binding | Kernels) -> str:
    installed = next(store.libraries(INSTALLED_LIBRARIES, recipe.kind), None)
    if installed is None:
        return f"the package holds no build of {recipe}"
    differences = " and ".join(_differences(installed, recipe.identity()))
    return f"the package's build of the {recipe.kind} is {differences}"


def rebuilding_is_on() -> bool:
    return os.environ.get("TILEGEMM_REBUILD", "").lower() not in {"0", "off", "no", "false"}


def build_command() -> str:
    return f"{shlex.quote(sys.executable)} -m torch_tilegemm build"


def _differences(library: Library, wanted: dict[str, object]) -> Iterator[str]:
    for key, value in wanted.items():
        built = getattr(library, key)
        if key == "architectures":
            assert isinstance(value, tuple)
            if value[0] not in built:
                yield f"for {', '.join(built)}, not {value[0]}"
        elif built != value:
            yield f"for torch {built}, not {value}" if key == "torch" else f"of other {_NOUNS[key]}"


_NOUNS = {
    "sources": "sources",
    "spec": "tile definitions",
    "selection": "tiles",
    "sample": "tiles",
    "flags": "compiler flags",
}


def _obtain(recipe: Binding | Kernels) -> Library:
    if library := find(recipe):
        return library
    if isinstance(recipe, Kernels):
        recipe = recipe.supported()
    reason = why_not_installed(recipe)
    if not rebuilding_is_on():
        raise BuildError(
            f"torch_tilegemm: {reason}, and TILEGEMM_REBUILD turns rebuilding off. Run:\n"
            f"    {build_command()}"
        )
    say(f"{reason}. This takes some minutes, once; TILEGEMM_REBUILD=0 forbids it.")
    try:
        return build(recipe)
    except BuildError as error:
        raise BuildError(f"torch_tilegemm: {reason}, and {error}") from None
