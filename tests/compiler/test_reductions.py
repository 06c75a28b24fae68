"""Which graphs keep Inductor's split reductions."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from torch_tilegemm._compiler.reductions import are_short

from .test_backend import assert_same, compiled, outcome, tensors


@pytest.mark.parametrize(
    ("function", "shape", "expected"),
    [
        (lambda x: x.sum(0), (1024, 4096), True),
        (lambda x: (x.sum((0, 1)), torch.var_mean(x, -1)), (2, 512, 8192), True),
        (lambda x: x.sum(0), (4096, 4096), False),
        (lambda x: x.T.sum(-1), (4096, 4096), False),
        (lambda x: x.amax(-1), (4, 50_000), False),
        (lambda x: (x.sum(0), x.mean()), (512, 896), False),
    ],
)
def test_one_long_reduction_keeps_them(function, shape, expected):
    graph = make_fx(function, tracing_mode="fake")(torch.empty(shape, device="meta"))
    assert are_short(graph) == expected


def test_a_length_that_varies_keeps_them():
    assert not are_short(make_fx(lambda x: x.sum(0), tracing_mode="symbolic")(torch.empty(9, 8)))


@pytest.mark.gpu
@pytest.mark.usefixtures("compiler")
def test_a_short_gradient_of_a_bias_takes_one_kernel():
    from torch._inductor.utils import run_and_get_code

    def function(x, bias):
        return (x + bias).tanh()

    x, bias = tensors((512, 128), (128,), device="cuda")
    operands = x.detach(), bias
    _, (_, backward) = run_and_get_code(outcome, compiled(function)[0], operands)
    assert backward.count(".run(") == 1
    assert_same(function, operands)
