"""Accumulates the weight gradients of a bfloat16 layer in float32, with gemm_.

Over many micro-batches a bfloat16 `.grad` loses the small contributions. `gemm_` adds each product
to a float32 buffer straight from the kernel's float32 sums: no rounding, no temporary, no extra
pass over memory.
"""

from typing import Any

import torch
from torch import Tensor

import torch_tilegemm

MICRO_BATCHES = 128


class AccumulatingLinear(torch.autograd.Function):
    """`x @ weight.T`, whose weight gradient is added to `total` and not to `weight.grad`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, total: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.total = total
        return torch_tilegemm.gemm(x, weight.t())

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, None]:
        x, weight = ctx.saved_tensors
        torch_tilegemm.gemm_(ctx.total, gradient.t(), x)
        x_gradient = torch_tilegemm.gemm(gradient, weight) if ctx.needs_input_grad[0] else None
        return x_gradient, None, None


def main() -> None:
    torch.manual_seed(0)
    weight = torch.randn(128, 64, dtype=torch.bfloat16, requires_grad=True)
    total = torch.zeros(weight.shape, dtype=torch.float32)
    exact = torch.zeros(weight.shape, dtype=torch.float64)

    for _ in range(MICRO_BATCHES):
        x = torch.randn(32, 64, dtype=torch.bfloat16)
        gradient = torch.randn(32, 128, dtype=torch.bfloat16)
        torch.nn.functional.linear(x, weight).backward(gradient)
        AccumulatingLinear.apply(x, weight, total).backward(gradient)
        exact += gradient.double().t() @ x.double()

    print(f"Relative error of the weight gradient after {MICRO_BATCHES} micro-batches")
    for name, result in (("bfloat16 .grad", weight.grad), ("gemm_ into float32", total)):
        print(f"  {name:20}{torch.dist(result.double(), exact) / exact.norm():.1e}")


if __name__ == "__main__":
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        main()
