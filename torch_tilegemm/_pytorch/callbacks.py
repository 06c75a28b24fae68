"""Answers the binding's calls, which csrc/torch/python.h declares."""

from collections.abc import Callable
from typing import Any

import torch

from .. import _library
from .._ops import autograd, transforms, unfused
from .._ops.binding import library
from .._ops.unfused.quantize import quantize_unfused
from .._program import graph
from .._program.compile import compile_program, foresee_program
from .._program.trace.isolation import never_compiled
from .._routing import policy, verdicts

CALLBACKS: dict[str, Callable[..., Any]] = {
    "_provide_kernels": _library.provide_kernels,
    "_describe_program": graph.describe,
    "_compile_program": compile_program,
    "_foresee_program": foresee_program,
    "_trace_activation_backward": transforms.trace_activation_backward,
    "_differentiate": autograd.run_differentiably,
    "_run_unfused": unfused.run_unfused,
    "_quantize_unfused": quantize_unfused,
    "_obstacle_to_routing": policy.obstacle,
    "_judge_route": verdicts.judge,
}


def register() -> None:
    for name, answer in CALLBACKS.items():
        key = (
            "CompositeImplicitAutograd" if name == "_differentiate" else "CompositeExplicitAutograd"
        )
        library.impl(name, _unseen(answer), key)


def _unseen(answer: Callable[..., Any]) -> Callable[..., Any]:
    """To torch.compile and to function modes, the answer is part of the op, as C++ would be."""

    @never_compiled
    def call(*arguments: Any) -> Any:
        with torch._C.DisableTorchFunction():
            return answer(*arguments)

    return call
