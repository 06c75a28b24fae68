"""Sends PyTorch's own matrix products to our kernels."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from .._ops.binding import ops
from .._ops.plans import tiles
from .._ops.quantized_weight import BITSANDBYTES_TABLES, encoding_text, format_text
from . import verdicts

_PRECISIONS = (None, "ieee", "split", "tf32")


@dataclass(frozen=True)
class Policy:
    """`enable`'s arguments."""

    always: bool = False
    batch_invariant: bool = False
    precision: str | None = None
    measure: bool | None = None

    def __post_init__(self) -> None:
        if self.precision not in _PRECISIONS:
            allowed = ", ".join(map(repr, _PRECISIONS))
            raise ValueError(f"precision is {self.precision!r}, but must be one of {allowed}")
        for name in ("always", "batch_invariant", "measure"):
            if getattr(self, name) not in (None, False, True):
                raise TypeError(f"{name} is {getattr(self, name)!r}, but must be True or False")


@dataclass(eq=False)
class _Setting:
    policy: Policy | None
    thread: threading.Thread = dataclasses.field(default_factory=threading.current_thread)


_lock = threading.RLock()
_settings = [_Setting(None)]  # The process's own, and then the open blocks, the newest last.
_batch_invariant = False


def enable(
    always: bool = False,
    batch_invariant: bool = False,
    *,
    precision: str | None = None,
    measure: bool | None = None,
) -> None:
    """Routes PyTorch's GPU matrix products here, in the whole process.

    That covers `@`, `matmul`, `einsum` and `torch.nn.Linear`, forward and backward, eager and
    compiled, and the forward of bitsandbytes' 4-bit layers. A product stays with the vendor's
    library unless ours is expected to be faster, and `report()` says which went where. Without a
    GPU this does nothing.

    Args:
        always: Route every product that we support.
        batch_invariant: The same, and run each with `gemm`'s `batch_invariant=True`. A product
            that we can't run then raises.
        precision: For routed float32 products: "ieee", "split" or "tf32". None follows PyTorch.
        measure: The first time a kind of product recurs, check our result against the vendor's,
            time both, and route it only if it agrees and wins. `always` and `batch_invariant`
            only check. None means True on a GPU that the cost model was not fitted to.
    """
    _replace(Policy(always, batch_invariant, precision, measure))


def disable() -> None:
    """Restores PyTorch's own kernels."""
    _replace(None)


@contextlib.contextmanager
def enabled(
    always: bool = False,
    batch_invariant: bool = False,
    *,
    precision: str | None = None,
    measure: bool | None = None,
) -> Iterator[None]:
    """`enable()` for a block, after which the earlier setting returns.

    Routing is not recorded in the autograd graph, so `backward()` belongs inside the block too.
    Blocks of several threads may overlap. The newest one holds, for all threads, except that it
    can't switch another thread's `batch_invariant` off.
    """
    with block(Policy(always, batch_invariant, precision, measure)):
        yield


@contextlib.contextmanager
def block(policy: Policy | None) -> Iterator[None]:
    setting = _Setting(policy)
    try:
        with _lock:
            _settings.append(setting)
            _apply()
        yield
    finally:
        with _lock:
            _settings.remove(setting)
            _apply()


def cover_bitsandbytes() -> None:
    """Once it has been imported. Releases without this op keep their products."""
    if not hasattr(torch.ops.bitsandbytes, "gemm_4bit"):
        return
    with _lock:
        for name, table in BITSANDBYTES_TABLES.items():
            entries = (encoding_text(format_text(table, True), True, it) for it in (False, True))
            ops._name_four_bit_format(name, ";".join(entries))
        _apply()


def is_batch_invariant() -> bool:
    """torch.compile guards on the global, and so compiles again when it changes."""
    return _batch_invariant


@functools.cache
def obstacle(device: torch.device) -> str:
    """Why the GPU can have no kernels, or nothing once they are loaded."""
    try:
        tiles(device)
    except Exception as error:  # Whatever it is, the program can still run on the vendor's.
        return " ".join(str(error).removeprefix("torch_tilegemm: ").split())[:500] or repr(error)
    return ""


def _replace(policy: Policy | None) -> None:
    """Changes the setting of this thread's innermost block, or outside one the process's."""
    thread = threading.current_thread()
    with _lock:
        setting = next((it for it in _settings[::-1] if it.thread is thread), _settings[0])
        setting.policy, setting.thread = policy, thread
        _apply()


def _policy_in_force() -> Policy | None:
    newest = _settings[-1].policy
    for policy in {setting.thread: setting.policy for setting in _settings}.values():
        if policy and policy.batch_invariant and not (newest and newest.batch_invariant):
            # Another precision would change that thread's bits too.
            return policy
    return newest


def _apply() -> None:
    global _batch_invariant
    policy, device = _policy_in_force(), _routed_device()
    if policy is None or device is None:
        ops._stop_routing()
    else:
        always, batch_invariant = bool(policy.always), bool(policy.batch_invariant)
        ops._start_routing(device, always, batch_invariant, policy.precision, policy.measure)
    verdicts.renew_budget()
    _batch_invariant = bool(policy and policy.batch_invariant)


def _routed_device() -> torch.device | None:
    if tiles("cpu"):  # The tests' emulator is attached.
        return torch.device("cpu")
    return torch.device("cuda") if torch.backends.cuda.is_built() else None
