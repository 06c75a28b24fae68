"""Hand-written CUDA and HIP GEMM kernels for PyTorch.

Importing the package registers `torch.ops.tilegemm.gemm`, `gemm_` and `grouped_gemm`.
"""

from . import _library
from ._version import __version__ as __version__

if not _library.command_needs_no_ops():
    from . import _pytorch, nn, reference
    from ._blocks import (
        GEMM_OPS,
        gated_mlp,
        linear_cross_entropy,
        mixture_of_experts,
    )
    from ._ops.api import fused_gemm, gemm, gemm_, grouped_gemm
    from ._ops.float8 import quantize
    from ._ops.four_bit import quantize_weight
    from ._ops.plans import Plan, Tile, explain, tiles
    from ._ops.quantized_weight import QuantizedWeight
    from ._patch import patch, summary, unpatch
    from ._routing.compare import Comparison, compare
    from ._routing.policy import disable, enable, enabled
    from ._routing.report import Report, report

    _pytorch.register()

__all__ = [
    "GEMM_OPS",
    "Comparison",
    "Plan",
    "QuantizedWeight",
    "Report",
    "Tile",
    "compare",
    "disable",
    "enable",
    "enabled",
    "explain",
    "fused_gemm",
    "gated_mlp",
    "gemm",
    "gemm_",
    "get_include",
    "grouped_gemm",
    "linear_cross_entropy",
    "mixture_of_experts",
    "nn",
    "patch",
    "quantize",
    "quantize_weight",
    "reference",
    "report",
    "summary",
    "tiles",
    "unpatch",
]


def get_include() -> str:
    """The folder of the device headers, to put on the include path of your own kernels."""
    return str(_library.include_dir())
