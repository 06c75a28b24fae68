"""Makes ops of the blocks.

Each block is one composite op, which applies a `torch.autograd.Function`. That calls opaque ops,
which write into buffers of their own. So torch.compile sees neither the writes nor the loops over
chunks, and an exported program can still be trained. Where nothing watches the dispatcher, the
kernels are called directly, since each trip through it costs the host as much as a product.

A weight that an op's kernel declares as a tensor may be a `QuantizedWeight`. It crosses the
dispatcher as its codes, and two more arguments hold the rest.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from .._ops.binding import library, ops
from .._ops.operands import are_plain
from .._ops.quantized_weight import QuantizedWeight, put_together, taken_apart
from .._program.ahead import StillCompilingError, caller
from .._program.trace.isolation import never_compiled
from .._pytorch.lazy import when_imported
from .._routing.verdicts import is_capturing

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_function_mode = torch._C._is_torch_function_mode_enabled
_is_tracing, _is_profiling = torch._C._is_tracing, torch._C._autograd._profiler_enabled


def composite(kernel: Kernel) -> Kernel:
    return _define(kernel, "CompositeImplicitAutograd")


def opaque(
    fake: Callable[..., Any], multiply_adds: Callable[..., int]
) -> Callable[[Kernel], Kernel]:
    """`fake` allocates its results, and `multiply_adds` counts its work, from its arguments."""

    def register(kernel: Kernel) -> Kernel:
        call, packet = _define(kernel, "CompositeExplicitAutograd"), getattr(ops, kernel.__name__)
        torch.library.register_fake(packet.default, _with_weights(fake, kernel), lib=library)
        count = _with_weights(multiply_adds, kernel)

        def count_flops() -> None:
            from torch.utils.flop_counter import register_flop_formula

            register_flop_formula(packet, get_raw=True)(lambda *args, **_: 2 * count(*args))

        when_imported("torch.utils.flop_counter", count_flops)
        return call

    return register


def _define(kernel: Kernel, dispatch_key: str) -> Kernel:
    @never_compiled
    def without_autocast(*args: Any) -> Any:
        if not torch._C._is_any_autocast_enabled():
            return kernel(*args)
        with torch._C._DisableAutocast():  # The public functions have applied it.
            return kernel(*args)

    name = kernel.__name__
    schema = torch.library.infer_schema(kernel, mutates_args=(), op_name=name)
    library.define(schema.replace(") -> ", ", str? encodings=None, Tensor[]? decoding=None) -> "))
    library.impl(name, never_compiled(_with_weights(without_autocast, kernel)), dispatch_key)
    op = getattr(ops, name).default

    def call(*args: Any) -> Any:
        if not _is_watched(*args):
            return without_autocast(*args)
        stored, encodings, decoding = taken_apart(args)
        return op(*stored, encodings, decoding) if encodings else op(*args)

    return cast(Kernel, call)


def _with_weights(function: Callable[..., Any], kernel: Kernel) -> Callable[..., Any]:
    """Takes the op's arguments, where `function` takes the kernel's."""
    count = kernel.__code__.co_argcount
    return lambda *args: function(*put_together(args[:count], *args[count:]))


def save(ctx: Any, *values: Any) -> None:
    """`save_for_backward`, which takes no `QuantizedWeight`."""
    stored, ctx.encodings, ctx.decoding = taken_apart(values)
    ctx.save_for_backward(*stored)


def saved(ctx: Any) -> list[Any]:
    return put_together(ctx.saved_tensors, ctx.encodings, ctx.decoding)


def _is_watched(*arguments: Any) -> bool:
    """By the compiler, a mode, a tracer, the profiler, or a tensor that is not a plain one."""
    if not are_plain(*arguments):
        return True
    return bool(_dispatch_modes() or _has_function_mode() or _is_tracing() or _is_profiling())


def apply(function: Any, *arguments: Any) -> Any:
    """`function.apply`. If that needs the compiler, it starts on all kernels of both passes."""
    if not _is_watched():  # A watcher would see the attempts.
        caller.is_impatient = True
        try:
            try:
                # Without `torch.func`, Python's own half of `apply` has nothing to do.
                return super(torch.autograd.Function, function).apply(*arguments)
            except StillCompilingError:
                pass  # Leaving the handler frees the attempt's buffers.
            _rehearse(function, arguments)
        finally:
            caller.is_impatient = caller.is_rehearsing = False
    return function.apply(*arguments)


def _rehearse(function: Any, arguments: Sequence[Any]) -> None:
    """Runs both passes without the kernels that are missing, and drops the results."""
    if is_capturing(arguments[0].device):
        return
    needs = needed(*(it if isinstance(it, Tensor) else None for it in arguments))
    ctx, caller.is_rehearsing = _RehearsalContext(needs), True
    with torch.no_grad(), contextlib.suppress(StillCompilingError, torch.OutOfMemoryError):
        results = function.forward(ctx, *arguments)
        if any(needs):
            function.backward(ctx, *([results] if isinstance(results, Tensor) else results))


@dataclass
class _RehearsalContext:
    needs_input_grad: list[bool]

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.saved_tensors = tensors

    def maybe_clear_saved_tensors(self) -> None:
        del self.saved_tensors


def needed(*tensors: Any) -> list[bool]:
    """Unlike `ctx.needs_input_grad`, this minds `no_grad`."""
    return [torch.is_grad_enabled() and it is not None and it.requires_grad for it in tensors]


def allocate_if(
    is_needed: bool, like: Any, shape: Sequence[int], dtype: torch.dtype | None = None
) -> Tensor:
    """An op can't return None, so a result that nobody needs is empty."""
    tensor: Tensor = like.codes if isinstance(like, QuantizedWeight) else like
    return tensor.new_empty(shape if is_needed else (0,), dtype=dtype)


def only_needed(gradients: Sequence[Tensor], needs: Sequence[bool]) -> list[Tensor | None]:
    return [it if need else None for it, need in zip(gradients, needs, strict=True)]


def refuse_second_derivative(block: str) -> None:
    """With `once_differentiable`, one is silently zero if the incoming gradient is constant."""
    if torch.is_grad_enabled():
        raise RuntimeError(f"{block} has no second derivative, so create_graph must be False")
