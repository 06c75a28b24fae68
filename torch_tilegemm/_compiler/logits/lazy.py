"""Logits that are a real tensor, but take no memory until something other than the loss reads them.

Below autograd, views, casts and scales of them wait too, and any other op computes them. So all
that a tensor can do stays right. Above autograd there is one short cut: `cross_entropy` of logits
that nobody has read or hooked is the fused loss.
"""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.nn import functional
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_leaves, tree_map_only

from ..._blocks.registration import apply
from ..._ops.operands import are_plain, as_rows
from ..._program.trace.isolation import never_compiled
from .form import Form, loss_of_logits

aten = torch.ops.aten

_COPIES = (aten.clone, aten._to_copy, aten._unsafe_view, aten.mul, aten.div, aten.tanh)
_NEED_MEMORY = {
    *("data_ptr", "untyped_storage", "storage", "_typed_storage", "share_memory_", "numpy"),
    *("tolist", "__array__", "__dlpack__", "__cuda_array_interface__", "__reduce_ex__"),
    *("__deepcopy__", "__repr__", "__format__"),
}
_SHARDING = ("torch.distributed.", "deepspeed.")

Listener = Callable[[Tensor | None], None]
"""Is told of each fused loss, and with None that the logits had to be computed."""


def lazy_logits(
    tokens: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    listener: Listener,
    is_passed_by: bool = False,
) -> Tensor:
    """`linear` in `dtype`, of operands that `snapshots` gave."""
    logits: LazyLogits = apply(_Linear, tokens, weight, bias, dtype, _Call(listener, is_passed_by))
    logits._follow(Form(tokens, weight, bias, dtype))
    return logits


def snapshots(tokens: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Any, ...]:
    """Differentiable copies, so that the logits keep this call's values."""
    return tokens.clone(), _copy_on_write(weight), None if bias is None else bias.clone()


def is_sharding_hook(hook: Any) -> bool:
    """FSDP's and ZeRO's only want to know that backward has come."""
    return (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith(_SHARDING)


def _copy_on_write(weight: Tensor) -> Tensor:
    """A view would share its whole storage, and a graph's replay would not notice the sharing."""
    is_captured = weight.is_cuda and torch.cuda.is_current_stream_capturing()
    if weight.untyped_storage().nbytes() == weight.nbytes and not is_captured:
        with contextlib.suppress(RuntimeError):  # Memory that PyTorch does not own, as a file's.
            twin = torch._lazy_clone(weight)
            if twin.requires_grad:
                _part_after_backward(twin)
            return twin
    return weight.clone()


def _part_after_backward(twin: Tensor) -> None:
    """The first to write gets new memory. An optimizer may have kept the weight's address."""
    alive = torch.multiprocessing.reductions.StorageWeakRef(twin.untyped_storage())

    def part() -> None:
        if (storage := torch.UntypedStorage._new_with_weak_ptr(alive.cdata)) is not None:
            storage.data_ptr()

    twin.register_hook(lambda _: at_end_of_backward(part))


def at_end_of_backward(action: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(action)


class _Call:
    """What all tensors share that come from one call of the output layer."""

    def __init__(self, listener: Listener, is_passed_by: bool = False) -> None:
        self.listener, self.is_passed_by = listener, is_passed_by
        self.waiting: list[weakref.ref[_Values]] = []
        self.is_read = self.is_hooked = False

    def read(self) -> None:
        """All at once and in order, so that a later write reaches only what it would have."""
        if self.is_read:
            return
        with torch.no_grad(), torch._C._DisableAutocast():
            for reference in self.waiting:
                if (values := reference()) and values.compute:
                    values.tensor, values.compute = values.compute(), None
        self.is_read = True
        self.listener(None)


class _Values:
    tensor: Tensor

    def __init__(self, call: _Call, compute: Callable[[], Tensor]) -> None:
        self.call = call
        self.compute: Callable[[], Tensor] | None = compute
        call.waiting.append(weakref.ref(self))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tokens: Tensor, weight: Tensor, bias: Any, dtype: torch.dtype, call: _Call
    ) -> Tensor:
        operands = [None if it is None else it.detach() for it in (tokens, weight, bias)]
        ctx.operands = tokens, weight  # They are our own copies, so nothing can change them.
        ctx.set_materialize_grads(False)
        like = torch.empty(*tokens.shape[:-1], len(weight), dtype=dtype, device="meta")

        def compute() -> Tensor:
            x, w, b = (None if it is None else it.to(dtype) for it in operands)
            return functional.linear(x, w, b)  # type: ignore[arg-type]

        return LazyLogits(like, tokens.device, _Values(call, compute))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * 5
        (tokens, weight), needs, dtype = ctx.operands, ctx.needs_input_grad, gradient.dtype
        with torch._C._DisableAutocast():
            return (
                gradient @ weight.to(dtype) if needs[0] else None,
                as_rows(gradient).T @ as_rows(tokens).to(dtype) if needs[1] else None,
                as_rows(gradient).sum(0) if needs[2] else None,
                None,
                None,
            )


class LazyLogits(Tensor):
    _lazy: _Values
    _form: Form | None = None
    _history: tuple[Any, bool]

    @staticmethod
    def __new__(cls, like: Tensor, device: torch.device, values: _Values) -> "LazyLogits":
        logits: LazyLogits = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
        )
        logits._lazy = values
        return logits

    def _follow(self, form: Form | None) -> None:
        with torch._C.DisableTorchFunctionSubclass():
            self._form, self._history = form, (self.grad_fn, self.requires_grad)

    def _known_form(self) -> Form | None:
        """An `autograd.Function` that has taken the tensor over must see its gradient."""
        call = self._lazy.call
        if self._form is None or call.is_read or call.is_hooked:
            return None
        return self._form if self._history == (self.grad_fn, self.requires_grad) else None

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if torch.compiler.is_compiling():
                return function(*args, **kwargs or {})
            return _intercept(function, args, kwargs or {})

    @classmethod
    @never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if _can_wait(op, args, kwargs):
            first, values = args[0], args[0]._lazy
            like = torch.empty(0, dtype=first.dtype, device="meta")
            like = like.as_strided(first.shape, first.stride(), first.storage_offset())
            like = op(like, *args[1:], **{k: v for k, v in kwargs.items() if k != "device"})
            rest = args[1:]
            later = _Values(values.call, lambda: op(values.tensor, *rest, **kwargs))
            return cls(like, first.device, later)
        if torch.Tag.inplace_view in op.tags and isinstance(args[0], cls):
            with no_dispatch():
                op(*args, **kwargs)
        plain_args, plain_kwargs = tree_map_only(cls, lambda it: it.computed, (args, kwargs))
        return op(*plain_args, **plain_kwargs)

    @property
    def computed(self) -> Tensor:
        self._lazy.call.read()
        return self._lazy.tensor

    # As an input of another compiled function, they are computed first.

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["computed"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *_: Any) -> "LazyLogits":
        tensor, call = inner["computed"], _Call(lambda _: None)
        values = _Values(call, lambda: tensor)
        values.tensor, call.is_read = tensor, True
        return LazyLogits(tensor, tensor.device, values)


