"""The layout analyser: which thread moves which element, and what that costs in bank conflicts."""

from .access import Access
from .report import describe
from .svg import draw
from .views import View, views_of

__all__ = ["Access", "View", "describe", "draw", "views_of"]
