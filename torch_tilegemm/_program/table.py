"""The elementwise operations of programs. Adding one is adding a row.

Exported programs name these rows, so a name keeps its meaning for ever.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

# The types of a program's values, and their names in C++.
FLOATS = {"float32": "float", "float64": "double"}
INTEGERS = {name: f"{name}_t" for name in ("uint8", "int8", "int16", "int32", "int64")}
BOOL = {"bool": "bool"}
NUMBERS = FLOATS | INTEGERS
BITS = INTEGERS | BOOL
TYPES = NUMBERS | BOOL

# These are only stored. A value that is cast to one is rounded, and widened again.
NARROW_FLOATS = {
    "float16": "Half",
    "bfloat16": "BFloat16",
    "float8_e4m3fn": "Float8E4M3",
    "float8_e5m2": "Float8E5M2",
    "float8_e4m3fnuz": "Float8E4M3Fnuz",
    "float8_e5m2fnuz": "Float8E5M2Fnuz",
}


@dataclass(frozen=True)
class Operation:
    """The arguments have one of `types`, all the same, and so has the result unless it `tests`.

    There are two exceptions: `where` starts with a bool, and `cast` gives any type.
    """

    name: str
    """Also the name of the ATen op that is traced to it, if there is one."""
    expression: str
    """C++ in `tilegemm::detail`, of the variables {0}, {1} and {2}. {T} is the result's type."""
    cost: int
    """Roughly the instructions that it takes in float32."""
    types: dict[str, str]
    function: Callable[..., Tensor]
    """The same in PyTorch, which also knows its derivative."""
    integer_expression: str | None = None
    tests: bool = False

    @property
    def arity(self) -> int:
        return sum(f"{{{index}}}" in self.expression for index in range(3))

    def source(self, dtype: str, *variables: str) -> str:
        """The C++ expression for a result of that type."""
        expression = (dtype in INTEGERS and self.integer_expression) or self.expression
        return f"static_cast<{TYPES[dtype]}>({expression.format(*variables, T=TYPES[dtype])})"


def _row(
    name: str,
    expression: str,
    cost: int,
    types: dict[str, str] = FLOATS,
    function: Callable[..., Tensor] | None = None,
    integers: str | None = None,
) -> Operation:
    return Operation(name, expression, cost, types, function or getattr(torch, name), integers)


def _test(name: str, operator: str) -> Operation:
    return Operation(name, f"{{0}} {operator} {{1}}", 1, TYPES, getattr(torch, name), tests=True)


def _rounding(dtype: str) -> Operation:
    def rounded(x: Tensor) -> Tensor:
        stored = getattr(torch, dtype)
        if dtype.endswith("fnuz"):  # PyTorch would make NaN of what the kernels saturate.
            x = x.clamp(torch.finfo(stored).min, torch.finfo(stored).max)
        return x.to(stored).to(x.dtype)

    expression = f"convert<float>(convert<{NARROW_FLOATS[dtype]}>({{0}}))"
    return _row(f"round_to_{dtype}", expression, 2, {"float32": "float"}, rounded)


_gelu_tanh = functools.partial(functional.gelu, approximate="tanh")
_truncated_quotient = functools.partial(torch.div, rounding_mode="trunc")
_floored_quotient = functools.partial(torch.div, rounding_mode="floor")

