"""`patch`'s own use of Dynamo. Importing this loads the compiler."""

import functools
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._C._dynamo import eval_frame
from torch._dynamo.comptime import ComptimeContext, comptime
from torch._dynamo.exc import FailOnRecompileLimitHit, RestartAnalysis, TorchDynamoException
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils.checkpoint import checkpoint

from .._build.driver import say
from .._compiler import backend
from .._compiler.backend import Backend
from .._compiler.logits.rewrite import OUTPUT_LAYER
from .._compiler.nodes import example
from .._ops.operands import PLAIN_CLASSES
from . import escapes, kv_cache
from .override import Method
from .record import Part

INDUCTOR_DEVICES = {"cuda"}
"""Elsewhere no speed is to be had, so the rewritten graphs run op by op."""

REFUSALS = TorchDynamoException, FailOnRecompileLimitHit
"""Of a layer with its checkpoint inside, which must be one compiled graph."""

_PLAIN = (*PLAIN_CLASSES, FakeTensor)
_DYNAMO_SETTINGS = {
    "skip_nnmodule_hook_guards": False,  # Or a hook that is added later would never run.
    "suppress_errors": True,
}
# The `kernels` library sets and resets a variable around each attention.
_CHECKPOINT_SETTINGS = _DYNAMO_SETTINGS | {"skip_fwd_side_effects_in_bwd_under_checkpoint": True}
_AUTOGRAD_SETTINGS = {
    "force_non_lazy_backward_lowering": True,  # A failure in backward would be too late to mend.
    "donated_buffer": False,  # It rules out retain_graph=True.
}


def _run_layer(stock: Method, module: nn.Module, args: Any, kwargs: Any) -> Any:
    return stock(module, *args, **kwargs)


def _run_checkpointed(stock: Method, module: nn.Module, args: Any, kwargs: Any) -> Any:
    return checkpoint(lambda: stock(module, *args, **kwargs), use_reentrant=False)


class Compiled:
    def __init__(self, part: Part, checkpoints: bool = False) -> None:
        # Dynamo limits the compilations of one code object, so each kind of layer gets its own.
        name = f"_run_layer_{id(self)}"
        code = (_run_checkpointed if checkpoints else _run_layer).__code__.replace(co_name=name)
        compiler = functools.partial(_compile, part, checkpoints)
        own = types.FunctionType(code, globals(), name)
        self._run = torch.compile(own, backend=compiler, fullgraph=checkpoints)
        settings = _CHECKPOINT_SETTINGS if checkpoints else _DYNAMO_SETTINGS
        # `config.patch` would cost each layer as much host time as a product.
        self._apply_settings = torch._dynamo.config._make_closure_patcher(**settings)

    def __call__(self, stock: Method, module: nn.Module, args: Any, kwargs: Any) -> Any:
        args, kwargs = kv_cache.with_own_layer(module, args, kwargs)
        undo = self._apply_settings(), _with_indices(torch.compiler.config.dynamic_sources)()
        # The oldest graph that fits must win, or a checkpoint might be recomputed by another one.
        eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]
        try:
            return self._run(stock, module, args, kwargs)
        finally:
            eval_frame._set_lru_cache(True)  # type: ignore[attr-defined]
            for step in undo:
                step()


@functools.cache
def _with_indices(sources: str) -> Any:
    config: Any = torch.compiler.config
    return config._make_closure_patcher(dynamic_sources=f"{sources},{kv_cache.INDICES}".lstrip(","))


def note_in_graph(part: Part, event: str = "", logits: Any = None) -> None:
    """While Dynamo traces a patched module: has the graph rewritten, whoever is compiling it."""
    comptime(_adopt)


def _adopt(context: ComptimeContext) -> None:
    def local(name: str) -> Any:
        return context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker().realize()

    part, event, logits = local("part").value, local("event").as_python_constant(), local("logits")
    graph = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output
    if not isinstance(graph.compiler_fn, _Compiler):
        graph.compiler_fn = _Compiler(part, graph.compiler_fn)
    graph.compiler_fn.events.append((part, event))
    if logits.is_tensor():
        logits.as_proxy().node.meta[OUTPUT_LAYER] = part.on_logits


