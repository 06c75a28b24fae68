"""What has really run in a patched model."""

import copy
import re
from typing import Any

import torch
from torch import Tensor

from .._compiler.logits.lazy import at_end_of_backward


class Record:
    def __init__(self, model: str, keeps_logits: bool, verbose: bool) -> None:
        self.model, self.keeps_logits, self.verbose = model, keeps_logits, verbose
        self._parts: dict[tuple[str, str], Part] = {}
        self._is_printed = self.has_warned = False

    def part(self, name: str, when_idle: str = "has not run yet") -> "Part":
        """The copies of a module in all layers share one."""
        name = re.sub(r"\b\d+\b", "*", name) or self.model
        return self._parts.setdefault((name, when_idle), Part(self, name))

    def watch_backward(self, result: Tensor) -> None:
        if result.requires_grad and result.grad_fn:
            result.register_hook(self._on_gradient)

    def _on_gradient(self, _: Tensor) -> None:
        # A compiled backward may otherwise pass for a constant.
        if torch.is_grad_enabled():
            raise RuntimeError(
                "a patched model has no second derivative, so create_graph must be False. Call "
                "torch_tilegemm.unpatch(model) first."
            )
        if self.verbose and not self._is_printed:
            self._is_printed = True
            at_end_of_backward(lambda: print(self))

    def __str__(self) -> str:
        lines = [f"torch_tilegemm.patch({self.model}):"]
        for (name, when_idle), part in self._parts.items():
            lines.append(f"  {name}")
            lines += [f"    {it}" for it in part.events or [when_idle]]
        return "\n".join(lines)


class Part:
    def __init__(self, record: Record, name: str) -> None:
        self.record, self.name = record, name
        self.events: dict[str, None] = {}
        self.graphs_compiled = self.graphs_run = 0

    def note(self, event: str) -> None:
        self.events[event] = None

    def on_logits(self, loss: Tensor | None) -> None:
        if loss is None:
            return self.note("its logits were computed, since something but a fused loss read them")
        self.note("fused with the loss, by linear_cross_entropy")
        self.record.watch_backward(loss)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Part":
        twin = memo[id(self)] = Part(self.record, self.name)
        twin.record = copy.deepcopy(self.record, memo)
        return twin
