"""The compilers, and how many of them may run at once."""

import contextlib
import importlib.util
import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

_BYTES_PER_JOB = 2 << 30


class BuildError(RuntimeError):
    """A library is needed and can't be built. The message says what to do about it."""


@dataclass(frozen=True)
class Toolkit:
    home: Path
    compiler: Path
    runtime: Path  # The library to link.
    flags: tuple[str, ...]  # What the compiler needs on this machine.


def host_compiler() -> str:
    name = os.environ.get("CXX", "c++")
    if found := shutil.which(name):
        return found
    raise BuildError(
        f"the C++ compiler '{name}' was not found. Install one that has C++20, or name it in CXX:\n"
        "    sudo apt-get install g++    # or: sudo dnf install gcc-c++"
    )


def ninja() -> str:
    """Also looks where pip puts it, which is not on PATH unless the environment is activated."""
    folders = [sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)]
    with contextlib.suppress(ImportError):
        folders.append(importlib.import_module("ninja").BIN_DIR)
    if found := shutil.which("ninja", path=os.pathsep.join(folders)):
        return found
    raise BuildError(f"ninja was not found. Install it:\n    {sys.executable} -m pip install ninja")


def toolkit(vendor: str) -> Toolkit:
    if vendor == "cuda":
        compiler, runtime, variables = "nvcc", "libcudart_static.a", ("CUDA_HOME", "CUDA_PATH")
    else:
        compiler, runtime, variables = "hipcc", "libamdhip64.so", ("ROCM_HOME", "ROCM_PATH")
    chosen = [Path(os.environ[name]).absolute() for name in variables if os.environ.get(name)]
    homes = chosen or list(_usual_homes(compiler))
    for home in homes:
        runtimes = sorted([*home.glob(f"lib*/{runtime}"), *home.glob(f"lib/*-gnu/{runtime}")])
        # torch's streams mean nothing to a second HIP runtime, so the one in its wheel comes first.
        runtimes[:0] = Path(torch.__file__).parent.glob(f"lib/{runtime}")
        if runtimes and (home / "bin" / compiler).exists():
            # nvcc does not read CXX.
            flags = (f"-ccbin={host_compiler()}",) * (vendor == "cuda" and "CXX" in os.environ)
            return Toolkit(home, home / "bin" / compiler, runtimes[0], flags)
    raise BuildError(
        f"{compiler} with {runtime} was not found in {', '.join(map(str, homes))}. "
        f"Point {variables[0]} at the toolkit, or install it:\n    {_install_command(vendor)}"
    )


def _usual_homes(compiler: str) -> Iterator[Path]:
    if on_path := shutil.which(compiler):
        yield Path(on_path).resolve().parent.parent
    yield Path("/usr/local/cuda" if compiler == "nvcc" else "/opt/rocm")
    if compiler == "nvcc" and (wheels := importlib.util.find_spec("nvidia")):
        for folder in wheels.submodule_search_locations or ():
            yield from Path(folder).glob("cu[0-9]*")


def _install_command(vendor: str) -> str:
    if vendor == "hip":
        return "sudo apt-get install rocm-hip-runtime-dev    # from AMD's repository"
    version = torch.version.cuda or "13.0"
    if version.startswith("12."):  # NVIDIA's wheels for CUDA 12 lack the nvcc program.
        return f"conda install -c conda-forge cuda-nvcc={version} cuda-cudart-static={version}"
    return f"{sys.executable} -m pip install 'cuda-toolkit[nvcc,cccl,cudart]=={version}.*'"


def job_count() -> int:
    """One job per core, as far as free memory and MAX_JOBS allow."""
    jobs = min(len(os.sched_getaffinity(0)), _available_bytes() // _BYTES_PER_JOB)
    if limit := os.environ.get("MAX_JOBS", "").strip():
        if not limit.isdecimal() or int(limit) == 0:
            raise BuildError(f"MAX_JOBS is '{limit}', but must be a positive whole number")
        jobs = min(jobs, int(limit))
    return max(jobs, 1)


def _available_bytes() -> int:
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for file, pattern, unit in (
        ("/proc/meminfo", r"MemAvailable:\s*(\d+)", 1024),
        ("/sys/fs/cgroup/memory.max", r"(\d+)", 1),
        ("/sys/fs/cgroup/memory/memory.limit_in_bytes", r"(\d+)", 1),
    ):
        with contextlib.suppress(OSError):
            if match := re.search(pattern, Path(file).read_text()):
                limits.append(int(match[1]) * unit)
    return min(limits)
