"""Sends PyTorch's own matrix products to our kernels."""

import contextlib
import threading
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ._ops import ops
from ._plans import tiles

_MEASURED_CAPABILITY = (9, 0)


class _Policy(NamedTuple):
    always: bool
    batch_invariant: bool


_lock = threading.RLock()
_policy: _Policy | None = None
_unmeasured_gpus: set[str] = set()  # Among those used so far.
_mentioned_gpus: set[str] = set()


def enable(always: bool = False, batch_invariant: bool = False) -> None:
    """Routes PyTorch's GPU `mm`, `addmm`, `bmm` and `baddbmm` here, in the whole process.

    That covers `@`, `matmul`, `einsum` and `torch.nn.Linear`, forward and backward, eager and
    compiled. A product stays with the vendor's library unless ours is expected to be faster, and
    `report()` says which went where. Without a GPU this does nothing.

    Args:
        always: Route every product that we support.
        batch_invariant: The same, and run each with `gemm`'s `batch_invariant=True`.
    """
    _switch(_Policy(always, batch_invariant))


def disable() -> None:
    """Restores PyTorch's own kernels."""
    _switch(None)


@contextlib.contextmanager
def enabled(always: bool = False, batch_invariant: bool = False) -> Iterator[None]:
    """`enable()` for a block, after which the earlier setting returns.

    Routing is not recorded in the autograd graph, so `backward()` belongs inside the block too.
    """
    previous = _switch(_Policy(always, batch_invariant))
    try:
        yield
    finally:
        _switch(previous)


def note_first_use(gpu: torch.device) -> None:
    """Asking about the GPUs in `enable()` itself would initialise CUDA."""
    if torch.version.hip or torch.cuda.get_device_capability(gpu) != _MEASURED_CAPABILITY:
        with _lock:
            _unmeasured_gpus.add(torch.cuda.get_device_name(gpu))
            _mention_unmeasured_gpus()


def _switch(policy: _Policy | None) -> _Policy | None:
    global _policy
    with _lock:
        previous, _policy = _policy, policy
        device = _routed_device()
        if policy is None or device is None:
            ops._stop_routing()
        else:
            ops._start_routing(device, *policy)
        _mention_unmeasured_gpus()
        return previous


def _routed_device() -> torch.device | None:
    if tiles("cpu"):  # The tests' emulator is attached.
        return torch.device("cpu")
    return torch.device("cuda") if torch.backends.cuda.is_built() else None


def _mention_unmeasured_gpus() -> None:
    if _policy is None or _policy.always or _policy.batch_invariant:
        return
    for name in sorted(_unmeasured_gpus - _mentioned_gpus):
        _mentioned_gpus.add(name)
        warnings.warn(
            f"torch_tilegemm has not been measured on the {name}, so enable() routes only shapes "
            'that `tune` found faster there. Call torch_tilegemm.report().save("shapes.csv") after '
            "a step and run `python -m torch_tilegemm tune shapes.csv`, or pass always=True.",
            stacklevel=1,
        )
