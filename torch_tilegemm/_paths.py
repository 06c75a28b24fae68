"""Where the package keeps its sources, its libraries and its cache."""

import os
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
        return Path(chosen).expanduser().absolute()
    base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(base).expanduser().absolute() / "torch_tilegemm"


def write_atomically(path: Path, content: bytes) -> None:
    """Readers see the old file or the new one, even if this process is killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
