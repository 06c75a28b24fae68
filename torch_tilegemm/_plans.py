"""What was built, and what a call would run."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ._ops import ops

Device = torch.device | str | int


@dataclass(frozen=True)
class Tile:
    """One kernel configuration of the spec. `gemm(..., tile=name)` forces it."""

    name: str
    family: str
    dtypes: tuple[torch.dtype, ...]
    block_m: int
    block_n: int
    block_k: int


@dataclass(frozen=True)
class Plan:
    """How `gemm` runs a call."""

    plan: str
    """All the choices in one string. As `gemm`'s `tile` argument, it runs exactly this plan."""
    tile: str | None = None
    """None where no kernel of ours runs: for CPU tensors, and for an empty result."""
    split_k: int = 1
    slices: int = 1
    """How many pieces the call is cut into to bound its scratch."""
    swapped: bool = False
    """Whether the transposed product is computed."""
    copies_a: bool = False
    copies_b: bool = False
    scratch_bytes: int = 0
    predicted_microseconds: float = 0
    tuned: bool = False
    """Whether a stored result of `tune` chose the plan, rather than the cost model."""
    key: str = ""
    """Equal for calls that share a tuning result."""

    def __str__(self) -> str:
        if self.tile is None:
            return "no tile: the result is empty, or ATen computes it on the CPU"
        copied = " and ".join(["a"] * self.copies_a + ["b"] * self.copies_b)
        return (
            f"{self.plan}: copies {copied or 'nothing'}, {self.scratch_bytes:,} bytes of scratch, "
            f"{self.predicted_microseconds:.1f} us predicted{', tuned' if self.tuned else ''}"
        )


def tiles(device: Device | None = None) -> list[Tile]:
    """The tiles built for a GPU, by default the current one. Empty without a GPU."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    return [
        Tile(**fields | {"dtypes": tuple(getattr(torch, name) for name in fields["dtypes"])})
        for fields in ops._tiles(torch.device(device))
    ]


def explain(a: Tensor, b: Tensor, *args: Any, **kwargs: Any) -> Plan:
    """The plan that `gemm` would run for the same arguments. Multiplies nothing.

    Raises what `gemm` would, so with `tile=` it also says whether that tile can run the call.
    """
    plans = ops._explain(a, b, *args, **kwargs)
    return Plan(**plans[0]) if plans else Plan("none")


def candidates(a: Tensor, b: Tensor, *args: Any, **kwargs: Any) -> list[Plan]:
    """The plans worth timing for `gemm`'s arguments, the predicted best first."""
    return [Plan(**fields) for fields in ops._candidates(a, b, *args, **kwargs)]


def set_tuned(device: Device, key: str, plan: str, beats_vendor: bool) -> None:
    """Overrides the cost model for `key`. An empty plan forgets the key, an empty key all keys."""
    ops._set_tuned(torch.device(device), key, plan, beats_vendor)
