"""Keeps what surrounds a call, from autocast to torch.compile, away from our own bookkeeping."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame

Function = TypeVar("Function", bound=Callable[..., Any])

_HAS_EXPORT_FLAG = hasattr(torch.compiler, "_is_exporting_flag")
_autograd_settings = threading.RLock()


@functools.cache
def _keys_of_a_new_thread() -> list[torch.DispatchKeySet]:
    keys: list[torch.DispatchKeySet] = []
    sets = torch._C._dispatch_tls_local_include_set, torch._C._dispatch_tls_local_exclude_set
    thread = threading.Thread(target=lambda: keys.extend(each() for each in sets))
    thread.start()
    thread.join()
    return keys


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Leaves behind all of PyTorch's modes: autocast, no_grad, fake tensors, vmap and so on.

    Another thread would have none of them, but would also lack the caller's thread-locals.
    """
    c: Any = torch._C
    with c._PreserveDispatchKeyGuard(), contextlib.ExitStack() as stack:
        stack.callback(eval_frame.set_eval_frame, eval_frame.set_eval_frame(None))
        for _ in range(c._len_torch_function_stack()):
            stack.callback(c._push_on_torch_function_stack, c._pop_torch_function_stack())
        for _ in range(c._len_torch_dispatch_stack()):
            stack.callback(c._push_on_torch_dispatch_stack, c._pop_torch_dispatch_stack(None))
        suspend_hooks = c._autograd._saved_tensors_hooks_set_tracing
        stack.callback(suspend_hooks, suspend_hooks(True))
        for _ in range(c._functorch.get_dynamic_layer_stack_depth()):
            layer = c._functorch.pop_dynamic_layer_stack()
            stack.callback(c._functorch.push_dynamic_layer_stack, layer)
        stack.enter_context(c._EnableTorchFunction())
        stack.enter_context(c._InferenceMode(False))  # This enables gradients too.
        stack.enter_context(c._ForceDispatchKeyGuard(*_keys_of_a_new_thread()))
        yield


@contextlib.contextmanager
def plain_autograd() -> Iterator[None]:
    """With no anomaly detection, which reads values, and not compiled. Threads share both."""
    compiled = sys.modules.get("torch._dynamo.compiled_autograd")
    uncompiled = getattr(compiled, "_disable", contextlib.nullcontext)
    with _autograd_settings, torch.autograd.set_detect_anomaly(False), uncompiled():
        yield


def is_exporting() -> bool:
    """torch 2.11's own answers True under any compilation. Its flag is gone from torch 2.16."""
    return torch.compiler._is_exporting_flag if _HAS_EXPORT_FLAG else torch.compiler.is_exporting()


def never_compiled(function: Function) -> Function:
    """`torch.compiler.disable`, less the second that it takes to import the compiler."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    vars(function)["_torchdynamo_disable"] = True
    return function
