"""Builds a library into the cache: locks a work folder, fills it, and follows the worker.

Sources are copied into the work folder by content. So a build is incremental wherever the package
lies (pip unpacks it somewhere new each time), and an edit made meanwhile can't reach it.
"""

import contextlib
import dataclasses
import json
import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from .._paths import CSRC, cache
from . import store, toolchain
from .recipes import Binding, Job, Kernels, digest, write_if_changed
from .store import Library
from .toolchain import BuildError

_HERE = Path(__file__).parent


def build(recipe: Binding | Kernels) -> Library:
    """Returns the cached library for `recipe`. Of many callers at once, one builds it."""
    identity = recipe.identity()
    path = store.cache_folder() / f"{recipe.kind}-{digest(identity)}.so"
    if library := _cached(path):
        return library

    work = cache() / "work" / f"{recipe.kind}-{recipe.toolchain_key()}"
    with _locked(work, recipe):
        if library := _cached(path):
            return library
        jobs = toolchain.job_count()
        say(f"building {recipe} with {jobs} job{'s' * (jobs > 1)}, in {work}")
        start = time.monotonic()
        _mirror(recipe.files(), work / "csrc")
        job = recipe.prepare(work)
        content = _run_worker(job, work, jobs, recipe).read_bytes()
        library = Library(
            path=path,
            kind=recipe.kind,
            size=len(content),
            seconds=round(time.monotonic() - start, 1),
            tiles=tuple(job.tiles),
            notes=tuple(_ptxas_notes(job, work)),
            cuda=toolchain.toolkit("cuda").version if job.vendor == "cuda" else "",
            **identity,
        )
        library.save(content)
    say(f"built {recipe} in {library.seconds:.0f} s, {library.size / 1e6:.1f} MB")
    store.prune_cache(recipe.kind)
    return library


def _cached(path: Path) -> Library | None:
    library = store.read(path.with_suffix(".json"))
    return None if library is None or library.needs_newer_driver() else library


def say(message: str) -> None:
    print(f"torch_tilegemm: {message}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def _locked(work: Path, recipe: Binding | Kernels) -> Iterator[None]:
    """The kernel holds this lock, and drops it when its process dies."""
    lock = filelock.FileLock(work / "lock")
    try:
        work.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            say(f"waiting for another process, which is building {recipe}")
            lock.acquire()
    except OSError as error:
        raise BuildError(
            f"can't build in {work}: {error.strerror}. Set TILEGEMM_CACHE to a writable folder."
        ) from None
    try:
        yield
    finally:
        lock.release()


def _mirror(files: dict[str, bytes], folder: Path) -> None:
    for path in list(folder.rglob("*")):
        if path.is_file() and path.relative_to(folder).as_posix() not in files:
            path.unlink()
    for name, content in files.items():
        write_if_changed(folder / name, content)


def _run_worker(job: Job, work: Path, jobs: int, recipe: Binding | Kernels) -> Path:
    """A child process, because importing cpp_extension initialises the GPU driver."""
    order = dataclasses.asdict(job) | {"python_path": [os.path.abspath(p) for p in sys.path]}
    (work / "job.json").write_text(json.dumps(order, default=str, indent=2))
    write_if_changed(work / "launcher.py", (_HERE / "launcher.py").read_bytes())
    environment = os.environ | {
        "MAX_JOBS": str(jobs),
        "PATH": os.pathsep.join(
            [os.environ.get("PATH", os.defpath), str(Path(toolchain.ninja()).parent)]
        ),
        "NINJA_STATUS": "[%f/%t] ",
        # No path of this Python: ninja would rebuild everything for another environment.
        "PYTORCH_NVCC": f'"$$TILEGEMM_PYTHON" -I -S {shlex.quote(str(work / "launcher.py"))}',
        "TILEGEMM_PYTHON": sys.executable,
        "CCACHE_BASEDIR": str(work),
    }
    transcript = []
    with subprocess.Popen(
        [sys.executable, "-I", str(_HERE / "worker.py")],
        cwd=work,
        env=environment,
        stdin=subprocess.PIPE,  # Closes when this process ends, which stops the worker.
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
        text=True,
        errors="replace",
    ) as worker:
        assert worker.stdout is not None
        for line in worker.stdout:
            if step := re.match(r"(\[\d+/\d+\]) .* -o \S*/(\S+)\.o\b", line):
                say(f"  {step[1]} {step[2]}")
            elif not re.match(r"FAILED: |ninja: no work|.* -c -c .* -o ", line):
                transcript.append(re.sub(rf"({re.escape(str(work))}|\.\.)/csrc", str(CSRC), line))
        status = worker.wait()
    if status != 0:
        raise BuildError(f"building {recipe} failed:\n{''.join(transcript)}")
    sys.stderr.writelines(transcript)
    return work / "library.so"


def _ptxas_notes(job: Job, work: Path) -> Iterator[str]:
    """Each costs a tensor-core kernel much of its speed, and is no error to the compiler."""
    for source in job.sources:
        if source.suffix == ".cu":
            log = (work / "logs" / f"{source.name}.log").read_text(errors="replace")
            yield from find_notes(log, source.stem, source.name in job.must_not_spill)


def find_notes(log: str, name: str, must_not_spill: bool) -> list[str]:
    notes = [
        f"{name}: {note}"
        for note in re.findall(r"\(C75\d\d\).*?(?= in (?:the )?function|$)", log, re.M)
    ]
    spilled = max(map(int, re.findall(r"(\d+) bytes spill stores", log)), default=0)
    if spilled and must_not_spill:
        notes.append(f"{name}: spills {spilled} bytes")
    return list(dict.fromkeys(notes))
