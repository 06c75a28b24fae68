"""The large parts of a language model as fused blocks, and `patch`, which puts them in a model."""

from .experts import mixture_of_experts
from .loss import linear_cross_entropy
from .mlp import gated_mlp
from .patching import patch, unpatch

__all__ = ["gated_mlp", "linear_cross_entropy", "mixture_of_experts", "patch", "unpatch"]
