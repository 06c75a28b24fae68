"""The element types that a tile can list, by their names in torch."""

from __future__ import annotations

from typing import NamedTuple


class Element(NamedTuple):
    enumerator: str  # In DType.
    cpp: str
    size: int
    sum_cpp: str  # The type in which its products are summed.
    sum_size: int


ELEMENTS = {
    "float16": Element("kFloat16", "Half", 2, "float", 4),
    "bfloat16": Element("kBFloat16", "BFloat16", 2, "float", 4),
    "float32": Element("kFloat32", "float", 4, "float", 4),
    "float64": Element("kFloat64", "double", 8, "double", 8),
    "complex64": Element("kComplex64", "Complex<float>", 8, "Complex<float>", 8),
    "complex128": Element("kComplex128", "Complex<double>", 16, "Complex<double>", 16),
    "int8": Element("kInt8", "int8_t", 1, "int32_t", 4),
    "float8_e4m3fn": Element("kFloat8E4M3", "Float8E4M3", 1, "float", 4),
    "float8_e5m2": Element("kFloat8E5M2", "Float8E5M2", 1, "float", 4),
    "float8_e4m3fnuz": Element("kFloat8E4M3Fnuz", "Float8E4M3Fnuz", 1, "float", 4),
    "float8_e5m2fnuz": Element("kFloat8E5M2Fnuz", "Float8E5M2Fnuz", 1, "float", 4),
}
