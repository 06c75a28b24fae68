"""Random calls compared with the reference: what `check` and the property tests share.

case    one call, as plain values whose repr reproduces it
program the epilogue of a case of `fused_gemm`
draw    makes cases, out of the parts in `choices`; `operands` has sums and 4-bit weights
forcing gives a case its plan
verify  runs a case amid poisoned memory, and compares every element
bounds  how far a right result can be from the exact one
blocks  draws and judges a call of a block, whose formula is in `stock`
"""

from .blocks import BlockCase, draw_block_case
from .case import Case, Encoding, View
from .draw import draw_case, draw_grouped_case, draw_program_case, draw_scaled_case
from .operands import draw_four_bit_case, draw_four_bit_program_case, draw_sum_case
from .program import RandomProgram
from .verify import Mismatch, verify

__all__ = [
    "BlockCase",
    "Case",
    "Encoding",
    "Mismatch",
    "RandomProgram",
    "View",
    "draw_block_case",
    "draw_case",
    "draw_four_bit_case",
    "draw_four_bit_program_case",
    "draw_grouped_case",
    "draw_program_case",
    "draw_scaled_case",
    "draw_sum_case",
    "verify",
]
