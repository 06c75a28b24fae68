"""Finds the graphs in which splitting a reduction would only cost a launch.

Inductor sums even a few hundred rows in two kernels, as for the gradient of a bias or of a norm's
weight. A model with so few rows waits for the host.
"""

from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from .nodes import example, is_reduction, nodes_in

_FEW_ROWS = 1024
_UNSPLIT_LINE = 8192  # Up to this length, Inductor does not split along a line either.


def are_short(module: fx.GraphModule) -> bool:
    return all(_is_short(it) for it in nodes_in(module) if is_reduction(it))


def _is_short(node: fx.Node) -> bool:
    values, result = example(node.args[0]), tree_leaves(example(node))[0]
    if not isinstance(values, Tensor) or not isinstance(values.numel(), int):
        return False  # The next input may be far longer.
    is_along_lines = node.args[1:2] in (([-1],), ([values.dim() - 1],)) and values.is_contiguous()
    return bool(values.numel() <= result.numel() * (_UNSPLIT_LINE if is_along_lines else _FEW_ROWS))
