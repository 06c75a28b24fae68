"""Which GPU architectures to build for. They go by the spec's names: "sm_90", "gfx942"."""

import os
import re
import sys
from collections.abc import Collection

import torch

from .toolchain import BuildError

# The generations that TORCH_CUDA_ARCH_LIST may name.
_GENERATIONS = {
    "pascal": "6.0 6.1",
    "volta": "7.0",
    "turing": "7.5",
    "ampere": "8.0 8.6",
    "ampere+tegra": "8.7",
    "ada": "8.9",
    "hopper": "9.0",
    "blackwell": "10.0 10.3 12.0 12.1",
    "blackwell+tegra": "11.0",
}


def vendor_of(architecture: str) -> str:
    return "hip" if architecture.startswith("gfx") else "cuda"


def of_device(index: int) -> str:
    """Initialises CUDA."""
    properties = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        return str(properties.gcnArchName).split(":")[0]
    return f"sm_{properties.major}{properties.minor}"


def parse(text: str) -> list[str]:
    """Reads "8.0;9.0+PTX", "Hopper", "sm_90a" or "gfx90a:xnack-,gfx942"."""
    names = []
    for word in re.findall(r"[^\s;,\"']+", text.lower()):
        word = word.removesuffix("+ptx")
        if word in _GENERATIONS:
            names += parse(_GENERATIONS[word])
        elif word == "native":
            names += map(of_device, range(torch.cuda.device_count()))
        elif match := re.fullmatch(r"(?:sm_)?(\d+)\.?(\d)[af]?", word):
            names.append(f"sm_{match[1]}{match[2]}")
        elif match := re.fullmatch(r"(gfx[0-9a-f]+)(:\w+[+-])*", word):
            names.append(match[1])
        else:
            raise BuildError(f"'{word}' is not a GPU architecture, such as 9.0, sm_90 or gfx942")
    return sorted(set(names))


def from_environment() -> list[str]:
    """Those that PyTorch's usual variable lists, or else those of the GPUs present."""
    variable = "PYTORCH_ROCM_ARCH" if torch.version.hip else "TORCH_CUDA_ARCH_LIST"
    return parse(os.environ.get(variable, "").strip() or "native")


def supported(wanted: Collection[str], known: Collection[str]) -> tuple[str, ...]:
    """Drops what the spec has no tiles for, as container images list old GPUs beside new."""
    vendors = set(map(vendor_of, wanted))
    if len(vendors) > 1:
        raise BuildError(f"one library can't serve both NVIDIA and AMD: {', '.join(wanted)}")
    kept = tuple(name for name in wanted if name in known)
    if dropped := [name for name in wanted if name not in known]:
        choices = ", ".join(name for name in known if vendor_of(name) in vendors) or "other GPUs"
        message = f"{', '.join(dropped)} is not supported: the spec has tiles for {choices}"
        if not kept:
            raise BuildError(message)
        print(f"torch_tilegemm: {message}. Building for the rest.", file=sys.stderr)
    return kept
