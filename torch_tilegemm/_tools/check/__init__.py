"""Random calls compared with the reference: what `check` and the property tests share.

case    one call, as plain values whose repr reproduces it
draw    makes cases, from any source of choices
verify  runs a case amid poisoned memory, and compares every element
bounds  how far a right result can be from the exact one
"""

from .case import Case, View
from .draw import draw_case, draw_grouped_case
from .verify import Mismatch, verify

__all__ = ["Case", "Mismatch", "View", "draw_case", "draw_grouped_case", "verify"]
