"""What the device-header examples share: building a source, calling it and timing it."""

import ctypes
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch.utils import benchmark, cpp_extension

import torch_tilegemm


def build(source: Path) -> ctypes.CDLL:
    if not torch.cuda.is_available():
        sys.exit("This example needs a GPU.")
    # A flag, since on ROCm torch would rewrite the headers in its extra_include_paths.
    flags = ["-O3", f"-I'{torch_tilegemm.get_include()}'"]
    path = cpp_extension.load(
        source.stem, [str(source)], extra_cuda_cflags=flags, is_python_module=False
    )
    return ctypes.CDLL(path)


def call(library: ctypes.CDLL, name: str, *arguments: torch.Tensor | int) -> None:
    """Passes contiguous tensors as pointers, integers as int64_t, and last the current stream."""
    values: list[object] = []
    stream = 0
    for argument in arguments:
        if isinstance(argument, int):
            values.append(ctypes.c_int64(argument))
            continue
        if not argument.is_contiguous():
            raise ValueError(f"{name} takes contiguous tensors")
        if argument.is_cuda:
            stream = torch.cuda.current_stream(argument.device).cuda_stream
        values.append(ctypes.c_void_p(argument.data_ptr()))
    function = library[name]
    function.restype = ctypes.c_char_p
    if error := function(*values, ctypes.c_void_p(stream)):
        raise RuntimeError(f"{name}: {error.decode()}")


def compare_times(ours: Callable[[], object], theirs: Callable[[], object]) -> None:
    timers = (benchmark.Timer("run()", globals={"run": run}) for run in (ours, theirs))
    our_time, their_time = (timer.blocked_autorange(min_run_time=0.3).median for timer in timers)
    print(
        f"{torch.cuda.get_device_name()}: this kernel {our_time * 1e3:.2f} ms, "
        f"PyTorch {their_time * 1e3:.2f} ms, speed-up {their_time / our_time:.2f}"
    )
