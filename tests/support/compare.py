"""Compares `fused_gemm` with its reference, in values and in gradients."""

import torch
from torch.utils._pytree import tree_leaves

from torch_tilegemm import fused_gemm, reference

# Of the largest value. In backward, a 16-bit type also rounds what is kept and what is multiplied.
TOLERANCES = {
    torch.float64: 1e-12,
    torch.float32: 1e-5,
    torch.float16: 2**-9,
    torch.bfloat16: 2**-6,
}


def assert_near(actual, expected, dtype):
    """`dtype` is the coarsest type on the way to the values, if their own is not."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    tolerance = max(TOLERANCES[dtype], TOLERANCES.get(expected.dtype, 0))
    finite = expected.detach().double().nan_to_num(0, 0, 0).abs()
    largest = max(finite.max().item(), 1) if finite.numel() else 1
    atol = tolerance * largest if expected.is_floating_point() else 0
    torch.testing.assert_close(
        actual.double(), expected.double(), rtol=0, atol=atol, equal_nan=True
    )


def assert_matches(a, b, function, *inputs, reached=None, oracle=None, **options):
    """`reached` lists the results that get a gradient. By default all do.

    The reference runs `oracle` in place of the function.
    """
    dtype = tree_leaves(a)[0].dtype
    actual = fused_gemm(a, b, function, *inputs, **options)
    expected = reference.fused_gemm(a, b, oracle or function, *inputs, **options)
    assert type(actual) is type(expected)
    pairs = list(zip(tree_leaves(actual), tree_leaves(expected), strict=True))
    for ours, theirs in pairs:
        assert ours.is_contiguous()
        assert_near(ours, theirs, torch.float64 if dtype == torch.float64 else torch.float32)

    tensors = tree_leaves((a, b, inputs, options))
    trained = [x for x in tensors if isinstance(x, torch.Tensor) and x.requires_grad]
    pairs = [pair for i, pair in enumerate(pairs) if reached is None or i in reached]
    pairs = [pair for pair in pairs if pair[1].requires_grad]
    if trained and pairs:
        incoming = [torch.randint_like(ours, -2, 3) for ours, _ in pairs]
        ours, theirs = (
            torch.autograd.grad(results, trained, incoming, materialize_grads=True)
            for results in zip(*pairs, strict=True)
        )
        for pair in zip(ours, theirs, strict=True):
            assert_near(*pair, dtype if dtype in TOLERANCES else torch.bfloat16)
    return actual
