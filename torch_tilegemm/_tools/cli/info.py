"""Shows versions, GPUs and what was built, and what to do if they don't fit together."""

import argparse
import contextlib
import importlib.metadata
import os
import platform
import re
import subprocess
from collections.abc import Callable, Iterable, Iterator

import torch

from ... import _library, _spec
from ..._build import Binding, BuildError, Kernels, Library, store, targets, toolchain
from ..._build.recipes import torch_identity
from ..._paths import INSTALLED_LIBRARIES, PACKAGE, cache
from ..._version import __version__

Row = tuple[str, str]

_PROBLEM = "PROBLEM"
_RELATED_PACKAGES = ("triton", "transformers", "peft", "accelerate", "setuptools", "ninja")
# Listed by name, so that no secret in the environment ends up in a bug report.
_SETTINGS = re.compile(
    r"TILEGEMM_\w+|CXX|MAX_JOBS|(CUDA|ROCM)_(HOME|PATH)|(CUDA|HIP|ROCR)_VISIBLE_DEVICES"
    r"|TORCH_CUDA_ARCH_LIST|PYTORCH_ROCM_ARCH|HSA_OVERRIDE_GFX_VERSION"
)
_AMD_STATUS = (
    "The AMD kernels are compiled and emulated, but have never been run or timed on AMD hardware.\n"
    "`python -m torch_tilegemm check` shows whether they are right on yours."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Paste its output into a bug report. "
        "It builds nothing, and exits with 1 if a product could not run."
    )


def run(args: argparse.Namespace) -> int:
    rows = [
        *_versions(),
        *_toolchain(),
        *_settings(),
        *_libraries(),
        *_gpus(),
        ("AMD", _AMD_STATUS),
    ]
    for label, text in rows:
        print(f"{label:16}{text}".replace("\n", "\n" + " " * 16))
    return int(any(label == _PROBLEM for label, _ in rows))


def _versions() -> Iterator[Row]:
    yield "torch_tilegemm", f"{__version__}, in {PACKAGE}"
    yield "Python", f"{platform.python_version()}, {platform.platform()}"
    yield "torch", torch_identity()
    if doubt := _library.untested_torch():
        yield "note", doubt
    if others := list(_installed(_RELATED_PACKAGES)):
        yield "packages", ", ".join(others)


def _installed(names: Iterable[str]) -> Iterator[str]:
    for name in names:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            yield f"{name} {importlib.metadata.version(name)}"


def _toolchain() -> Iterator[Row]:
    vendor = "hip" if torch.version.hip else "cuda"
    runtime = torch.version.hip or torch.version.cuda
    yield "C++ compiler", _unless_missing(_host_compiler)
    if not runtime:
        yield "back end", "none: this torch is for the CPU alone"
        return
    yield "back end", f"{vendor.upper()} {runtime}"
    if vendor == "cuda":
        driver = toolchain.driver_version()
        yield "driver", "for CUDA {}.{}".format(*driver) if driver else "not found"
    yield "GPU compiler", _unless_missing(lambda: _gpu_compiler(vendor))
    library = toolchain.runtime_compiler_library()
    yield "NVRTC" if vendor == "cuda" else "hipRTC", str(library or "not found")


def _unless_missing(describe: Callable[[], str]) -> str:
    try:
        return describe()
    except (BuildError, OSError) as error:
        return f"only a rebuild needs one, and {error}"


def _host_compiler() -> str:
    path = toolchain.host_compiler()
    banner = subprocess.run([path, "--version"], capture_output=True, text=True, check=False).stdout
    return f"{path}: {''.join(banner.splitlines()[:1])}"


def _gpu_compiler(vendor: str) -> str:
    toolkit = toolchain.toolkit(vendor)
    return f"{toolkit.compiler} {toolkit.version}\nlinks {toolkit.runtime}"


def _settings() -> Iterator[Row]:
    rebuilding = "on" if _library.rebuilding_is_on() else "off"
    yield "cache", f"{cache()}; rebuilding is {rebuilding}"
    if names := sorted(filter(_SETTINGS.fullmatch, os.environ)):
        yield "settings", "\n".join(f"{name}={os.environ[name]}" for name in names)


def _libraries() -> Iterator[Row]:
    yield from _state(Binding(), _library.find(Binding()))
    for library in store.libraries(INSTALLED_LIBRARIES, Kernels.kind):
        yield "installed", f"kernels for {_describe(library)}"


def _gpus() -> Iterator[Row]:
    if not torch.cuda.is_available():
        yield "GPU", "none that this torch can use; CPU tensors run on plain ATen"
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        architecture = targets.of_device(index)
        gpu = torch.cuda.get_device_properties(index)
        size = f"{gpu.multi_processor_count} multiprocessors, {gpu.total_memory / 2**30:.0f} GiB"
        yield f"GPU {index}", f"{gpu.name} ({architecture}), {size}"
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
    elif library.cuda:
        target += f", by nvcc {library.cuda}"
    return f"{target}, {library.size / 1e6:.1f} MB"
