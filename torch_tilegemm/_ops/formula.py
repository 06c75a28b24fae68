"""`gemm`, `gemm_` and `grouped_gemm` where a transform is a function, or `b` is of 4 bits.

A function of `a` or `b` is a pass of its own. One of `c`, or an activation, makes the whole formula
a program. So does a gradient that must pass a 4-bit weight.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from . import call
from .binding import ops
from .operands import autocast, is_column_major, product_types, type_of_b
from .products import encoded_gemm, needs_gradient
from .quantized_weight import QuantizedWeight, values_of
from .transforms import TRANSFORMS, Function, Transform, mapped

_WITHOUT_INFINITY = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)


def are_names(activation: Transform, a: Transform, b: Transform, c: Transform) -> bool:
    return not (callable(activation) or callable(a) or callable(b) or callable(c))


def gemm(a: Tensor, b: Any, *arguments: Any, **options: Any) -> Any:
    is_encoded = isinstance(b, QuantizedWeight)
    is_program = needs_program(options) or (is_encoded and needs_gradient(a, *arguments))
    a, b = transform_operands(autocast(a), autocast(b), options, is_program)
    if is_program:
        return lower(a, b, *arguments, **options).run()
    if is_encoded:
        return encoded_gemm(a, b, None, *arguments, **options)
    return ops.gemm(a, b, *arguments, **options)


def gemm_(c: Tensor, a: Tensor, b: Any, *arguments: Any, **options: Any) -> None:
    if needs_gradient(c, a, b, *arguments):
        raise RuntimeError("gemm_ is not differentiable, but an input requires a gradient")
    is_program = needs_program(options) or isinstance(b, QuantizedWeight)
    a, b = transform_operands(a, b, options, is_program)
    if is_program:
        fused = lower(a, b, c, *arguments, **options, out_dtype=c.dtype)
        ops._fused_gemm_into(
            [c[(None,) * fused.added_dims]], *fused.arguments(), **fused.keywords or {}
        )
    else:
        ops.gemm_(c, a, b, *arguments, **options)


def grouped_gemm(
    a: Tensor,
    b: Any,
    offsets: Tensor,
    bias: Tensor | None,
    *,
    activation: Any,
    out_dtype: torch.dtype | None,
    **options: Any,
) -> Any:
    a, b = autocast(a), autocast(b)
    if not callable(activation) and not needs_gradient(a, bias):
        options |= {"bias": bias, "activation": activation, "out_dtype": out_dtype}
        return encoded_gemm(a, b, offsets, **options)
    dtype, activation = _result_dtype(a, b, out_dtype, scaled=False), _function(activation)
    if b.dim() != 3:  # Programs have no groups along the sum.
        b = values_of(b, a.dtype)
        arithmetic, _ = product_types(a.dtype, b.dtype)
        sums = ops.grouped_gemm(a, b, offsets, bias, out_dtype=arithmetic, **options)
        return mapped(activation or call.bare, sums, dtype)
    _check_bias(bias, (b.shape[0], b.shape[2]))
    inputs = [] if bias is None else [bias[:, None]]
    epilogue = functools.partial(_formula, activation, None, False, bias is not None)
    return call.lower(
        a, b, epilogue, inputs, offsets, out_dtype=dtype, **options, formula_names=("bias",)
    ).run()


def needs_program(options: dict[str, Any]) -> bool:
    return callable(options.get("activation")) or callable(options.get("c_transform"))


def transform_operands(
    a: Tensor, b: Any, options: dict[str, Any], is_program: bool
) -> tuple[Tensor, Any]:
    """Applies the transforms of `a` and `b` that the op can't, and takes them from `options`."""
    if isinstance(b, QuantizedWeight) and options.get("b_transform") is not None:
        raise RuntimeError("b_transform is given, but a QuantizedWeight takes none")
    if is_program or callable(options.get("a_transform")):
        a = _transformed(a, options.pop("a_transform", None))
    if is_program or callable(options.get("b_transform")):
        b = _transformed(b, options.pop("b_transform", None))
    return a, b


