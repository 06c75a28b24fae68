"""Gives the binding a program's kernel: from the cache on disk, or else from the compiler."""

import contextlib
import functools
import hashlib
import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch

from .. import _library
from .._build import BuildError, Kernels
from .._build.recipes import digest
from .._paths import cache, write_atomically
from . import ahead, emit, rtc
from .graph import Graph, parse
from .variant import Variant

if TYPE_CHECKING:
    from .._spec import Spec

_FORMAT = 1
_warned = False


class Image(NamedTuple):
    code: bytes
    shared_bytes: int


def compile_program(
    program: str, variant: str, device: torch.device
) -> tuple[torch.Tensor | None, int]:
    """Without a kernel, the binding runs the program unfused."""
    global _warned
    try:
        image = COMPILERS[device.type](parse(program), Variant.parse(variant))
    except BuildError as error:
        if not _warned:
            _warned = True
            warnings.warn(f"torch_tilegemm: programs run unfused, as {error}", stacklevel=2)
        return None, 0
    return torch.frombuffer(bytearray(image.code), dtype=torch.uint8), image.shared_bytes


def foresee_program(program: str, variant: str, device: torch.device) -> None:
    compiler = COMPILERS[device.type]
    ahead.in_spare_time(lambda: compiler(parse(program), Variant.parse(variant)))


def can_compile(graph: Graph, variant: str, device: torch.device) -> bool:
    return compile_program(graph.text, variant, device)[0] is not None


def source_of(graph: Graph, variant: str) -> str:
    return emit.program_source(graph, Variant.parse(variant))


def cached_image(graph: Graph, variant: Variant) -> Image:
    """Of many processes at once, each compiles and stores the same bytes."""
    recipe = _checked_recipe(variant.architecture)
    compiler = rtc.library_path(recipe.vendor, variant.architecture.removeprefix("sm_"))
    key = (_FORMAT, graph.text, variant, _sources(recipe), compiler.name, compiler.stat().st_size)
    path = cache() / "programs" / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.bin"
    if image := _read(path):
        return image

    spec = _spec_of(recipe)

    def make() -> Image:
        source = emit.kernel_source(graph, variant, spec)
        target = spec.architectures[variant.architecture].target
        code = rtc.compile_source(source.text, recipe.vendor, target).code
        image = Image(code, source.shared_bytes)
        with contextlib.suppress(OSError):  # A read-only cache costs only time.
            write_atomically(path, _seal(image) + b"\n" + image.code)
        return image

    return ahead.result_of(path, make)


# By the device's type. The tests add their emulator, for the CPU.
COMPILERS: dict[str, Callable[[Graph, Variant], Image]] = {"cuda": cached_image}


@functools.cache
def _checked_recipe(architecture: str) -> Kernels:
    """The loaded library launches the kernel, so the two must agree on tiles and arguments."""
    recipe, loaded = _library.kernel_recipe(architecture), _library.kernels_for(architecture)
    if (loaded.sources, loaded.spec) != (recipe.identity()["sources"], recipe.identity()["spec"]):
        raise BuildError(f"{loaded.path} was built from other sources, or from another spec")
    return recipe


@functools.cache
def _sources(recipe: Kernels) -> str:
    """All that the generated source follows from. Unlike that, it needs no parsed spec."""
    generator = {path.name: path.read_bytes() for path in Path(__file__).parent.glob("*.py")}
    identity = recipe.identity()
    return digest(identity["sources"], identity["spec"], generator)


@functools.cache
def _spec_of(recipe: Kernels) -> "Spec":
    from .. import _spec

    return _spec.load(recipe.spec)


def _seal(image: Image) -> bytes:
    """An entry's first line."""
    checksum = hashlib.sha256(repr(image).encode()).hexdigest()
    fields = {"format": _FORMAT, "shared_bytes": image.shared_bytes, "sha256": checksum}
    return json.dumps(fields).encode()


def _read(path: Path) -> Image | None:
    """None if the entry is missing or damaged."""
    try:
        seal, _, code = path.read_bytes().partition(b"\n")
        image = Image(code, json.loads(seal)["shared_bytes"])
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return image if _seal(image) == seal else None
