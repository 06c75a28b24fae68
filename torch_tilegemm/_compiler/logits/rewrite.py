"""In Dynamo's graph, a linear layer and its cross-entropy become the fused loss.

Logits that the graph returns as well leave it as their operands, and become lazy outside.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from ..._blocks.arguments import FLOATING_TYPES
from ..._ops.binding import ops
from ..nodes import arguments_of, example, hint, is_plain, leads_to, name_of, proxies
from .form import Form, is_worth_fusing
from .lazy import Listener, lazy_logits, snapshots

OUTPUT_LAYER = "tilegemm_output_layer"
"""In a node's `meta`, where `patch` knows it for one. The value is a `Listener`."""

Finish = Callable[[list[Any]], list[Any]]
"""From the rewritten graph's outputs to the original's."""

_LINEAR = ("input", "weight", "bias")
_LOSS = ("input", "target", "weight", "size_average", "ignore_index", "reduce", "reduction")


def fuse_losses(module: fx.GraphModule, may_return_lazily: bool) -> list[Finish]:
    """The caller applies what this returns, the last one first."""
    finishes = []
    for node in module.graph.find_nodes(op="call_function", target=functional.linear):
        head = _Head(node)
        if head.follow() and (may_return_lazily or not head.returned):
            head.fuse_losses()
            finishes += [head.return_lazily()] if head.returned else []
        head.erase_unused()
    module.recompile()
    return finishes


class _Head:
    def __init__(self, linear: fx.Node) -> None:
        self._linear, self._graph = linear, linear.graph
        self._operands = [arguments_of(linear, _LINEAR).get(name) for name in _LINEAR]
        self._proxies = functools.partial(
            proxies, tracer=fx.proxy.GraphAppendingTracer(self._graph)
        )
        self._before = set(self._graph.nodes)
        self._forms: dict[fx.Node, Form] = {}
        self._losses: list[fx.Node] = []
        self.returned: list[fx.Node] = []

    def follow(self) -> bool:
        """Whether nothing reads the logits but losses, and the graph's caller."""
        linear, (tokens, weight, bias) = self._linear, self._operands
        logits, given = example(linear), [example(it) for it in self._operands if it is not None]
        if not all(map(is_plain, given)) or logits.dtype not in FLOATING_TYPES:
            return False
        # An op that writes to the weight or the bias might come before the loss.
        if given[1].dim() != 2 or logits.dim() < 2 or any(it._version for it in given[1:]):
            return False
        count, words = hint(math.prod(logits.shape[:-1])), hint(logits.shape[-1])
        if not count or not words or not is_worth_fusing(count, words, logits.device):
            return False
        with self._graph.inserting_before(linear):
            tokens, weight, bias = self._proxies((tokens, weight, bias))
            form = Form(torch.clone(tokens), weight, bias, logits.dtype)
            self._forms[linear] = form.detached() if logits.is_leaf else form
        steps = [linear]
        for step in steps:
            for user in list(step.users):
                if not self._admit(step, user):
                    return False
                steps += [user] if user in self._forms else []
        return bool(self._losses) or OUTPUT_LAYER in linear.meta

    def _admit(self, step: fx.Node, user: fx.Node) -> bool:
        form, name = self._forms[step], name_of(user)
        if user.op == "output":
            self.returned.append(step)
            return True
        if name in ("size", "sym_size", "dim"):
            return True
        if user.target is functional.cross_entropy:
            options = fx.map_arg(_loss_arguments(user), example)
            tensors = [it for it in options.values() if isinstance(it, Tensor)]
            self._losses.append(user)
            is_input = _loss_arguments(user)["input"] is step and all(map(is_plain, tensors))
            return is_input and form.takes(example(step), options["target"], options)
        arguments = list(
            user.args[::-1] if name == "mul" and user.args[0] is not step else user.args
        )
        if not isinstance(example(user), Tensor) or arguments[0] is not step or name.endswith("_"):
            return False
        if user.kwargs and name not in ("to", "contiguous"):
            return False
        with self._graph.inserting_before(user):
            after = form.after(name, self._proxies(arguments[1:]), example(step), example(user))
        if after:
            self._forms[user] = after
        return after is not None

    def fuse_losses(self) -> None:
        for node in self._losses:
            options = _loss_arguments(node)
            form, options = self._forms[options["input"]], self._proxies(options)
            with self._graph.inserting_before(node):
                op = ops._loss_of_logits.default
                loss = form.loss(op, options["target"], options, example(node).dtype).node
            loss.meta = node.meta
            node.replace_all_uses_with(loss)
            self._graph.erase_node(node)

    def return_lazily(self) -> Finish:
        output = self._graph.output_node()
        results = list(output.args[0])  # type: ignore[arg-type]
        steps = [it for it in self._forms if leads_to(it, self.returned)]
        read = [it for step in steps[1:] for it in step.all_input_nodes if it not in self._forms]
        read += [self._forms[self._linear].tokens.node, *filter(None, self._operands[1:])]
        places: dict[int, Any] = {
            place: it for place, it in enumerate(results) if it in self._forms
        }
        output.args = ((*[None if it in self._forms else it for it in results], *read),)

        # The nodes are about to be erased, which empties them.
        calls: list[Any] = [(it, it.op, it.target, it.args, it.kwargs) for it in steps[1:]]
        trains = {it: not example(it).is_leaf for it in steps}
        linear, dtype = self._linear, example(self._linear).dtype
        operands: Any = self._forms[linear].tokens.node, *self._operands[1:]
        listener: Listener = linear.meta.get(OUTPUT_LAYER, lambda _: None)
        passes_by = any(trains.values()) and bool(self._losses)

        def finish(outputs: list[Any]) -> list[Any]:
            values = dict(zip(read, outputs[len(results) :], strict=True))
            with torch.set_grad_enabled(trains[linear]):
                x, weight, bias = snapshots(*fx.map_arg(operands, values.__getitem__))
                values[linear] = lazy_logits(x, weight, bias, dtype, listener, passes_by)
            for node, op, target, args, kwargs in calls:
                args, kwargs = fx.map_arg((args, kwargs), values.__getitem__)
                call = getattr(Tensor, target) if op == "call_method" else target
                with torch.set_grad_enabled(trains[node]):
                    values[node] = call(*args, **kwargs)
            return [values[places[i]] if i in places else outputs[i] for i in range(len(results))]

        return finish

    def erase_unused(self) -> None:
        for node in reversed(self._graph.nodes):
            if not node.users and (node in self._forms or node not in self._before):
                self._graph.erase_node(node)


def _loss_arguments(node: fx.Node) -> dict[str, Any]:
    return arguments_of(node, (*_LOSS, "label_smoothing"))
