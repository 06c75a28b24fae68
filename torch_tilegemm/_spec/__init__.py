"""The spec's loader and C++ generator.

The build backend loads this package on its own, so it needs only PyYAML and imports relatively.
"""

from .architecture import Architecture
from .document import SpecError
from .generator import Source, generate
from .loader import DEFAULT_PATH, Spec, load
from .tile import Tile

__all__ = [
    "DEFAULT_PATH",
    "Architecture",
    "Source",
    "Spec",
    "SpecError",
    "Tile",
    "generate",
    "load",
]