def lower(
    a: Tensor,
    b: Any,
    c: Tensor | None = None,
    alpha: Any = 1,
    beta: Any = 1,
    bias: Tensor | None = None,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    *,
    activation: Transform = None,
    c_transform: Transform = None,
    out_dtype: torch.dtype | None = None,
    **options: Any,
) -> call.Call:
    """The formula as a program, for operands that need no more transforming."""
    dtype = _result_dtype(a, b, out_dtype, scaled=a_scale is not None or b_scale is not None)
    _check_bias(bias, tuple(b.shape[-1:]) if b.dim() > 1 else (1,))
    if alpha == 0:
        unread = torch.ones((), dtype=torch.bool, device=a.device)
        a = torch.where(unread, a.new_zeros(()), a)
        b = (
            torch.where(unread, b.new_zeros(()), b)
            if isinstance(b, Tensor)
            else a.new_zeros(b.shape)
        )

    inputs: dict[str, Any] = {} if alpha == 1 else {"alpha": _real("alpha", alpha)}
    of_c = None
    if c is not None and beta != 0:
        inputs |= {"c": c, "beta": _real("beta", beta)}
        of_c = _rounding(c_transform, c.dtype)
    if bias is not None:
        inputs["bias"] = bias if b.dim() > 1 else bias[0]
    epilogue = functools.partial(
        _formula, _function(activation), of_c, bool(alpha != 1), bias is not None
    )
    arguments = list(inputs.values()), None, a_scale, b_scale, dtype
    return call.lower(a, b, epilogue, *arguments, **options, formula_names=tuple(inputs))


def _formula(
    activation: Function | None,
    of_c: Function | None,
    has_alpha: bool,
    has_bias: bool,
    total: Tensor,
    *inputs: Any,
) -> Tensor:
    if has_alpha:
        total, inputs = total * inputs[0], inputs[1:]
    if of_c is not None:
        total = total + of_c(inputs[0].to(total.dtype, copy=True)) * inputs[1]
    if has_bias:
        total = total + inputs[-1]
    return total if activation is None else activation(total)


def _transformed(x: Tensor, transform: Transform) -> Tensor:
    if transform is None:
        return x
    if x.is_complex():
        raise RuntimeError(f"an operand is {x.dtype}, but a function takes only real types")
    function = _rounding(transform, x.dtype)
    if is_column_major(x):  # Read it in the order of memory.
        return mapped(function, x.mT, x.dtype).mT
    return mapped(function, x, x.dtype)


def _rounding(transform: Transform, dtype: torch.dtype) -> Function:
    """The transform, and then a rounding to the type of what it transforms."""
    function = _function(transform)
    return torch.clone if function is None else functools.partial(_rounded, function, dtype)


def _rounded(function: Function, dtype: torch.dtype, x: Tensor) -> Tensor:
    value = function(x)
    if not isinstance(value, Tensor):
        return value  # The tracer refuses it.
    value = value.to(x.dtype)
    if dtype in _WITHOUT_INFINITY:  # They saturate, as integers do.
        value = value.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    if dtype.is_floating_point:
        return value.to(dtype).to(x.dtype) if dtype.itemsize < x.dtype.itemsize else value
    if dtype == torch.bool:
        return value.round().bool().to(x.dtype)
    return value.round().clamp(float(torch.iinfo(dtype).min), float(torch.iinfo(dtype).max))


def _function(transform: Transform) -> Function | None:
    if isinstance(transform, str) and transform not in TRANSFORMS:
        raise RuntimeError(
            f"a transform is {transform!r}, but must be one of {', '.join(TRANSFORMS)}, "
            "or a function"
        )
    return TRANSFORMS[transform] if isinstance(transform, str) else transform


def _result_dtype(a: Tensor, b: Any, out_dtype: torch.dtype | None, scaled: bool) -> torch.dtype:
    b_type = type_of_b(a, b)
    is_int32 = a.dtype == b_type == torch.int8 and not scaled
    dtype = out_dtype or (torch.int32 if is_int32 else product_types(a.dtype, b_type)[1])
    if not dtype.is_floating_point or dtype.itemsize == 1:
        raise RuntimeError(
            f"the result is {dtype}, but with a function it must be float16, bfloat16, float32 or "
            "float64. Set out_dtype."
        )
    return dtype


def _check_bias(bias: Tensor | None, shape: tuple[int, ...]) -> None:
    if bias is not None and bias.shape != shape:
        raise RuntimeError(f"bias has shape {tuple(bias.shape)}, but must have {shape}")


def _real(name: str, scalar: Any) -> Any:
    if isinstance(scalar, complex) and scalar.imag:
        raise RuntimeError(f"{name} is {scalar}, but with a function it must be real")
    return scalar.real if isinstance(scalar, complex) else scalar * 1.0
