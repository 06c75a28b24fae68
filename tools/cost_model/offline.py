"""Makes `explain` answer for CPU tensors as it would on an H100."""

import contextlib
import subprocess
from collections.abc import Iterator
from pathlib import Path

import torch

from torch_tilegemm import _spec
from torch_tilegemm._build import toolchain
from torch_tilegemm._paths import CSRC

COST_MODEL = CSRC / "plan" / "cost_model.cpp"


@contextlib.contextmanager
def h100_planner(folder: Path, cost_model: Path = COST_MODEL) -> Iterator[Path]:
    """Builds the real planner with no kernels into `folder`, and yields the library."""
    spec = _spec.load().select(["sm_90"])
    (table,) = _spec.generate(spec, folder, null_launchers={tile.family for tile in spec.tiles})
    sources = [cost_model if path == COST_MODEL else path for path in CSRC.glob("plan/*.cpp")]
    sources += [
        *CSRC.glob("launch/*.cpp"),
        table.path,
        Path(__file__).with_name("offline_h100.cpp"),
    ]
    library = folder / "planner.so"
    flags = ["-std=c++20", "-O2", "-fPIC", "-shared", "-fvisibility=hidden", f"-I{CSRC}"]
    subprocess.run([toolchain.host_compiler(), *flags, *sources, "-o", library], check=True)
    torch.ops.tilegemm._attach_cpu_backend(str(library))
    try:
        yield library
    finally:
        torch.ops.tilegemm._detach_cpu_backend()
