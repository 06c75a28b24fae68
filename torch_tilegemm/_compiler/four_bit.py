"""bitsandbytes' 4-bit ops become plain products of a decoded weight, which the later passes know.

A product that we run then gets the codes, so the weight is never decoded in the graph.
"""

from typing import Any

import torch
from torch import fx

from .._ops.binding import ops
from .._ops.quantized_weight import (
    BITSANDBYTES_TABLES,
    GROUPS,
    encoding_text,
    format_text,
    put_together,
)
from .._program.trace.isolation import isolated
from .._pytorch.arguments import named
from .._routing.standing import standing
from . import edits
from .nodes import CAST, example, hint
from .operands import is_turned

aten = torch.ops.aten


def expose_weights(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if _is_theirs(node, "gemm_4bit"):
            _expose_forward(node, named(node.target, node.args, node.kwargs))
        elif node.target is aten.mm.default:
            _expose_backward(node)
    graph.eliminate_dead_code()


def weight_of(node: Any) -> Any:
    """A QuantizedWeight whose parts are nodes, if the node is one's values, or else the node."""
    if is_turned(node) and not isinstance(weight := weight_of(node.args[0]), fx.Node):
        return weight.mT
    return (
        put_together(node.args[:1], *node.args[1:3])[0]
        if node.target is ops._decode.default
        else node
    )


def _expose_forward(node: fx.Node, given: dict[str, Any]) -> None:
    x, scales = given["A"], [given["absmax"]]
    if given["absmax_8bit"] is not None:
        scales = [given[it] for it in ("absmax_8bit", "absmax_code", "absmax", "absmax_offset")]
    if weight := _decoded(node, x, given["B"], scales, given["shapeB"], given, is_transposed=True):
        rows = edits.reshaped(node, x, (example(x).shape[:-1].numel(), given["shapeB"][1]))
        bias = () if given["bias"] is None else (given["bias"],)
        product = edits.call(
            node, aten.addmm.default if bias else aten.mm.default, *bias, rows, weight
        )
        node.replace_all_uses_with(edits.reshaped(node, product, example(node).shape))


def _expose_backward(product: Any) -> None:
    gradient, source = product.args
    source = source.args[0] if source.target is CAST else source
    if not _is_theirs(source, "dequantize_4bit"):
        return
    given = named(source.target, source.args, source.kwargs)
    scales = _nested(given["absmax"]) or [given["absmax"]]
    if weight := _decoded(product, gradient, given["A"], scales, given["shape"], given, False):
        product.args = gradient, weight


def _nested(scales: Any) -> list[fx.Node] | None:
    """The parts that they are computed from."""
    if scales.target is not aten.add.Tensor or scales.kwargs:
        return None
    spread, offset = scales.args
    if not _is_theirs(spread, "dequantize_blockwise") or not isinstance(offset, fx.Node):
        return None
    stored, factors, values, run, _ = spread.args
    fits = run == 256 and all(
        example(it).dtype == torch.float32 for it in (spread, factors, offset)
    )
    return [stored, values, factors, offset] if fits and example(offset).dim() == 0 else None


def _decoded(
    before: fx.Node,
    a: fx.Node,
    stored: fx.Node,
    scales: list[fx.Node],
    shape: Any,
    given: dict[str, Any],
    is_transposed: bool,
) -> fx.Node | None:
    """None for a form that we don't take, or where the product would be slower with us."""
    group, table, x = given["blocksize"], BITSANDBYTES_TABLES.get(given["quant_type"]), example(a)
    if not table or group not in GROUPS or len(shape) != 2 or {*map(type, shape)} != {int}:
        return None
    (lines, length), codes = shape, example(stored)
    rows, has_bytes = (
        hint(x.shape[:-1].numel()),
        hint(2 * codes.numel() * codes.itemsize) == lines * length,
    )
    if length % group or not has_bytes or not rows or not (x.itemsize == 2 or x.is_cpu):
        return None
    with isolated():
        weight = torch.empty(shape, dtype=x.dtype, device="meta")
        weight = weight.T if is_transposed else weight
        if not standing(weight.new_empty(rows, len(weight)), weight, x.device).keeps_up:
            return None

    if codes.dtype != torch.uint8:
        stored = edits.call(
            before, aten.view.dtype, edits.reshaped(before, stored, (codes.numel(),)), torch.uint8
        )
    parts = [edits.reshaped(before, scales[0], (lines, length // group)), *scales[1:]]
    encodings = encoding_text(format_text(table, high_first=True), is_transposed, len(parts) > 1)
    codes = edits.reshaped(before, stored, (lines, length // 2))
    return edits.call(before, ops._decode.default, codes, encodings, parts, x.dtype)


def _is_theirs(node: Any, name: str) -> bool:
    return str(getattr(node, "target", "")) == f"bitsandbytes.{name}.default"
