"""Hand-written CUDA and HIP GEMM kernels for PyTorch.

Importing the package registers `torch.ops.tilegemm.gemm`, `gemm_` and `grouped_gemm`.
"""

from . import _library

if not _library.command_needs_no_ops():
    from . import reference
    from ._ops import gemm, gemm_, grouped_gemm
    from ._plans import Plan, Tile, explain, tiles

__all__ = [
    "Plan",
    "Tile",
    "explain",
    "gemm",
    "gemm_",
    "get_include",
    "grouped_gemm",
    "reference",
    "tiles",
]


def get_include() -> str:
    """The folder of the device headers, to put on the include path of your own kernels."""
    return str(_library.include_dir())
