"""How Inductor calls our products: as it would any op, but for two things.

It checks the strides and alignment of each result, which takes time that a small model waits for.
One function allocates ours for real and for fake tensors, so those checks are left out.

Its `cpp_wrapper` takes a returned list of one tensor for the tensor itself. So there, and only
there, a program with one result becomes an op that does return the tensor itself.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from .._ops.binding import library, ops
from .._program.graph import parse


def register() -> None:
    from torch._inductor import lowering
    from torch._inductor.virtualized import V

    fused = ops._fused_gemm.default
    for op in (ops.gemm.default, ops._encoded_gemm.default, fused):
        # What Inductor would do for an op that it has never seen.
        lowering.make_fallback(op, lowering.constrain_to_fake_tensors, warn=False)
        lowering.lowerings[op] = _unchecked(lowering.lowerings[op])

    arguments = str(fused._schema).partition("(")[2].rpartition(" -> ")[0]
    library.define(f"_fused_gemm_one({arguments} -> Tensor")
    library.impl("_fused_gemm_one", _only_result, "CompositeExplicitAutograd")
    as_list = lowering.lowerings[fused]
    as_tensor = lowering.fallback_handler(ops._fused_gemm_one.default)

    def lower(*args: Any, **kwargs: Any) -> Any:
        if V.graph.cpp_wrapper and not V.graph.aot_mode and len(parse(args[2]).results) == 1:
            return [as_tensor(*args, **kwargs)]
        return as_list(*args, **kwargs)

    lowering.lowerings[fused] = lower


def _unchecked(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def lower(*args: Any, **kwargs: Any) -> Any:
        results = stock(*args, **kwargs)
        for box in tree_leaves(results):
            box.data.data.skip_size_stride_alignment_checks = True
        return results

    return lower


def _only_result(*args: Any, **kwargs: Any) -> Tensor:
    result: Tensor = ops._fused_gemm.default(*args, **kwargs)[0]
    return result
