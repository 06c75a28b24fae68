"""Builds fused_mlp.cu, checks it against PyTorch and times both: python examples/fused_mlp.py"""

import ctypes
from pathlib import Path

import torch
import user_kernel
from torch import Tensor

WIDTH = 64


def fused(library: ctypes.CDLL, x: Tensor, w1: Tensor, w2: Tensor) -> Tensor:
    y = torch.empty_like(x)
    user_kernel.call(library, "fused_mlp", x, w1, w2, y, len(x), len(w1))
    return y


def plain(x: Tensor, w1: Tensor, w2: Tensor) -> Tensor:
    return torch.relu(x @ w1.T) @ w2.T


def make_inputs(rows: int, units: int, device: str) -> tuple[Tensor, Tensor, Tensor]:
    x = torch.randn(rows, WIDTH, device=device)
    w1 = torch.randn(units, WIDTH, device=device) / WIDTH**0.5
    w2 = torch.randn(WIDTH, units, device=device) / units**0.5
    return x.bfloat16(), w1.bfloat16(), w2.bfloat16()


def check(library: ctypes.CDLL, x: Tensor, w1: Tensor, w2: Tensor) -> None:
    """Each side rounds the hidden units and the result to bfloat16, and may round the other way."""
    bound = 2 * torch.finfo(torch.bfloat16).eps * (torch.relu(x @ w1.T) @ w2.abs().T)
    assert ((fused(library, x, w1, w2) - plain(x, w1, w2)).abs() <= bound).all()


def main() -> None:
    library = user_kernel.build(Path(__file__).with_suffix(".cu"))
    # A million points through a small network, as in a neural field.
    inputs = make_inputs(rows=1_000_000, units=256, device="cuda")
    check(library, *inputs)
    user_kernel.compare_times(lambda: fused(library, *inputs), lambda: plain(*inputs))


if __name__ == "__main__":
    main()
