"""Creates a virtual environment that also sees the packages of the Python that runs this.

venv's own --system-site-packages sees only the base installation, and torch often lives in another
virtual environment.
"""

import importlib.util
import site
import sys
import venv
from pathlib import Path


def create(folder: Path) -> None:
    # Debian's Python may lack ensurepip, so an existing pip is used if there is one.
    venv.create(folder, symlinks=True, with_pip=not importlib.util.find_spec("pip"))
    (own,) = folder.resolve().glob(f"lib/python3.{sys.version_info.minor}*/site-packages")
    known = [*site.getsitepackages(), site.getusersitepackages()]
    outer = [path for path in sys.path if path in known or path.endswith("-packages")]
    lines = [f"import site; site.addsitedir({path!r})\n" for path in outer if Path(path) != own]
    (own / "outer-environment.pth").write_text("".join(lines))


if __name__ == "__main__":
    create(Path(sys.argv[1]))
