"""Teaches PyTorch's Python subsystems about the ops. Autograd, autocast and meta are in C++."""

import torch

from .. import _library, _routing
from .._ops import library
from . import flops, functionalize, vmap
from .lazy import when_imported


def register() -> None:
    library.impl("_provide_kernels", _provide_kernels, "CompositeExplicitAutograd")
    vmap.register()
    functionalize.register()
    # These take up to a second to import, which a program that doesn't use them shouldn't pay.
    when_imported("torch.utils.flop_counter", flops.register)
    when_imported("torch.distributed.tensor", _register_sharding)


def _provide_kernels(device: int) -> None:
    _library.provide_kernels(device)
    _routing.note_first_use(torch.device("cuda", device))


def _register_sharding() -> None:
    from . import sharding

    sharding.register()
