"""No import or #include points back up the layers of docs/architecture.md."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

# From the top down. A layer may use itself and those below it.
CPP_LAYERS = ["torch", "plan", "passes", "launch", "cuda hip", "kernels", "epilogue", "tile arch"]
PYTHON_LAYERS = [
    "__main__",
    "_tools",
    "__init__",
    "parallel",
    "_blocks nn",
    "_rules",
    "_report _routing _verdicts _trials _compare",
    "_float8",
    "_plans",
    "_ops",
    "_program",
    "_library _tuning",
    "_build",
    "_spec",
    "reference _paths _version",
]


def cpp_part(path):
    """The instruction wrappers lie in each vendor's folder, but under everything."""
    return "arch" if "arch" in path.parts else path.parts[0]


def includes():
    for path in sorted((ROOT / "csrc").rglob("*.*")):
        for name in re.findall(r'#include "(\w+/.*)"', path.read_text()):
            yield path, cpp_part(path.relative_to(ROOT / "csrc")), cpp_part(Path(name))


def imports():
    package = ROOT / "torch_tilegemm"
    parts = {path.stem for path in package.iterdir()}
    for path in sorted(package.rglob("*.py")):
        own = path.relative_to(package).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == len(own):
                for name in [node.module] if node.module else [x.name for x in node.names]:
                    first = name.partition(".")[0]
                    yield path, own[0], first if first in parts else "__init__"


@pytest.mark.parametrize(("layers", "uses"), [(CPP_LAYERS, includes), (PYTHON_LAYERS, imports)])
def test_nothing_points_up(layers, uses):
    depth = {part: index for index, layer in enumerate(layers) for part in layer.split()}
    found = list(uses())
    assert len(found) > 100
    assert [f"{path} uses {used}" for path, own, used in found if depth[used] < depth[own]] == []
