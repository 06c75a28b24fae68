"""`quantize_weight`."""

import torch
from torch import Tensor

from .quantized_weight import GROUPS, TABLES, QuantizedWeight

_USUAL_GROUPS = {"nf4": 64, "int4": 128, "mxfp4": 32}


def quantize_weight(
    weight: Tensor, format: str = "nf4", group: int | None = None
) -> QuantizedWeight:
    """Rounds each element to the nearest of its group's 16 values. Nothing is clipped.

    Args:
        weight: `(..., N, K)`, floating. It is not changed, and gets no gradient. A group with a NaN
            or an infinity becomes NaN.
        format: "nf4" or "int4", with float32 scales, or "mxfp4", with powers of two.
        group: How many neighbours along K share a scale: 32, 64, 128 or 256. By default 64 for
            "nf4", 128 for "int4" and 32 for "mxfp4".
    """
    if not isinstance(weight, Tensor) or not weight.is_floating_point():
        found = weight.dtype if isinstance(weight, Tensor) else f"a {type(weight).__name__}"
        raise TypeError(f"weight is {found}, but must be a floating tensor")
    if not isinstance(format, str) or format not in TABLES:
        raise ValueError(f"format is {format!r}, but must be one of {[*TABLES]}")
    group = _USUAL_GROUPS[format] if group is None else group
    if group not in GROUPS:
        raise ValueError(f"group is {group!r}, but must be one of {GROUPS}")
    if weight.dim() < 2 or weight.shape[-1] % group:
        raise ValueError(
            f"weight has shape {tuple(weight.shape)}, but must be (..., N, K), where K is a "
            f"multiple of the group, {group}"
        )

    groups = weight.detach().float().unflatten(-1, (weight.shape[-1] // group, group))
    scales = groups.abs().amax(-1) / max(TABLES[format])
    scales = scales.masked_fill(scales.isinf(), torch.nan)
    if format == "mxfp4":
        fractions, exponents = torch.frexp(scales.clamp(min=2.0**-126))
        powers = (exponents + 127 - (fractions == 0.5).int()).masked_fill(scales.isnan(), 255)
        scales = powers.to(torch.uint8).view(torch.float8_e8m0fnu)
    values, order = groups.new_tensor(TABLES[format]).sort(stable=True)
    ratios = (groups / scales.float().unsqueeze(-1)).nan_to_num_(0).contiguous()
    places = torch.bucketize(ratios, (values[:-1] + values[1:]) / 2, out_int32=True)
    codes = order.to(torch.uint8)[places].flatten(-2)
    return QuantizedWeight(codes[..., ::2] | codes[..., 1::2] << 4, scales.contiguous(), format)
