"""The back end itself. `pyproject.toml` names `compile_graph`, so Dynamo finds it by name."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import counters
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor import config
from torch._inductor.decomposition import select_decomp_table

from .._ops.operands import AUTOCAST_DTYPES
from .._routing import policy
from .._routing.standing import standing_key
from . import float8, reductions
from .logits.rewrite import Finish, fuse_losses
from .nodes import example, modules_in, name_of, nodes_in
from .products import NOTE, Pass, after_partition, before_partition
from .saving import recompute_functions

Compiler = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]

_PASSES = {
    "joint_custom_post_pass": before_partition,
    "post_grad_custom_post_pass": after_partition,
}
_FUSED_BLOCKS = {
    "_loss_of_logits": "the output layer and the loss, by linear_cross_entropy",
    "_experts": "the experts, by mixture_of_experts",
    "_float8_mlp": "a gated MLP in float8 where that pays, by gated_mlp",
    "_float8_linear": "a linear layer in float8 where that pays",
}


def compile_graph(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """Takes Inductor's mode and options, and ours: "precision" and "keep_logits"."""
    backend, settings = configured(mode, options or {})
    return backend.compile(functools.partial(with_inductor, settings), module, inputs)


def configured(mode: str | None, options: dict[str, Any]) -> tuple["Backend", dict[str, Any]]:
    """The back end, and Inductor's settings."""
    options = dict(options)
    precision, keeps_logits = options.pop("precision", None), options.pop("keep_logits", False)
    if precision not in (None, "float8"):
        raise ValueError(f"precision is {precision!r}, but must be None or 'float8'")
    settings = torch._TorchCompileInductorWrapper(mode, options, None).config
    return Backend(precision == "float8", keeps_logits), settings


@dataclass(eq=False)
class Backend:
    rounds_to_float8: bool = False
    keeps_logits: bool = False
    notes: Counter[str] = field(default_factory=Counter)
    """What was done to the graph that was compiled last."""

    def compile(
        self, compiler: Compiler, module: fx.GraphModule, inputs: Sequence[Any]
    ) -> Callable[..., Any]:
        finishes: list[Finish] = []
        graphs = modules_in(module)
        recompute_functions(module)
        for graph in graphs:
            if self.rounds_to_float8:
                float8.round_linear_layers(graph)
            float8.fuse_gated_mlps(graph)
            if not self.keeps_logits:
                finishes += fuse_losses(graph, may_return_lazily=graph is module)
        names = [name_of(node) for graph in graphs for node in graph.graph.nodes]
        before = counters["inductor"].copy()
        compiled = compiler(module, inputs)
        self.notes = Counter(_FUSED_BLOCKS[it] for it in names if it in _FUSED_BLOCKS)
        for note, count in (counters["inductor"] - before).items():
            self.notes[note.removeprefix(NOTE)] += count * note.startswith(NOTE)
        self.notes = +self.notes
        return functools.partial(_run, compiled, finishes) if finishes else compiled


def _run(compiled: Callable[..., Any], finishes: list[Finish], *inputs: Any) -> Any:
    outputs = list(compiled(*inputs))
    for finish in reversed(finishes):
        outputs = finish(outputs)
    return outputs


def with_inductor(
    settings: dict[str, Any], module: fx.GraphModule, inputs: Sequence[Any]
) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    def inner(graph: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        _settle_donations()
        with config.patch({"split_reductions": False} if reductions.are_short(graph) else {}):
            return compile_fx_inner(graph, *args, **kwargs)

    rounds_each_cast = settings.get("emulate_precision_casts", config.emulate_precision_casts)
    if not rounds_each_cast and not _is_batch_invariant():
        facts = _facts(module)
        settings = settings | {
            name: Pass(run, facts, settings.get(name, getattr(config, name)))
            for name, run in _PASSES.items()
        }
    compiled: Any = compile_fx(module, inputs, inner, config_patches=settings)
    return compiled  # type: ignore[no-any-return]


def without_inductor(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """The same rewrites, of graphs that then run op by op. It needs no C++ compiler."""
    is_rewritten = not _is_batch_invariant()

    def rewrite(graph: fx.GraphModule, _: Any) -> Any:
        _settle_donations()
        if is_rewritten:
            _drop_noops(graph.graph)
            after_partition(graph.graph)
            graph.recompile()
        return make_boxed_func(functools.partial(_run_untracked, graph))

    def partition(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        if is_rewritten:
            before_partition(joint.graph)
        return min_cut_rematerialization_partition(joint, *args, **kwargs)

    options = {"partition_fn": partition}
    compiler = aot_autograd(fw_compiler=rewrite, decompositions=select_decomp_table(), **options)
    return compiler(module, inputs)


def _run_untracked(graph: fx.GraphModule, *inputs: Any) -> Any:
    """As in Inductor's code, no result is a view to autograd, so each may be changed in place."""
    with torch._C._AutoDispatchBelowADInplaceOrView():
        return graph.forward(*inputs)


def _settle_donations() -> None:
    """With `donated_buffer` off they stay None, which a backward with it on takes for some."""
    metadata = torch._guards.TracingContext.get().fw_metadata
    if metadata is not None and metadata.bw_donated_idxs is None:
        metadata.bw_donated_idxs = []


def _drop_noops(graph: fx.Graph) -> None:
    """As Inductor does before our pass. They would stand between a product and its region."""
    for node in graph.nodes:
        source: Any = node.args[0] if node.args else None
        is_turned_again = name_of(node) == "permute" == name_of(source)
        if name_of(node) == "alias":
            node.replace_all_uses_with(source)
        elif is_turned_again and node.args[1] == source.args[1] == [1, 0]:
            node.replace_all_uses_with(source.args[0])
    graph.eliminate_dead_code()


def _facts(module: fx.GraphModule) -> list[str]:
    """All that "who multiplies" depends on, for Inductor's cache key."""
    values = [x for x in map(example, nodes_in(module)) if isinstance(x, Tensor)]
    dtypes = sorted({it.dtype for it in values} & {*AUTOCAST_DTYPES}, key=str)
    devices = sorted({it.device for it in values if it.device.type in ("cuda", "cpu")}, key=str)
    return [standing_key(device, dtypes) for device in devices]


def _is_batch_invariant() -> bool:
    """Then the products are left for routing to take. The graph is guarded on it."""
    source = InstructionTranslator.current_tx().import_source(policy.__name__)
    install_guard(AttrSource(source, "_batch_invariant").make_guard(GuardBuilder.CONSTANT_MATCH))
    return policy.is_batch_invariant()
