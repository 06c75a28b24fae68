"""Builds shortest_paths.cu, checks it against PyTorch and times both.

python examples/shortest_paths.py
"""

import ctypes
from pathlib import Path

import torch
import user_kernel
from torch import Tensor


def by_squaring(library: ctypes.CDLL, lengths: Tensor) -> Tensor:
    known, better = lengths.clone(), torch.empty_like(lengths)
    for _ in range((len(lengths) - 1).bit_length()):
        user_kernel.call(library, "square_distances", known, better, len(lengths))
        known, better = better, known
    return known


def floyd_warshall(lengths: Tensor) -> Tensor:
    known = lengths.clone()
    for stop in range(len(lengths)):
        torch.minimum(known, known[:, stop, None] + known[stop], out=known)
    return known


def make_graph(vertices: int, device: str) -> Tensor:
    """About four edges from each vertex. Whole lengths keep every sum exact."""
    lengths = torch.randint(1, 100, (vertices, vertices), device=device).float()
    lengths[torch.rand_like(lengths) > 4 / vertices] = torch.inf
    return lengths.fill_diagonal_(0)


def check(library: ctypes.CDLL, lengths: Tensor) -> None:
    assert torch.equal(by_squaring(library, lengths), floyd_warshall(lengths))


def main() -> None:
    library = user_kernel.build(Path(__file__).with_suffix(".cu"))
    lengths = make_graph(vertices=3000, device="cuda")
    check(library, lengths)
    user_kernel.compare_times(
        lambda: by_squaring(library, lengths), lambda: floyd_warshall(lengths)
    )


if __name__ == "__main__":
    main()
