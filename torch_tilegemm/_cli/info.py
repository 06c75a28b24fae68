"""Shows versions, GPUs and what was built, and what to do if they don't fit together."""

import argparse
import contextlib
import importlib.metadata
import platform
import re
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from .. import _library, _spec
from .._build import Binding, BuildError, Kernels, Library, store, targets, toolchain
from .._paths import INSTALLED_LIBRARIES, PACKAGE, cache

Row = tuple[str, str]

_PROBLEM = "PROBLEM"
_AMD_STATUS = (
    "The AMD kernels are compiled and emulated, but have never been run or timed on AMD hardware.\n"
    "`python -m torch_tilegemm check` shows whether they are right on yours."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It builds nothing, and exits with 1 if a product could not run."


def run(args: argparse.Namespace) -> int:
    rows = [*_versions(), *_libraries(), *_gpus(), ("AMD", _AMD_STATUS)]
    for label, text in rows:
        print(f"{label:16}{text}".replace("\n", "\n" + " " * 16))
    return int(any(label == _PROBLEM for label, _ in rows))


def _versions() -> Iterator[Row]:
    version = "not installed"
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        version = importlib.metadata.version("torch_tilegemm")
    yield "torch_tilegemm", f"{version}, in {PACKAGE}"
    yield "Python", f"{platform.python_version()}, {platform.platform()}"
    yield "torch", str(torch.__version__)
    yield "C++ compiler", _compiler_version(toolchain.host_compiler)
    if runtime := torch.version.hip or torch.version.cuda:
        vendor = "hip" if torch.version.hip else "cuda"
        yield "back end", f"{vendor.upper()} {runtime}"
        yield "GPU compiler", _compiler_version(lambda: toolchain.toolkit(vendor).compiler)
    else:
        yield "back end", "none: this torch is for the CPU alone"
    rebuilding = "on" if _library.rebuilding_is_on() else "off"
    yield "cache", f"{cache()}; rebuilding is {rebuilding}"


def _compiler_version(locate: Callable[[], str | Path]) -> str:
    try:
        path = locate()
        text = subprocess.run(
            [path, "--version"], capture_output=True, text=True, check=False
        ).stdout
    except (BuildError, OSError):
        return "not found; only a rebuild needs it"
    version = re.search(r"\d+\.\d+\.\d+", text)
    return f"{path} {version[0] if version else ''}"


def _libraries() -> Iterator[Row]:
    yield from _state(Binding(), _library.find(Binding()))
    for library in store.libraries(INSTALLED_LIBRARIES, Kernels.kind):
        yield "installed", f"kernels for {_describe(library)}"


def _gpus() -> Iterator[Row]:
    if not torch.cuda.is_available():
        yield "GPU", "none that this torch can use; CPU tensors run on plain ATen"
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        architecture = targets.of_device(index)
        yield f"GPU {index}", f"{torch.cuda.get_device_name(index)} ({architecture})"
        try:
            recipe = _library.kernel_recipe(architecture).supported()
            library = _library.find(recipe)
        except (BuildError, ValueError, OSError) as error:
            yield _PROBLEM, str(error)
            continue
        yield from _state(recipe, library)
        if _spec.load(recipe.spec).architectures[architecture].flushes_subnormals:
            yield (
                "note",
                "Its 16-bit MFMA flushes subnormals to zero, which can lose float16 gradients.",
            )
        if library and (file := _library.tuning_file(index)):
            yield "tuning", f"{len(file.read())} results in {file.path}"


def _state(recipe: Binding | Kernels, library: Library | None) -> Iterator[Row]:
    if library:
        yield recipe.kind, f"for {_describe(library)}\n{library.path}"
        return
    reason = _library.why_not_installed(recipe)
    try:
        recipe.toolchain_key()
        toolchain.ninja()
    except BuildError as error:
        yield _PROBLEM, f"{reason}, and {error}"
        return
    if _library.rebuilding_is_on():
        yield (
            recipe.kind,
            f"{reason}.\nIts first use builds it; or run: {_library.build_command(recipe)}",
        )
    else:
        yield _PROBLEM, f"{reason}, and rebuilding is off.\nRun: {_library.build_command(recipe)}"


def _describe(library: Library) -> str:
    target = f"{', '.join(library.architectures)}: {len(library.tiles)} tiles"
    if library.kind == Binding.kind:
        target = f"torch {library.torch}"
    return f"{target}, {library.size / 1e6:.1f} MB"
