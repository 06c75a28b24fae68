"""Makes a program of a region, by running its nodes under the tracer.

As in Inductor, casts between floats of up to 32 bits round only where a value is stored.
Activations arrive decomposed, and are folded back into forms that cost a kernel less.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from .._ops.call import bare
from .._ops.operands import AUTOCAST_DTYPES, wide_type
from .._program.trace import TraceKey
from .._program.trace.function import traced
from .nodes import CAST, RESHAPES, example, name_of
from .region import FILLS, Region

aten = torch.ops.aten


def program_of(region: Region, results: Sequence[fx.Node]) -> str:
    """Raises a `Refusal` if the table lacks one of the ops."""

    def epilogue(*stand_ins: Tensor) -> list[Tensor]:
        count = len(region.products)
        replay = _Replay(dict(zip(region.inputs, stand_ins[count:], strict=True)))
        for node, sums in zip(region.products, stand_ins, strict=False):
            has_bias = node.target is aten.addmm.default
            replay.values[node] = sums + replay.of(node.args[0]) if has_bias else sums
        return [
            replay.of(it.args[0]).sum(-2) if it in region.column_sums else replay.of(it)
            for it in results
        ]

    dtype = example(region.products[0]).dtype
    kinds, dtypes = (tuple(example(it).dtype for it in nodes) for nodes in (region.inputs, results))
    key = TraceKey(wide_type(dtype), len(region.products), kinds, dtype, dtypes)
    return traced(epilogue, None, key, []).text


def bare_program(dtype: torch.dtype) -> str:
    return traced(bare, None, TraceKey(wide_type(dtype), 1, (), dtype, (dtype,)), []).text


class _Replay:
    def __init__(self, values: dict[fx.Node, Tensor]) -> None:
        self.values, self.inputs = values, set(values)

    def of(self, node: Any) -> Any:
        if node not in self.values:
            folded = self._folded(node)
            self.values[node] = self._plain(node) if folded is None else folded
        return self.values[node]

    def _plain(self, node: fx.Node) -> Any:
        dtype = example(node).dtype
        dtype = torch.float32 if dtype in AUTOCAST_DTYPES else dtype
        if name_of(node) in FILLS:
            value = torch.tensor(node.args[-1], dtype=example(node).dtype, device="cpu")
            return value.to(dtype)
        if node.target in RESHAPES or node.target is CAST or name_of(node) == "clone":
            return self.of(node.args[0]).to(dtype)
        given: Any = node.args, node.kwargs
        args, kwargs = fx.map_arg(given, self.of)
        if name_of(node) == "fma":
            return args[0] * args[1] + args[2]
        return node.target(*args, **kwargs)  # type: ignore[operator]

    def _folded(self, node: fx.Node) -> Any:
        """Only where nothing cancels: erf(u) alone would lose its small values as 2 Phi - 1."""
        x = self._match(node, "add", ..., 1)
        if u := self._match(x, "erf", ...):
            x = self._times(u, math.sqrt(2))
            with torch._C._AutoDispatchBelowAutograd():  # Autograd would turn it into erf again.
                return 2 * aten.special_ndtr(x)
        if u := self._match(x, "tanh", ...):
            return 2 * self._times(u, 2).sigmoid()
        if u := self._match(self._squared(self._match(node, "sub", 1, ...)), "tanh", ...):
            sigmoid = self._times(u, 2).sigmoid()
            return 4 * (sigmoid * (1 - sigmoid))
        if x := self._match(node, "reciprocal", ...):
            return self._sigmoid(x)
        if self._is(node, "div") and isinstance(node.args[0], fx.Node):
            sigmoid = self._sigmoid(node.args[1])
            return None if sigmoid is None else self.of(node.args[0]) * sigmoid
        return None

    def _sigmoid(self, denominator: Any) -> Any:
        """For 1 / (exp(-x) + 1)."""
        x = self._match(
            self._match(self._match(denominator, "add", ..., 1), "exp", ...), "neg", ...
        )
        return None if x is None else self.of(x).sigmoid()

    def _times(self, node: Any, factor: float) -> Any:
        if self._is(node, "mul") and type(node.args[1]) in (int, float):
            return self._times(node.args[0], factor * node.args[1])
        return self.of(node) * (1.0 if math.isclose(factor, 1, rel_tol=1e-12) else factor)

    def _squared(self, node: Any) -> Any:
        return node.args[0] if self._is(node, "mul") and node.args[0] is node.args[1] else None

    def _match(self, node: Any, name: str, *pattern: Any) -> Any:
        """The argument that stands where `pattern` has its dots, or None."""
        if not self._is(node, name) or len(node.args) != len(pattern):
            return None
        for args in (node.args, node.args[::-1])[: 1 + (name == "add")]:
            pairs = zip(args, pattern, strict=True)
            if all(isinstance(x, fx.Node) if y is ... else x == y for x, y in pairs):
                return args[pattern.index(...)]
        return None

    def _is(self, node: Any, name: str) -> bool:
        """An input is opaque, whatever computed it."""
        is_computed = isinstance(node, fx.Node) and node not in self.inputs
        return (
            is_computed
            and name_of(node) == name
            and not node.kwargs
            and example(node).is_floating_point()
        )
