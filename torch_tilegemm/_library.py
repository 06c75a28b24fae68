"""Finds the binding and the kernels that fit this torch and GPU, and rebuilds those that don't.

It looks in TILEGEMM_LIBRARIES, then in the installed package, then in the cache. Nothing here
initialises CUDA before the first product on a GPU.
"""

import functools
import os
import shlex
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ._build import Binding, BuildError, Kernels, Library, build, request, store, targets
from ._build.driver import say
from ._build.recipes import DEFAULT_SPEC, digest
from ._paths import CSRC, INSTALLED_LIBRARIES
from ._tuning import TuningFile
from ._version import NEWEST_TESTED_TORCH, __version__

_COMMANDS_THAT_MULTIPLY = {"bench", "check", "tune"}
_CHANGES = {
    "sources": "from other sources",
    "hip": "for another HIP runtime",
    "spec": "from another spec",
    "selection": "of other tiles",
    "sample": "of a sample of the tiles",
    "flags": "with other compiler flags",
}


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
    if doubt := untested_torch():
        warnings.warn(doubt, stacklevel=2)
    try:
        library = _obtain(Binding())
    except BuildError as error:
        raise ImportError(str(error)) from None
    try:
        torch.ops.load_library(str(library.path))
    except OSError as error:
        raise ImportError(
            f"{library.path} does not load: {error.__cause__ or error}\n"
            "Delete that file, and the next import rebuilds it."
        ) from None
    return library


def untested_torch() -> str | None:
    """What to tell the user of a torch that is newer than any tested."""
    release = tuple(map(int, torch.__version__.split(".")[:2]))
    if release <= NEWEST_TESTED_TORCH:
        return None
    newest = ".".join(map(str, NEWEST_TESTED_TORCH))
    return (
        f"torch_tilegemm {__version__} is tested with torch up to {newest}, and this is "
        f"{torch.__version__}. `python -m torch_tilegemm check` shows whether all is well."
    )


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


def kernel_recipe(*architectures: str) -> Kernels:
    """The spec and tiles that the environment names, or else those chosen at the install."""
    installed = next(store.libraries(INSTALLED_LIBRARIES, Kernels.kind), None)
    spec, selection = request.spec_from_environment(), request.selection_from_environment()
    if spec or selection or not installed:
        return Kernels(architectures, spec or DEFAULT_SPEC, selection)
    copy = INSTALLED_LIBRARIES / request.SPEC_COPY
    spec = copy if copy.exists() else DEFAULT_SPEC
    return Kernels(architectures, spec, installed.selection, installed.sample, installed.flags)


def find(recipe: Binding | Kernels) -> Library | None:
    """The library that would be loaded, if that needs no build."""
    # Those that the user points at are trusted, as far as they can run at all.
    wanted = {k: v for k, v in recipe.identity().items() if k in ("torch", "architectures")}
    folders = filter(None, os.environ.get("TILEGEMM_LIBRARIES", "").split(os.pathsep))
    pinned = _first_fit([Path(folder).absolute() for folder in folders], recipe.kind, wanted)
    return pinned or find_current(recipe)


def find_current(recipe: Binding | Kernels) -> Library | None:
    """An installed or cached library that was built from today's sources."""
    return _first_fit([INSTALLED_LIBRARIES, store.cache_folder()], recipe.kind, recipe.identity())


def _first_fit(folders: list[Path], kind: str, wanted: dict[str, Any]) -> Library | None:
    candidates = (library for folder in folders for library in store.libraries(folder, kind))
    return next((it for it in candidates if not any(_differences(it, wanted))), None)


def why_not_installed(recipe: Binding | Kernels) -> str:
    installed = next(store.libraries(INSTALLED_LIBRARIES, recipe.kind), None)
    if installed is None:
        return f"the package holds no build of {recipe}"
    differences = " and ".join(_differences(installed, recipe.identity()))
    return f"the package's build of the {recipe.kind} is {differences}"


def rebuilding_is_on() -> bool:
    return os.environ.get("TILEGEMM_REBUILD", "").lower() not in {"0", "off", "no", "false"}


def build_command(recipe: Binding | Kernels) -> str:
    command = f"{shlex.quote(sys.executable)} -m torch_tilegemm build --only {recipe.kind}"
    if isinstance(recipe, Kernels):
        command += f" --architectures {','.join(recipe.architectures)}"
    return command


def _differences(library: Library, wanted: dict[str, Any]) -> Iterator[str]:
    if library.needs_newer_driver():
        yield f"for CUDA {library.cuda}, which is too new for the driver"
    for key, value in wanted.items():
        built = getattr(library, key)
        if key == "architectures":
            if not set(value) <= set(built):
                yield f"for {', '.join(built)}, not {', '.join(value)}"
        elif built != value:
            yield f"for torch {built}, not {value}" if key == "torch" else _CHANGES[key]


def _obtain(recipe: Binding | Kernels) -> Library:
    if library := find(recipe):
        return library
    if isinstance(recipe, Kernels):
        recipe = recipe.supported()
    reason = why_not_installed(recipe)
    if not rebuilding_is_on():
        raise BuildError(
            f"torch_tilegemm: {reason}, and TILEGEMM_REBUILD turns rebuilding off. Run:\n"
            f"    {build_command(recipe)}"
        )
    say(f"{reason}. It is built now, once; TILEGEMM_REBUILD=0 would forbid that.")
    try:
        return build(recipe)
    except BuildError as error:
        raise BuildError(f"torch_tilegemm: {reason}, and {error}") from None
