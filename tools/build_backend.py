"""setuptools' build backend, with sight of the environment that is being installed into.

The binding must be compiled against the torch that will load it, which pip's build isolation
hides. pip still runs the backend with the target's Python, so that can be asked for its packages.
Only what it lacks is requested, so an install that has everything needs no network.
"""

import ctypes.util
import importlib.metadata
import json
import os
import subprocess
import sys
import types
from pathlib import Path
from typing import Any

# What the build imports: the oldest version that serves, and what to ask for otherwise.
_NEEDS = {
    "setuptools": ((70, 1), "setuptools>=70.1"),
    "pyyaml": ((5, 1), "pyyaml>=5.1"),
    "filelock": ((3, 0), "filelock"),
    "ninja": ((1, 10), "ninja"),
    "torch": ((2, 11), "torch>=2.11"),
}


def _reveal_target() -> None:
    """What the installer provides stays first on the path."""
    hiding = ("PYTHONPATH", "PYTHONNOUSERSITE")
    paths = subprocess.check_output(
        [sys.executable, "-c", "import json, sys; print(json.dumps(sys.path))"],
        env={name: value for name, value in os.environ.items() if name not in hiding},
        cwd=os.sep,
    )
    target = [path for path in json.loads(paths.splitlines()[-1]) if path]
    # Packages that a .pth file links in escape pip's isolation, and come before what it provides.
    sys.path[:] = [p for p in sys.path if not (p in target and p.endswith("-packages"))]
    sys.path += [path for path in target if path not in sys.path]


def _missing(names: list[str]) -> list[str]:
    def serves(name: str) -> bool:
        try:
            version = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            return False
        return tuple(map(int, version.split(".")[:2])) >= _NEEDS[name][0]

    return [_NEEDS[name][1] for name in names if not serves(name)]


def _missing_compiler(has_torch: bool) -> list[str]:
    """NVIDIA's wheels, where kernels are to be built and no toolkit suits torch."""
    if not (os.environ.get("TORCH_CUDA_ARCH_LIST") or ctypes.util.find_library("cuda")):
        return []
    if not has_torch:  # The torch that comes with them pins their version.
        return ["cuda-toolkit[nvcc,nvvm,crt,cccl,cudart]"]
    # An empty stand-in for the package, whose __init__ would load the libraries yet to be built.
    package = sys.modules["torch_tilegemm"] = types.ModuleType("torch_tilegemm")
    package.__path__ = [str(Path(__file__).resolve().parents[1] / "torch_tilegemm")]
    from torch_tilegemm._build import request

    return request.missing_requirements()


def get_requires_for_build_sdist(config_settings: object = None) -> list[str]:
    return _missing(["setuptools"])


def get_requires_for_build_wheel(config_settings: object = None) -> list[str]:
    return _missing(list(_NEEDS)) + _missing_compiler(has_torch=not _missing(["torch", "filelock"]))


get_requires_for_build_editable = get_requires_for_build_wheel


def __getattr__(name: str) -> Any:
    """Every other hook is setuptools' own, which may not be there until the above have run."""
    if not name.startswith(("build_", "prepare_metadata_")):
        raise AttributeError(name)
    return getattr(importlib.import_module("setuptools.build_meta"), name)


_reveal_target()
