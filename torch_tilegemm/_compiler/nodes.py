"""Small questions about the nodes of a graph, Dynamo's or ATen's."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensor

aten = torch.ops.aten

RESHAPES = (aten.view.default, aten.reshape.default, aten._unsafe_view.default)
CAST = torch.ops.prims.convert_element_type.default


def modules_in(module: fx.GraphModule) -> list[fx.GraphModule]:
    """Itself, and those of its subgraphs, such as a checkpoint's."""
    return [it for it in module.modules() if isinstance(it, fx.GraphModule)]


def nodes_in(module: fx.GraphModule) -> list[fx.Node]:
    return [node for it in modules_in(module) for node in it.graph.nodes]


def example(node: Any) -> Any:
    """The fake value of a node. Anything else stands for itself."""
    if not isinstance(node, fx.Node):
        return node
    return node.meta["example_value"] if "example_value" in node.meta else node.meta.get("val")


def is_plain(value: object) -> bool:
    """Subclasses, such as DTensor and quantised weights, know PyTorch's ops but not ours."""
    return (
        isinstance(value, FakeTensor)
        and not value.is_nested
        and value.layout == torch.strided
        and value.device.type in ("cuda", "cpu")
    )


def is_reduction(node: fx.Node) -> bool:
    return torch.Tag.reduction in getattr(node.target, "tags", ())


def hint(size: Any) -> int | None:
    """The size in the call that is being compiled. It may steer a choice, but never a meaning."""
    return size.node.hint if isinstance(size, torch.SymInt) else size  # type: ignore[no-any-return]


def hinted(x: Tensor) -> Tensor | None:
    """A meta tensor with the layout that `x` has in the call that is being compiled."""
    sizes, strides = [*map(hint, x.shape)], [*map(hint, x.stride())]
    if None in sizes or None in strides:
        return None
    return torch.empty_strided(sizes, strides, dtype=x.dtype, device="meta")  # type: ignore[arg-type]


def are_equal(first: Any, second: Any) -> bool:
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # It loads SymPy.

    return statically_known_true(first == second)


def have_one_shape(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(are_equal, first, second))


def scaling_of(node: Any) -> tuple[Any, Any] | None:
    """The tensor that it only scales, and the factor: a number, or a node with no dimension."""
    if node.target is aten.neg.default:
        return node.args[0], -1
    if node.target is aten.div.Tensor and type(node.args[1]) in (int, float) and node.args[1]:
        pairs = [(node.args[0], 1 / node.args[1])]
    elif node.target in (aten.mul.Tensor, aten.mul.Scalar):
        pairs = [node.args, node.args[::-1]]
    else:
        return None
    for x, factor in pairs:
        value, by = example(x), example(factor)
        is_factor = type(by) in (int, float) or (isinstance(by, Tensor) and by.dim() == 0)
        if (
            is_factor
            and isinstance(value, Tensor)
            and value.dim()
            and value.dtype == example(node).dtype
        ):
            return x, factor
    return None


def name_of(node: fx.Node) -> str:
    """Of what it calls, be that a function, a method or an op."""
    if not node.op.startswith("call"):
        return ""
    target = getattr(node.target, "overloadpacket", node.target)
    return target if isinstance(target, str) else getattr(target, "__name__", "")


def leads_to(node: fx.Node, others: Sequence[fx.Node]) -> bool:
    """Whether one of the others is it, or depends on it."""
    later, last = {node}, max(others)
    while node < last:
        node = node.next
        if not later.isdisjoint(node.all_input_nodes):
            later.add(node)
    return not later.isdisjoint(others)


def arguments_of(node: fx.Node, names: Sequence[str]) -> dict[str, Any]:
    return dict(zip(names, node.args, strict=False)) | dict(node.kwargs)


def proxies(values: Any, tracer: fx.proxy.GraphAppendingTracer) -> Any:
    """Calls on them add nodes to the tracer's graph."""
    proxy: Any = functools.partial(fx.Proxy, tracer=tracer)
    return fx.map_arg(values, proxy)
