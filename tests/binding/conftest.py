import pytest
import torch

import emulator

# One for each type of sum, and one on tensor cores.
EMULATED_TILES = [
    *("fma_f32_64x128", "fma_f64_64x64", "fma_c64_64x64", "fma_c128_64x32", "fma_i8_64x64"),
    "mma_64x64",
]
CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


def _device(name):
    if name == "emulator":
        with emulator.attached("sm_90", EMULATED_TILES):
            yield torch.device("cpu")
    else:
        yield torch.device(name)


@pytest.fixture(params=["cpu", "emulator", CUDA])
def any_device(request):
    """ATen on the CPU, our kernels on the CPU, and our kernels on a GPU."""
    yield from _device(request.param)


@pytest.fixture(params=["emulator", CUDA])
def kernel_device(request):
    """The devices on which our kernels run."""
    yield from _device(request.param)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
