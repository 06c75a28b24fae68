"""Workloads of `fused_gemm`: the kinds of program that a training step has."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._ops.api import fused_gemm
from .._ops.transforms import function_of, value_and_gradient
from .workload import Expression, Inputs, Workload

Results = tuple[Tensor, ...]


def _swiglu(gate: Tensor, up: Tensor) -> Results:
    return F.silu(gate) * up, gate, up


def _swiglu_gradient(gradient: Tensor, gate: Tensor, up: Tensor) -> Results:
    silu, gate_gradient = value_and_gradient(function_of("silu"), gate, gradient * up)
    return gate_gradient, gradient * silu, silu * up


def _stock_swiglu_gradient(gradient: Tensor, gate: Tensor, up: Tensor) -> Results:
    silu = F.silu(gate)
    return torch.ops.aten.silu_backward(gradient * up, gate), gradient * silu, silu * up


def _residual_squares(product: Tensor, residual: Tensor) -> Results:
    total = product + residual
    return total, total.square().sum(-1)


def _relu_gradient(gradient: Tensor, activated: Tensor) -> Results:
    masked = torch.where(activated > 0, gradient, 0)
    return masked, masked.sum(-2)


def _stock_relu_gradient(gradient: Tensor, activated: Tensor) -> Results:
    masked = torch.ops.aten.threshold_backward(gradient, activated, 0)
    return masked, masked.sum(-2)


def _exponentials(logits: Tensor) -> Results:
    values = (logits / 256).exp()  # Random operands give large logits.
    return values, values.sum(-1)


class _Program(NamedTuple):
    ours: Callable[..., Results]
    stock: Callable[..., Results]
    inputs: tuple[str, ...]
    products: int = 1


_PROGRAMS = {
    "swiglu": _Program(_swiglu, _swiglu, (), products=2),
    "swiglu_gradient": _Program(_swiglu_gradient, _stock_swiglu_gradient, ("gate", "up")),
    "residual_squares": _Program(_residual_squares, _residual_squares, ("residual",)),
    "relu_gradient": _Program(_relu_gradient, _stock_relu_gradient, ("activated",)),
    "exponentials": _Program(_exponentials, _exponentials, ()),
}


class ProgramWorkload(Workload):
    """Both sides compute all of a program's results, and give the first."""

    def ours(self, tile: str | None = None) -> Expression:
        def run(**inputs: Tensor) -> Any:
            a, b, function, others = self._call(inputs)
            return fused_gemm(a, b, function, *others, **self.options, tile=tile)[0]

        return run

    def gemm_arguments(self, inputs: Inputs) -> dict[str, Any]:
        names = "a", "b", "epilogue", "inputs"
        return dict(zip(names, self._call(inputs), strict=True)) | self.options

    def peers(self) -> dict[str, Expression]:
        _, stock, names, products = self._program

        def run(a: Tensor, b: Tensor, **inputs: Tensor) -> Tensor:
            return stock(*(a @ b).chunk(products, -1), *map(inputs.get, names))[0]

        return {"matmul, then each op": run}

    @property
    def _program(self) -> _Program:
        return _PROGRAMS[self.shape.epilogue]

    def _sizes(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        sizes = super()._sizes()
        result = (*sizes["a"][0][:-1], self.shape.n), self.dtype
        return sizes | dict.fromkeys(self._program.inputs, result)

    def _call(self, inputs: Inputs) -> tuple[Tensor, Any, Callable[..., Results], list[Tensor]]:
        function, _, names, products = self._program
        b = inputs["b"] if products == 1 else inputs["b"].chunk(products, -1)
        return inputs["a"], b, function, [inputs[name] for name in names]
