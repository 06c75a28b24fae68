"""The large parts of a language model as fused blocks."""

from .._ops.binding import FORMULA_OPS, ops
from .experts import mixture_of_experts
from .loss import linear_cross_entropy
from .mlp import gated_mlp

__all__ = [
    "GEMM_OPS",
    "gated_mlp",
    "linear_cross_entropy",
    "mixture_of_experts",
]

GEMM_OPS = (
    *FORMULA_OPS,
    ops._fused_gemm.default,
    ops._encoded_gemm.default,
    ops._gated_mlp_forward.default,
    ops._experts_forward.default,
    ops._loss_and_gradients.default,
    ops._logit_statistics.default,
)
"""Every overload that returns a product, for selective activation checkpointing to save."""
