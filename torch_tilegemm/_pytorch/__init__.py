"""Teaches PyTorch's Python subsystems about the ops. Autograd, autocast and meta are in C++."""

from .._routing import policy
from . import callbacks, flops, functionalize, inductor, vmap
from .lazy import when_imported


def register() -> None:
    callbacks.register()
    vmap.register()
    functionalize.register()
    # These take up to a second to import, which a program that doesn't use them shouldn't pay.
    when_imported("torch.utils.flop_counter", flops.register)
    when_imported("torch._inductor.lowering", inductor.register)
    when_imported("torch.distributed.tensor", _register_sharding)
    when_imported("bitsandbytes", policy.cover_bitsandbytes)


def _register_sharding() -> None:
    from . import sharding

    sharding.register()