def _can_wait(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    first = args[0] if args else None
    if not isinstance(first, LazyLogits) or first._lazy.call.is_read:
        return False
    if any(isinstance(it, Tensor) for it in tree_leaves((args[1:], kwargs))):
        return False
    is_one_view = op.is_view and isinstance(op._schema.returns[0].type, torch.TensorType)
    stays = kwargs.get("device") in (None, first.device)
    return stays and (is_one_view or op.overloadpacket in _COPIES)


@never_compiled
def _intercept(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name = getattr(function, "__name__", "")
    name = getattr(function.__self__, "__name__", "") if name == "__get__" else name
    if function is torch.autograd.grad:
        for logits in args[1]:
            _ask_for_gradient(logits)
    first = args[0] if args else None
    if not isinstance(first, LazyLogits):
        return function(*args, **kwargs)
    if name in ("retain_grad", "register_hook"):
        _ask_for_gradient(first, tolerates=len(args) > 1 and is_sharding_hook(args[1]))
    elif name in _NEED_MEMORY:
        with unset_fake_temporarily():  # The compiler asks for the storage of its inputs.
            first._lazy.call.read()
            return function(first.view_as(first), *args[1:], **kwargs)

    form = first._known_form()
    if form and name == "cross_entropy" and len(args) == 2:
        is_plain = are_plain(args[1], kwargs.get("weight"))
        if is_plain and form.takes(first, args[1], kwargs):
            return _fused_loss(first, form, args[1], kwargs)
    result = function(*args, **kwargs)
    if form and isinstance(result, LazyLogits) and result is not first:
        takes_keywords = not kwargs or name in ("to", "contiguous")
        result._follow(form.after(name, args[1:], first, result) if takes_keywords else None)
    return result


def _ask_for_gradient(logits: Tensor, tolerates: bool = False) -> None:
    if not isinstance(logits, LazyLogits):
        return
    if logits._lazy.call.is_passed_by and not tolerates:
        raise RuntimeError(
            "the fused loss has passed these logits by, so their gradient would lack its share. "
            "Ask for it before the loss, or set keep_logits=True."
        )
    logits._lazy.call.is_hooked = True


def _fused_loss(logits: LazyLogits, form: Form, target: Tensor, options: dict[str, Any]) -> Tensor:
    widens = torch.is_autocast_enabled(logits.device.type) and logits.dtype != torch.float64
    dtype = torch.float32 if widens else logits.dtype
    loss: Tensor = form.loss(loss_of_logits, target, options, dtype)
    logits._lazy.call.is_passed_by |= loss.requires_grad
    logits._lazy.call.listener(loss)
    return loss