class _Compiler:
    """Compiles one graph, and tells the record once that has run."""

    def __init__(self, part: Part, theirs: Any = None, checkpoints: bool = False) -> None:
        """`theirs` is what Dynamo would have called."""
        self._part, self._theirs, self._checkpoints = part, theirs, checkpoints
        self.events: list[tuple[Part, str]] = []

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        part, events = self._part, self.events
        ours, compiler = Backend(), self._theirs or self._or_as_it_is
        inner = getattr(compiler, "_torchdynamo_orig_backend", None)
        function = getattr(inner, "compiler_fn", None)
        if getattr(function, "func", None) is _compile:
            part, checkpoints = function.args  # type: ignore[union-attr]
            compiler = _Compiler(part, checkpoints=checkpoints)._or_as_it_is
        elif function is backend.compile_graph:
            given = inner.kwargs  # type: ignore[union-attr]
            ours, settings = backend.configured(given.get("mode"), given.get("options", {}))
            compiler = functools.partial(backend.with_inductor, settings)
        elif type(inner) is torch._TorchCompileInductorWrapper:
            compiler = functools.partial(backend.with_inductor, inner.config)
        ours.keeps_logits |= part.record.keeps_logits
        compiled = ours.compile(compiler, module, inputs)
        part.graphs_compiled += 1
        events += [(part, "compiled"), *((part, f"{n} x {it}") for it, n in ours.notes.items())]

        def run(*args: Any) -> Any:
            part.graphs_run += 1
            while events:
                owner, event = events.pop(0)
                owner.note(event or "compiled")
            return compiled(*args)

        return run

    def _or_as_it_is(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        part = self._part
        if part.record.verbose and not part.events:
            say(f"compiling {part.name}. That takes some seconds, and is cached on disk.")
        tensors = [it for it in inputs if isinstance(it, Tensor)]
        # Such a subclass gives ops a meaning of its own, which the compiled ones would lose.
        if not all(map(_has_stock_ops, tensors)):
            self._leave("as a tensor subclass takes part")
            return functools.partial(_run_as_traced, module)
        if escapes.needs_each_step(module.graph) or (self._checkpoints and escapes.names()):
            self._leave("as it keeps a value that has a gradient")
            return module.forward
        devices = {it.device.type for it in tensors}
        try:
            with torch._functorch.config.patch(_AUTOGRAD_SETTINGS):
                if devices.isdisjoint(INDUCTOR_DEVICES):
                    return backend.without_inductor(module, inputs)
                return backend.with_inductor(_for_any_length(module), module, inputs)
        except RestartAnalysis:
            raise
        except Exception as error:
            reason = " ".join(str(error).split())[:200] or repr(error)
        self._leave(f"after: {reason}")
        if not part.record.has_warned:
            part.record.has_warned = True
            warnings.warn(f"torch_tilegemm: layers run uncompiled, after: {reason}", stacklevel=2)
        return module.forward

    def _leave(self, reason: str) -> None:
        if self._checkpoints:  # Op by op, the graph would keep all its values.
            raise NotImplementedError(reason)
        self._part.note(f"traced, but its graph runs op by op, {reason}")


def _has_stock_ops(x: Tensor) -> bool:
    """bitsandbytes' parameter changes only the class of what `chunk` and `split` return."""
    is_four_bit = (type(x).__module__, type(x).__name__) == (
        "bitsandbytes.nn.modules",
        "Params4bit",
    )
    return type(x) in _PLAIN or is_four_bit or is_traceable_wrapper_subclass(x)


def _run_as_traced(module: fx.GraphModule, *args: Any) -> Any:
    """The graph holds the subclasses' `__torch_function__`, which torch 2.11 would apply again."""
    with torch._C.DisableTorchFunctionSubclass():
        return module.forward(*args)


def _for_any_length(module: fx.GraphModule) -> dict[str, Any]:
    """Inductor would guard how it sums a norm's gradients, and compile again for short inputs."""
    tensors = (it for it in map(example, module.graph.nodes) if isinstance(it, Tensor))
    is_dynamic = any(isinstance(it.numel(), torch.SymInt) for it in tensors)
    return {"triton.mix_order_reduction_non_strict_mode": True} if is_dynamic else {}


def _compile(
    part: Part, checkpoints: bool, module: fx.GraphModule, inputs: Sequence[Any]
) -> Callable[..., Any]:
    return _Compiler(part, checkpoints=checkpoints)(module, inputs)
