"""Who runs a block's products: our kernels, or the vendor's with our programs after them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._ops import float8, vendor
from .._ops.binding import choices, ops
from .._ops.call import Function, Input, bare, run_into
from .._ops.products import encoded_gemm, multiply
from .._ops.quantized_weight import QuantizedWeight, values_of
from .._routing import is_batch_invariant
from .._routing.standing import settings_for, standing
from .._routing.verdicts import conclusions

# Less one Python frame each: a block's kernels are never compiled.
_gemm: Callable[..., Tensor] = ops.gemm.default._op
_gemm_into: Callable[..., None] = ops.gemm_.default._op
_grouped_gemm: Callable[..., Tensor] = ops.grouped_gemm.default._op


class Products:
    """Ours. One that sums `over_tokens` is a weight's gradient, and never batch invariant."""

    by_vendor, are_right = False, True

    def __init__(self, precision: str | None = None, batch_invariant: bool = False) -> None:
        self._options = choices(precision, batch_invariant), choices(precision, False)

    def run_into(
        self,
        outputs: Sequence[Tensor],
        a: Tensor,
        b: Any,
        function: Function,
        *inputs: Input,
        ends: Tensor | None = None,
    ) -> None:
        """With `ends` the product is grouped. Only ours leave the rows past the last end alone."""
        options = self._options[0]
        if ends is not None:
            options = options | {"offsets": ends, "fills_rest": False}
        run_into(outputs, a, b, function, *inputs, **options)

    def multiply(self, a: Tensor, b: Any, over_tokens: bool = False) -> Tensor:
        product = encoded_gemm if isinstance(b, QuantizedWeight) else _gemm
        return product(a, b, **self._options[over_tokens])

    def add_two(self, a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Tensor:
        """`a @ b + c @ d`, rounded once."""
        options = self._options[0]
        if a.itemsize > 2 or "precision" in options:
            return multiply([a, c], [b, d], a.dtype, **options)
        total = a.new_empty(len(a), b.shape[1])
        run_into([total], (a, c), (b, d), bare, **options)  # Unlike that, it can be warmed up.
        return total

    def multiply_into(
        self, c: Tensor, a: Tensor, b: Any, beta: int = 0, over_tokens: bool = False
    ) -> None:
        """Only a weight's gradient is added to, so `beta` is 0 if `b` is of 4 bits."""
        if isinstance(b, QuantizedWeight):
            return self.run_into([c], a, b, bare)
        _gemm_into(c, a, b, beta=beta, **self._options[over_tokens])

    def scaled_into(
        self, c: Tensor, a: Tensor, b: Tensor, scale: Tensor, over_tokens: bool = False
    ) -> None:
        if self.by_vendor or scale.dtype != torch.float32 or isinstance(b, QuantizedWeight):
            self.multiply_into(c, a, b, 0, over_tokens)
            run_into([c], None, None, lambda a, b: a * b, c, scale)
        else:
            _gemm_into(c, a, b, beta=0, a_scale=scale, **self._options[over_tokens])

    def grouped(self, a: Tensor, b: Any, ends: Tensor) -> Tensor:
        """Only ours zero the rows past the last end."""
        product = encoded_gemm if isinstance(b, QuantizedWeight) else _grouped_gemm
        return product(a, b, ends, **self._options[b.dim() == 2])


class VendorProducts(Products):
    """Where the vendor would make the host wait for groups, ours run them if they `are_right`."""

    by_vendor = True

    def __init__(self, are_right: bool) -> None:
        super().__init__()
        self.are_right = are_right

    def run_into(
        self,
        outputs: Sequence[Tensor],
        a: Tensor,
        b: Any,
        function: Function,
        *inputs: Input,
        ends: Tensor | None = None,
    ) -> None:
        if ends is None or self._takes_groups(a, b[-1] if isinstance(b, Sequence) else b, ends):
            run_into(outputs, a, b, function, *inputs, by_vendor=True, offsets=ends)
        else:
            super().run_into(outputs, a, b, function, *inputs, ends=ends)

    def multiply(self, a: Tensor, b: Tensor, over_tokens: bool = False) -> Tensor:
        return torch.mm(a, values_of(b, a.dtype))

    def add_two(self, a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Tensor:
        return self.multiply(a, b).addmm_(c, values_of(d, c.dtype))

    def multiply_into(
        self, c: Tensor, a: Tensor, b: Tensor, beta: int = 0, over_tokens: bool = False
    ) -> None:
        vendor.multiply_into(c, a, values_of(b, a.dtype), beta)

    def grouped(self, a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
        if not self._takes_groups(a, b, ends):
            return super().grouped(a, b, ends)
        return vendor.grouped_product(a, values_of(b, a.dtype), ends)

    def _takes_groups(self, a: Tensor, b: Any, ends: Tensor) -> bool:
        """It would need every expert decoded at once."""
        is_plain = isinstance(b, Tensor) and vendor.takes_groups_at_once(a, b, len(ends), a.device)
        return not self.are_right or is_plain


_ours = functools.cache(Products)


def products_for(
    device: torch.device,
    dtype: torch.dtype,
    m: int,
    n: int,
    k: int,
    precision: str | None = None,
    groups: int | None = None,
) -> Products:
    """For layers that take `m` tokens from width `k` to `n` or back, in both passes.

    A fitted card always gets ours. On any other, the choice is made once for a kind of call.
    """
    invariant = is_batch_invariant()
    if invariant or _is_fitted(device) or 0 in (n, k, groups):
        return _ours(precision, invariant)
    kind = device, dtype, 2 ** round(math.log2(m or 1)), n, k, precision, groups or 0
    if (key := (kind, settings_for(dtype))) not in conclusions:
        conclusions[key] = _choose(*kind)
    products: Products = conclusions[key]
    return products


def _is_fitted(device: torch.device) -> bool:
    if device in conclusions:
        return bool(conclusions[device])
    is_fitted: bool = ops._is_fitted(device)
    if device.type != "cpu":  # An emulator comes and goes.
        conclusions[device] = is_fitted
    return is_fitted


def _choose(
    device: torch.device,
    dtype: torch.dtype,
    m: int,
    n: int,
    k: int,
    precision: str | None,
    groups: int,
) -> Products:
    shapes = (m, k), (m, n), (groups, n, k) if groups else (n, k)
    x, y, weight = (torch.empty(it, dtype=dtype, device="meta") for it in shapes)
    ops.gemm(y.T, x, precision=precision)  # The vendor would not notice a bad precision.
    found = [standing(*it, device, groups) for it in ((x, weight.mT), (y, weight), (y.T, x))]
    if precision == "float8":
        needs_ours = float8.planned_float8(m, n, k, dtype, device) is not None
    else:
        needs_ours = precision is not None and dtype == torch.float32
    are_right = all(it.is_right for it in found)
    if are_right and (needs_ours or all(it.keeps_up for it in found)):
        return _ours(precision, False)
    return VendorProducts(are_right)
