"""Tensor parallelism for `nn.FusedLinear`, which PyTorch's own styles refuse.

This imports DTensor, which takes a second, so `import torch_tilegemm` doesn't import it.
"""

import functools

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_module, parallel

from .nn import FusedLinear

__all__ = ["ColwiseParallel", "RowwiseParallel"]


class ColwiseParallel(parallel.ColwiseParallel):
    """PyTorch's style, which here takes a `FusedLinear` too."""

    def _apply(self, module: torch.nn.Module, device_mesh: DeviceMesh) -> torch.nn.Module:
        if not isinstance(module, FusedLinear):
            return super()._apply(module, device_mesh)
        return _distribute(self, module, device_mesh)


class RowwiseParallel(parallel.RowwiseParallel):
    """PyTorch's style, which here takes a `FusedLinear` too.

    An activation can't meet a partial sum, so such a layer has to redistribute its operands.
    """

    def _apply(self, module: torch.nn.Module, device_mesh: DeviceMesh) -> torch.nn.Module:
        if not isinstance(module, FusedLinear):
            return super()._apply(module, device_mesh)
        self.desired_input_layouts = (Shard(-1),)
        return _distribute(self, module, device_mesh)


def _distribute(
    style: ColwiseParallel | RowwiseParallel, layer: FusedLinear, mesh: DeviceMesh
) -> torch.nn.Module:
    return distribute_module(
        layer,
        mesh,
        style._partition_linear_fn,
        functools.partial(
            style._prepare_input_fn, style.input_layouts, style.desired_input_layouts
        ),
        functools.partial(style._prepare_output_fn, style.output_layouts, style.use_local_output),
    )
