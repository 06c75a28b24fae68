"""Runs the real kernels on the host, behind the real binding and planner.

    with emulator.attached("gfx942", tiles=["mfma"]):
        torch_tilegemm.gemm(a, b, tile="mfma_128x128")  # CPU tensors

Only the instruction wrappers in arch/ and the runtime are swapped, by include path;
include/emulator/machine.h says what is modelled. Everything runs under AddressSanitizer and
UndefinedBehaviorSanitizer. Their runtimes are loaded on first use, so Python needs no preloading,
and a report is raised as a RuntimeError.
"""

import contextlib
import ctypes
import dataclasses
import functools

import torch

import torch_tilegemm  # noqa: F401 (registers the ops)
from torch_tilegemm import _spec
from torch_tilegemm._program import compile as programs
from torch_tilegemm._program import emit

from . import compiler
from .compiler import CSRC, HERE, Unit

# For code that throws: a sanitizer that is not preloaded leaves unwound frames poisoned.
_THROWS = ("--param=asan-stack=0",)
_attached = []


def architecture_flags(name):
    """What the vendor's compiler would define, as far as the headers look."""
    if name.startswith("sm_"):
        return ()
    generation = name[3:-2]
    return ("-DTILEGEMM_HIP", f"-D__{name}__", f"-D__GFX{generation}__")


def select(architecture="sm_90", tiles=None, *, spec=None):
    """The spec's tiles that can be emulated: all, or those named, matched or of a named family."""
    selection = _spec.load(spec).select([architecture], tiles)
    kept = tuple(tile for tile in selection.tiles if tile.family != "wgmma")
    return dataclasses.replace(selection, tiles=kept)


def build(architecture="sm_90", tiles=None, *, spec=None, multiprocessors=8, edits=None, probes=()):
    """Returns the path of a kernel library. Only what has changed is compiled.

    `edits` maps a header's path under csrc/ to (old text, new text), for the tiles' sources.
    `probes` are further sources, which can call the library's own functions.
    """
    selection = select(architecture, tiles, spec=spec)
    device = selection.architectures[architecture]
    overlay = (f"-I{compiler.edited_headers(edits)}",) if edits else ()

    # Portable code differs only by vendor and wave size, so architectures share it.
    twin = "gfx942" if device.wave_size == 64 else "gfx1100"
    units = []
    for tile, source in compiler.generate(selection):
        is_portable = tile and device.vendor == "hip" and tile.family == "fma"
        flags = architecture_flags(twin if is_portable else architecture)
        units.append(Unit(source, (*overlay, *flags) if tile else ()))
    for source in sorted(CSRC.glob("passes/*.cpp")):
        has_wide_waves = device.wave_size == 64 and "kWaveSize" in source.read_text()
        units.append(Unit(source, architecture_flags(twin) if has_wide_waves else ()))
    units += map(Unit, probes)
    for source in sorted([*CSRC.glob("plan/**/*.cpp"), *CSRC.glob("launch/*.cpp")]):
        units.append(Unit(source, (*_THROWS, "-Dtilegemm_backend=tilegemm_unfenced_backend")))
    facts = {
        "ARCHITECTURE": f'"{architecture}"',
        "MULTIPROCESSORS": multiprocessors,
        "SHARED_BYTES": device.shared_bytes,
        "WAVE_SIZE": device.wave_size,
    }
    definitions = tuple(f"-DEMULATED_{name}={value}" for name, value in facts.items())
    units.append(Unit(HERE / "runtime.cpp", (*_THROWS, *definitions)))
    return compiler.link(architecture, units)


def load(library):
    """Opens an emulated library with ctypes."""
    _load_machine()
    return ctypes.CDLL(str(library))


def load_program(source, architecture, flags=()):
    """Compiles one source that launches its own kernels on the emulator, and opens it."""
    unit = Unit(
        source, ("-xc++", "-fvisibility=default", *architecture_flags(architecture), *flags)
    )
    return load(compiler.link(source.stem, [unit]))


@contextlib.contextmanager
def attached(architecture="sm_90", tiles=None, **options):
    """Sends CPU tensors to the library that `build` returns. Uses may be nested."""
    library = build(architecture, tiles, **options)
    _load_machine()
    _attached.append((str(library), options.get("spec")))
    torch.ops.tilegemm._attach_cpu_backend(str(library))
    try:
        yield library
    finally:
        _attached.pop()
        if _attached:
            torch.ops.tilegemm._attach_cpu_backend(_attached[-1][0])
        else:
            torch.ops.tilegemm._detach_cpu_backend()


def _program_image(graph, variant):
    """The emulator as a third run-time compiler. Its machine code is the path of a library."""
    if programs.ahead.caller.is_spare:
        raise RuntimeError("no test has the time for kernels that it may not need")
    source = emit.kernel_source(graph, variant, _load_spec(_attached[-1][1] if _attached else None))
    flags = ("-fvisibility=default", *architecture_flags(variant.architecture))
    unit = Unit(compiler.keep_source("program.cpp", source.text), flags)
    return programs.Image(bytes(compiler.link("program", [unit])), source.shared_bytes)


_load_spec = functools.cache(_spec.load)
programs.COMPILERS["cpu"] = _program_image


def unless_on_gpu(device, tiles):
    """`attached`, for a test that runs on real kernels when its device is a GPU."""
    return attached("sm_90", tiles) if device == "cpu" else contextlib.nullcontext()


@functools.cache
def _load_machine():
    # Or our libraries would bind to the sanitizer's operator new, and torch to another delete.
    ctypes.CDLL("libstdc++.so.6", mode=ctypes.RTLD_GLOBAL)
    return ctypes.CDLL(str(compiler.machine()))
