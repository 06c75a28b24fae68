"""Runs a layer compiled while it trains.

A checkpoint around a compiled layer runs all of it again. Inside the graph, it recomputes only what
backward reads, which spares the last product. So a layer's own checkpoint moves there if it can.
"""

import copy
import functools
import gc
import threading
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .._program.trace.isolation import never_compiled
from .conditions import watcher
from .override import Method, Override
from .record import Part


class _Postponed(threading.local):
    """A checkpoint on its way from a layer's call to its forward."""

    checkpoint: tuple[nn.Module, Method] | None = None


_postponed = _Postponed()


class CompiledLayer(Override):
    """All copies of a layer share one."""

    def __init__(self, part: Part) -> None:
        self.part = part
        self._compiled: dict[bool, Any] = {}
        self._takes_checkpoint = True

    def checkpoint(self, stock: Method, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        may_move = self._takes_checkpoint and not kwargs and "forward" not in vars(module)
        if not may_move or not _is_usual(stock, args[1:]) or watcher() or _obstacle(module):
            return stock(*args, **kwargs)
        outer, _postponed.checkpoint = _postponed.checkpoint, (module, stock)
        try:
            return args[0](*args[1:])
        finally:
            _postponed.checkpoint = outer

    def forward(self, stock: Method, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            if not watcher():
                from .compiled import note_in_graph

                note_in_graph(self.part)
            return stock(module, *args, **kwargs)
        if _postponed.checkpoint and _postponed.checkpoint[0] is module:
            theirs, _postponed.checkpoint = _postponed.checkpoint[1], None
            return self._run_checkpointed(theirs, stock, module, args, kwargs)
        # Not by the grad mode: a reentrant checkpoint's two passes must draw the same masks.
        if not module.training:
            return stock(module, *args, **kwargs)
        if reason := watcher() or _obstacle(module):
            self.part.note(f"ran as it is: {reason}")
            return stock(module, *args, **kwargs)
        return self._run(stock, module, args, kwargs)

    def _run_checkpointed(
        self, theirs: Method, stock: Method, module: nn.Module, args: Any, kwargs: Any
    ) -> Any:
        from .compiled import REFUSALS

        try:
            return self._run(stock, module, args, kwargs, checkpoints=True)
        except REFUSALS:  # While tracing, and so before any of it has run.
            self._takes_checkpoint = False
            self.part.note("its checkpoint stays outside the graph, and so recomputes all of it")
        return theirs(functools.partial(self.forward, stock, module, **kwargs), *args)

    def _run(
        self, stock: Method, module: nn.Module, args: Any, kwargs: Any, checkpoints: bool = False
    ) -> Any:
        if checkpoints not in self._compiled:
            from .compiled import Compiled

            self._compiled[checkpoints] = Compiled(self.part, checkpoints)
        graphs_compiled, graphs_run = self.part.graphs_compiled, self.part.graphs_run
        output = self._compiled[checkpoints](stock, module, args, kwargs)
        if self.part.graphs_compiled > graphs_compiled:
            gc.collect()  # Dynamo's garbage would keep this step's KV cache and autograd graph.
        if self.part.graphs_run == graphs_run:
            self.part.note("ran as it is: Dynamo compiled nothing, or had compiled it too often")
        self._watch(output)
        return output

    @never_compiled
    def _watch(self, output: Any) -> None:
        leaves = [output] if type(output) is Tensor else torch.utils._pytree.tree_leaves(output)
        for leaf in leaves:
            if type(leaf) is Tensor:
                self.part.record.watch_backward(leaf)

    def __deepcopy__(self, memo: dict[int, Any]) -> "CompiledLayer":
        return CompiledLayer(copy.deepcopy(self.part, memo))


def _is_usual(function: Any, inputs: Any) -> bool:
    """Whether it is PyTorch's checkpoint with no policy, and so means the same inside a graph."""
    options = getattr(function, "keywords", {})
    if getattr(function, "func", function) is not checkpoint or options.keys() - {"use_reentrant"}:
        return False
    # A reentrant one gives no gradients at all unless an input has one.
    has_gradient = any(isinstance(it, Tensor) and it.requires_grad for it in inputs)
    return torch.is_grad_enabled() and (has_gradient or options.get("use_reentrant") is False)


def _obstacle(module: nn.Module) -> str | None:
    if module.__dict__.get("_is_replica"):
        return "it is a replica of DataParallel's"
    if hasattr(module, "ds_id"):
        return "ZeRO-3 gathers its parameters module by module"
    return None
