"""The layout analyser: which thread moves which element, and what that costs in bank conflicts."""

from .access import Access, View, views_of
from .report import describe
from .svg import draw

__all__ = ["Access", "View", "describe", "draw", "views_of"]
