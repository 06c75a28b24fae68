"""Compiles for the emulator with ninja, into a cache that processes share."""

import functools
import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from torch_tilegemm import _spec
from torch_tilegemm._build import toolchain

HERE = Path(__file__).resolve().parent
CSRC = HERE.parents[1] / "csrc"
CACHE = Path(os.environ.get("TILEGEMM_EMULATOR_CACHE", HERE.parents[1] / "build" / "emulator"))

_SANITIZERS = "-fsanitize=address,undefined"
_COMMON = (
    "-std=c++20",
    "-fPIC",
    "-g1",
    "-DTILEGEMM_EMULATOR",
    f"-I{HERE / 'include'}",
    f"-I{CSRC}",
)
_INSTRUMENTED = (
    *("-O1", "-fno-strict-aliasing", "-ffp-contract=off", "-fvisibility=hidden"),
    *(_SANITIZERS, "-fsanitize-recover=address", "-fno-sanitize-address-use-after-scope"),
    # These three cost much compile time for little: the fences see a stray pointer.
    "-fno-sanitize=vptr,pointer-overflow,object-size",
    "-D_GLIBCXX_ASSERTIONS",
)


class Unit(NamedTuple):
    source: Path
    flags: tuple = ()


def generate(selection):
    """Yields (tile or None, source). Sources are named by content, so selections share objects."""
    with tempfile.TemporaryDirectory() as folder:
        for source in _spec.generate(selection, folder, emulated=True):
            yield source.tile, keep_source(source.path.name, source.path.read_text())


def keep_source(name, text):
    return _keep(CACHE / "sources" / _digest(text) / name, text)


def edited_headers(edits):
    """A folder of headers from csrc/, each with the first occurrence of one text replaced."""
    texts = {}
    for name, (old, new) in edits.items():
        original = (CSRC / name).read_text()
        assert old in original, f"{name} no longer contains {old!r}"
        texts[name] = original.replace(old, new, 1)
    folder = CACHE / "edits" / _digest(texts)
    for name, text in texts.items():
        _keep(folder / name, text)
    return folder


@functools.cache
def machine():
    unit = Unit(HERE / "machine.cpp", ("-O2", "-U_FORTIFY_SOURCE"))
    return _make("machine", [unit], [])


def link(name, units):
    flags = (*_INSTRUMENTED, *_fma_flags())
    return _make(name, [Unit(u.source, (*flags, *u.flags)) for u in units], [machine()])


def _make(name, units, libraries):
    compiler = toolchain.host_compiler()
    launcher = "ccache " if shutil.which("ccache") else ""
    library = CACHE / f"{name}-{_digest(units, compiler)}.so"
    lines = [
        "rule compile",
        f"  command = {launcher}{compiler} $flags -MMD -MF $out.d -c $in -o $out",
        "  description = $out",
        "  depfile = $out.d",
        "rule link",
        # Renamed into place, since another process may have the old file mapped.
        f"  command = {compiler} -shared {_SANITIZERS} -Wl,-Bsymbolic $in -o $out.new"
        " && mv $out.new $out",
    ]
    objects = [f"objects/{unit.source.stem}-{_digest(unit, compiler)}.o" for unit in units]
    for unit, target in zip(units, objects, strict=True):
        lines.append(f"build {target}: compile {_escape(unit.source)}")
        lines.append(f"  flags = {shlex.join((*unit.flags, *_COMMON))}")
    lines.append(f"build {_escape(library)}: link {' '.join(map(_escape, objects + libraries))}")

    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / "lock"):
        (CACHE / "build.ninja").write_text("\n".join(lines) + "\n")
        command = [toolchain.ninja(), "-C", CACHE, "-j", str(toolchain.job_count())]
        result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"the emulator did not compile:\n{result.stdout}{result.stderr}")
    return library


@functools.cache
def _fma_flags():
    """Without the instruction, each fused multiply-add is a call into libm."""
    return ("-mfma",) if " fma " in Path("/proc/cpuinfo").read_text() else ()


def _keep(path, text):
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{os.getpid()}")
        partial.write_text(text)
        partial.replace(path)
    return path


def _digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def _escape(path):
    return str(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")
