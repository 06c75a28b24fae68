"""This package's version, which pyproject.toml reads, and the last torch it is tested with."""

__version__ = "0.1.0"

NEWEST_TESTED_TORCH = (2, 16)
