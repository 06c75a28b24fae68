"""Where the package keeps its sources, its libraries and its cache."""

import functools
import os
import stat
import tempfile
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
# An installed package holds csrc/ and specs/; in a checkout they lie beside it.
_SOURCE_ROOT = PACKAGE if (PACKAGE / "csrc").is_dir() else PACKAGE.parent
CSRC = _SOURCE_ROOT / "csrc"
SPECS = _SOURCE_ROOT / "specs"
INSTALLED_LIBRARIES = PACKAGE / "_lib"


def cache() -> Path:
    """The folder for rebuilt libraries, their objects and tuning results."""
    if chosen := os.environ.get("TILEGEMM_CACHE"):
        return Path(os.path.expanduser(chosen)).absolute()
    base = os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    folder = Path(base).absolute() / "torch_tilegemm"
    # In a container the user may have no home, or one that can't be written.
    if base.startswith("~") or not (os.path.isdir(folder) or _can_be_made(folder)):
        return _temporary_cache()
    return folder


def _can_be_made(folder: Path) -> bool:
    nearest = next(parent for parent in folder.parents if os.path.exists(parent))
    return os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)


@functools.cache
def _temporary_cache() -> Path:
    """Libraries are loaded from it, so nobody else may be able to write there."""
    try:
        folder = Path(tempfile.gettempdir(), f"torch_tilegemm-{os.getuid()}")
        folder.mkdir(0o700, exist_ok=True)
    except OSError:  # Nothing can be cached, but an installed build still loads.
        return Path(os.devnull)
    facts = folder.lstat()
    if stat.S_ISDIR(facts.st_mode) and facts.st_uid == os.getuid() and not facts.st_mode & 0o022:
        return folder
    return Path(tempfile.mkdtemp(prefix="torch_tilegemm-"))


def write_atomically(path: Path, content: bytes) -> None:
    """Readers see the old file or the new one, even if this process is killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
