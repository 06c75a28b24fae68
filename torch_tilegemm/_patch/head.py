"""Makes the output layer return lazy logits. The model's own `forward` and loss run unchanged."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .._compiler.logits.form import is_worth_fusing
from .._compiler.logits.lazy import is_sharding_hook, lazy_logits, snapshots
from .._ops.operands import autocast_type
from . import override, survey
from .conditions import fits_linear, has_global_hooks, hooks_of, is_plain_linear, watcher
from .override import Method, Override
from .record import Part, Record

_NOT_CALLED = "has not run: something else may compute the logits or the loss"


@dataclass(frozen=True)
class FindsOutputLayer(Override):
    """On the model itself, since `resize_token_embeddings` and PEFT replace that layer."""

    record: Record
    names: list[str]

    def forward(self, stock: Method, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            self.find(module)
        return stock(module, *args, **kwargs)

    def find(self, model: nn.Module) -> None:
        for name in self.names:
            with contextlib.suppress(AttributeError):
                layer, part = model.get_submodule(name), self.record.part(name, _NOT_CALLED)
                for copy in (copies := survey.copies_in(layer)) or [layer]:
                    parts = [
                        it.part for it in override.overrides_of(copy) if type(it) is OutputLayer
                    ]
                    # A copy that was made after `patch` reports to a copy of the record.
                    if not parts or (copies and part not in parts):
                        override.install(copy, OutputLayer(part))


@dataclass(frozen=True)
class OutputLayer(Override):
    part: Part

    def call(self, stock: Method, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        """FSDP's and ZeRO's hooks must see backward come, so they get the operands instead."""
        hooks = () if torch.compiler.is_compiling() else hooks_of(module)
        if not hooks or not all(map(is_sharding_hook, hooks)) or has_global_hooks():
            return stock(module, *args, **kwargs)
        dtypes: list[torch.dtype] = []
        # A function, since the hooks copy any container among the arguments.
        request = {} if "forward" in vars(module) else {"_on_operands": dtypes.append}
        result = stock(module, *args, **kwargs, **request)
        if not dtypes:
            return result
        tokens, weight, bias = result
        return lazy_logits(tokens, weight, bias, dtypes[0], self.part.on_logits)

    def forward(self, stock: Method, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        on_operands = kwargs.pop("_on_operands", None)
        if torch.compiler.is_dynamo_compiling():
            logits = stock(module, *args, **kwargs)
            if not watcher():
                from .compiled import note_in_graph

                note_in_graph(self.part, "in a compiled graph", logits)
            return logits
        if reason := self._obstacle(module, args, kwargs):
            self.part.note(f"ran as it is: {reason}")
            return stock(module, *args, **kwargs)
        tokens, weight, bias = args[0], module.weight, module.bias
        if not fits_linear(tokens, weight, bias) or tokens.dim() < 2 or not weight.numel():
            self.part.note("ran as it is: its operands are no plain tensors of one type")
            return stock(module, *args)
        if not is_worth_fusing(tokens.shape[:-1].numel(), len(weight), tokens.device):
            self.part.note("ran as it is: it had too few logits to gain")
            return stock(module, *args)
        tokens, weight, bias = snapshots(tokens, weight, bias)
        if on_operands is None:
            return lazy_logits(tokens, weight, bias, autocast_type(tokens), self.part.on_logits)
        on_operands(autocast_type(tokens))
        return tokens, weight, bias

    def _obstacle(self, module: nn.Module, args: Any, kwargs: Any) -> str | None:
        if self.part.record.keeps_logits:
            return "keep_logits is set"
        if not is_plain_linear(module) or len(args) != 1 or kwargs:
            kind = override.stock_type(module)
            return f"it is a {kind.__module__}.{kind.__name__}, and no plain linear layer"
        return "it is being compiled" if torch.compiler.is_compiling() else watcher()
