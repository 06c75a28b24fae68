"""Random calls compared with the reference: what `check` and the property tests share.

case    one call, as plain values whose repr reproduces it
program the epilogue of a case of `fused_gemm`
draw    makes cases, out of the parts in `choices`
verify  runs a case amid poisoned memory, and compares every element
bounds  how far a right result can be from the exact one
"""

from .case import Case, View
from .draw import draw_case, draw_grouped_case, draw_program_case
from .program import Program
from .verify import Mismatch, verify

__all__ = [
    "Case",
    "Mismatch",
    "Program",
    "View",
    "draw_case",
    "draw_grouped_case",
    "draw_program_case",
    "verify",
]
