"""Linear layers on `gemm`. Their state dicts are `torch.nn.Linear`'s."""

import torch
from torch import Tensor

from ._ops import ops
from .reference import TRANSFORMS

__all__ = ["FusedLinear", "Linear"]

_gemm = ops.gemm.default


class Linear(torch.nn.Linear):
    """`torch.nn.Linear`, with the forward pass and both gradients on our kernels."""

    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = _gemm(input, self.weight.t(), bias=self.bias)
        return output


class FusedLinear(torch.nn.Module):
    """`activation(linear(input))` in one kernel. `activation` is one of `gemm`'s names.

    It is no subclass of `torch.nn.Linear`, because code that finds a Linear and multiplies by its
    `weight` would skip the activation.
    """

    bias: torch.nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str,
    ) -> None:
        super().__init__()
        if activation not in TRANSFORMS:
            raise ValueError(
                f"activation is {activation!r}, but must be one of {', '.join(TRANSFORMS)}"
            )
        self.in_features = in_features
        self.out_features = out_features
        self.activation = activation
        plain = torch.nn.Linear(in_features, out_features, bias, device, dtype)
        self.weight = plain.weight
        self.register_parameter("bias", plain.bias)

    def reset_parameters(self) -> None:
        torch.nn.Linear.reset_parameters(self)  # type: ignore[arg-type]

    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = _gemm(input, self.weight.t(), bias=self.bias, activation=self.activation)
        return output

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, activation={self.activation!r}"
        )
