"""What `FlopCounterMode` counts: as for ATen's products, two per multiply-add, and no epilogue."""

import functools
import math
from typing import Any

import torch

from .._ops.binding import ops
from .._ops.operands import product_shape
from .._ops.terms import from_arguments
from .arguments import named


def register() -> None:
    from torch.utils.flop_counter import register_flop_formula

    register_flop_formula([ops.gemm, ops._gemm_with_pre_activation])(_dense)
    register_flop_formula([ops.grouped_gemm, ops._grouped_gemm_with_pre_activation])(_grouped)
    register_flop_formula(ops.gemm_)(_in_place)
    for op in (ops._fused_gemm, ops._fused_gemm_into, ops._encoded_gemm):
        register_flop_formula(op, get_raw=True)(functools.partial(_of_terms, op.default))


def _dense(a: torch.Size, *_: Any, out_shape: Any, **__: Any) -> int:
    result = out_shape if isinstance(out_shape, torch.Size) else out_shape[0]
    return _in_place(result, a)


def _in_place(c: torch.Size, a: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * math.prod(c) * a[-1]


def _grouped(a: torch.Size, b: torch.Size, *_: Any, **__: Any) -> int:
    """An upper bound, since the host doesn't know where the last group ends."""
    return 2 * math.prod(a) * b[-1]


def _of_terms(op: Any, *args: Any, **kwargs: Any) -> int:
    given = named(op, args, kwargs)
    a, b = given["a"], given["b"] if isinstance(given["b"], list) else [given["b"]]
    terms = from_arguments(a, b, given.get("terms"), given["encodings"], given["decoding"])
    if not terms:
        return 0
    shape = product_shape(a, terms[0].b[0], given["offsets"] is not None)
    return 2 * len(b) * math.prod(shape) * sum(term.a.shape[-1] for term in terms)
