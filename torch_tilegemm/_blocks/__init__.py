"""The large parts of a language model as fused blocks."""

from .experts import mixture_of_experts
from .loss import linear_cross_entropy
from .mlp import gated_mlp

__all__ = ["gated_mlp", "linear_cross_entropy", "mixture_of_experts"]