_ROWS = [
    # Arithmetic. Integers wrap, which in C++ only unsigned ones do.
    _row("add", "{0} + {1}", 1, TYPES, integers="uint64_t({0}) + uint64_t({1})"),
    _row("sub", "{0} - {1}", 1, NUMBERS, integers="uint64_t({0}) - uint64_t({1})"),
    _row("mul", "{0} * {1}", 1, NUMBERS, integers="uint64_t({0}) * uint64_t({1})"),
    _row("neg", "-{0}", 0, NUMBERS, integers="0 - uint64_t({0})"),
    _row("abs", "transforms::abs({0})", 0, NUMBERS, integers="{0} < 0 ? 0 - uint64_t({0}) : {0}"),
    _row("sign", "({0} > 0) - ({0} < 0)", 3, NUMBERS),
    _row("copysign", "::copysign({0}, {1})", 1),
    _row("div", "math::quotient({0}, {1})", 6),
    _row("trunc_divide", "math::truncated_quotient({0}, {1})", 12, NUMBERS, _truncated_quotient),
    _row("floor_divide", "math::floored_quotient({0}, {1})", 50, NUMBERS, _floored_quotient),
    _row("fmod", "math::modulus({0}, {1})", 30, NUMBERS),
    _row("remainder", "math::remainder({0}, {1})", 35, NUMBERS),
    _row("pow", "::pow({0}, {1})", 60, NUMBERS, integers="math::integer_power({0}, {1})"),
    _row("sqrt", "::sqrt({0})", 8),
    _row("rsqrt", "math::rsqrt({0})", 4),
    _row("hypot", "::hypot({0}, {1})", 25),
    # Comparisons, logic and choices. A clamp differs from `maximum` in its gradient at a tie.
    _test("eq", "=="),
    _test("ne", "!="),
    _test("lt", "<"),
    _test("le", "<="),
    _test("gt", ">"),
    _test("ge", ">="),
    _row("bitwise_and", "{0} & {1}", 1, BITS),
    _row("bitwise_or", "{0} | {1}", 1, BITS),
    _row("bitwise_xor", "{0} ^ {1}", 1, BITS),
    _row("bitwise_not", "!{0}", 1, BITS, integers="~{0}"),
    _row("where", "{0} ? {1} : {2}", 1, TYPES),
    _row("maximum", "math::maximum({0}, {1})", 2, TYPES),
    _row("minimum", "math::minimum({0}, {1})", 2, TYPES),
    _row("fmax", "::fmax({0}, {1})", 1, NUMBERS, integers="math::maximum({0}, {1})"),
    _row("fmin", "::fmin({0}, {1})", 1, NUMBERS, integers="math::minimum({0}, {1})"),
    _row("clamp_min", "math::maximum({0}, {1})", 2, NUMBERS),
    _row("clamp_max", "math::minimum({0}, {1})", 2, NUMBERS),
    # Rounding.
    _row("floor", "::floor({0})", 1),
    _row("ceil", "::ceil({0})", 1),
    _row("trunc", "::trunc({0})", 1),
    _row("round", "::rint({0})", 1),
    _row("cast", "{0}", 1, TYPES, Tensor.to),
    *map(_rounding, NARROW_FLOATS),
    _row("detach", "{0}", 0),
    # Exponentials, logarithms and their kin.
    _row("exp", "math::exp({0})", 3),
    _row("exp2", "::exp2({0})", 4),
    _row("expm1", "::expm1({0})", 20),
    _row("log", "::log({0})", 20),
    _row("log2", "::log2({0})", 20),
    _row("log10", "::log10({0})", 20),
    _row("log1p", "::log1p({0})", 25),
    _row("sin", "::sin({0})", 40),
    _row("cos", "::cos({0})", 40),
    _row("tan", "::tan({0})", 45),
    _row("asin", "::asin({0})", 25),
    _row("acos", "::acos({0})", 25),
    _row("atan", "::atan({0})", 20),
    _row("atan2", "::atan2({0}, {1})", 45),
    _row("sinh", "::sinh({0})", 25),
    _row("cosh", "::cosh({0})", 15),
    _row("asinh", "::asinh({0})", 45),
    _row("acosh", "::acosh({0})", 45),
    _row("atanh", "::atanh({0})", 35),
    _row("erf", "::erf({0})", 22),
    _row("erfc", "::erfc({0})", 45),
    # gemm's activations, whose device versions are faster than their parts.
    _row("relu", "transforms::relu({0})", 2, NUMBERS),
    _row("tanh", "transforms::tanh({0})", 16),
    _row("sigmoid", "transforms::sigmoid({0})", 5),
    _row("silu", "transforms::silu({0})", 6, function=functional.silu),
    _row("gelu", "transforms::gelu({0})", 14, function=functional.gelu),
    _row("gelu_tanh", "transforms::gelu_tanh({0})", 8, function=_gelu_tanh),
    _row("normal_cdf", "transforms::normal_cdf({0})", 13, function=torch.special.ndtr),
]

OPERATIONS = {row.name: row for row in _ROWS}
