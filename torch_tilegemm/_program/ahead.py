"""Lets a caller with many programs compile them side by side.

An impatient thread never waits for a compiler: the work goes on in a thread of its own, and the
call raises. A rehearsal passes over such calls, and so starts all that a real run will need.
Spare threads work on what a later call may need, and nobody waits for that until then.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class StillCompilingError(Exception):
    pass


class _Caller(threading.local):
    is_impatient = False
    is_rehearsing = False
    is_spare = False


caller = _Caller()
_jobs: dict[Hashable, Future[Any]] = {}
_spare_cores = threading.Semaphore(min(8, len(os.sched_getaffinity(0)) // 2) or 1)


def result_of(key: Hashable, make: Callable[[], T]) -> T:
    """`make()`, unless a thread has started on the same key."""
    if key not in _jobs and not caller.is_impatient and not caller.is_spare:
        return make()
    new: Future[T] = Future()
    job: Future[T] = _jobs.setdefault(key, new)
    if job is new:
        try:  # No daemon: a compiler must not be unloaded while it runs.
            threading.Thread(target=_run, args=(job, make), daemon=False).start()
        except RuntimeError:  # The process is ending, or may have no more threads.
            _run(job, make)
    if caller.is_impatient and not job.done():
        raise StillCompilingError
    return job.result()


def in_spare_time(work: Callable[[], object]) -> None:
    """`work` may never start, and an error of its own is left for a call that needs it to meet."""

    def run() -> None:
        caller.is_spare = True
        with _spare_cores, contextlib.suppress(Exception):
            if threading.main_thread().is_alive():
                work()

    with contextlib.suppress(RuntimeError):
        threading.Thread(target=run, daemon=False).start()


def _run(job: Future[T], make: Callable[[], T]) -> None:
    try:
        job.set_result(make())
    except BaseException as error:
        job.set_exception(error)
