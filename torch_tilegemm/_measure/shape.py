"""A product as a benchmark names it: sizes, type, layout and epilogue."""

from collections.abc import Collection
from dataclasses import dataclass

import torch

from .._ops.scales import BLOCK

DTYPES = {
    name: getattr(torch, name)
    for name in (
        *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
        *("int8", "float8_e4m3fn", "float8_e5m2"),
    )
} | {"tf32": torch.float32, "4bit": torch.bfloat16}
LAYOUTS = ("nn", "nt", "tn", "tt")
ACTIVATIONS = {
    "bias": None,
    "bias_relu": "relu",
    "bias_gelu": "gelu_tanh",  # The form that cuBLASLt fuses.
    "bias_gelu_erf": "gelu",
    "bias_silu": "silu",
}
SCALED = ("tensor_scales", "row_scales")
BLOCK_SCALED = {"block_scales": BLOCK, "column_block_scales": 1}  # Columns that share one.
PROGRAMS = ("swiglu", "swiglu_gradient", "residual_squares", "relu_gradient", "exponentials")
EPILOGUES = (
    "none",
    "alpha_beta",
    *ACTIVATIONS,
    "accumulate_fp32",
    *SCALED,
    *BLOCK_SCALED,
    "adapter",
    *PROGRAMS,
)

_MAX_ELEMENTS = 1 << 40  # Of a matrix, with its batch. No GPU holds as many.
_MAX_GROUPS = 1 << 20


@dataclass(frozen=True)
class Shape:
    """(m, k) @ (k, n), `batch` times.

    In the `grouped` and `experts` suites `batch` counts the groups. In `gram`, b is a's transpose.
    """

    m: int
    n: int
    k: int
    batch: int = 1
    dtype: str = "bfloat16"
    layout: str = "nt"  # A letter each for a and b: n is row-major, t a transposed view.
    epilogue: str = "none"
    suite: str = "custom"
    name: str = ""

    def __post_init__(self) -> None:
        for field, choices in (("dtype", DTYPES), ("layout", LAYOUTS), ("epilogue", EPILOGUES)):
            if (value := getattr(self, field)) not in choices:
                raise ValueError(f"{field} is {value!r}, but must be one of {', '.join(choices)}")
        if self._most_elements() >= _MAX_ELEMENTS:
            raise ValueError(f"{self.extents} is too large: a tensor would have 2^40 elements")
        if self.grouped and self.batch > _MAX_GROUPS:
            raise ValueError(f"batch is {self.batch}, but there can be at most 2^20 groups")
        if self.gram and (self.m != self.n or self.layout not in ("nt", "tn")):
            raise ValueError(f"{self} is no Gram matrix: that has m equal to n, and is nt or tn")
        if self.dtype == "4bit" and (self.k if self.layout[1] == "t" else self.n) % 32:
            raise ValueError(f"{self} has a weight whose rows are no whole groups of 32")
        if self.epilogue == "swiglu" and (self.n % 2 or self.gram):
            raise ValueError(f"{self} has no b of two halves, for gate and up")
        if self.epilogue not in self._epilogues():
            what = "grouped" if self.grouped else self.dtype
            allowed = ", ".join(self._epilogues())
            raise ValueError(f"epilogue is {self.epilogue!r}, but {what} takes {allowed}")

    def _most_elements(self) -> int:
        a, b, result = self.m * self.k, self.k * self.n, self.m * self.n
        if not self.grouped:
            return self.batch * max(a, b, result)
        return max(a, b, result, self.batch * (result if self.layout == "tn" else b))

    def _epilogues(self) -> Collection[str]:
        dtype = DTYPES[self.dtype]
        if self.grouped:
            return ("none",)
        if self.dtype == "4bit":
            return ("none", "bias")
        if dtype.itemsize == 1:
            return ("none", *SCALED, *(BLOCK_SCALED if dtype.is_floating_point else ()))
        if dtype.is_complex:
            return ("none", "alpha_beta", "bias")
        in_16_bits = ("accumulate_fp32", "adapter", *PROGRAMS) if dtype.itemsize == 2 else ()
        return ("none", "alpha_beta", *ACTIVATIONS, *SCALED, *in_16_bits)

    @property
    def grouped(self) -> bool:
        return self.suite in ("grouped", "experts")

    @property
    def gram(self) -> bool:
        return self.suite == "gram"

    @property
    def flops(self) -> int:
        per_product = 8 if DTYPES[self.dtype].is_complex else 2
        return per_product * self.m * self.n * self.k * (1 if self.grouped else self.batch)

    @property
    def extents(self) -> str:
        return f"{self.batch}x" * (self.batch > 1) + f"{self.m}x{self.n}x{self.k}"

    def __str__(self) -> str:
        epilogue = "" if self.epilogue == "none" else self.epilogue
        return " ".join(filter(None, (self.extents, self.dtype, self.layout, epilogue)))
