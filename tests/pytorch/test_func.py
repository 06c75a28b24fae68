"""torch.func: vmap, grad, jvp, hessian and their nestings."""

import functools
import itertools

import pytest
import torch
from torch import func

from tests.support.data import assert_same, integers, normal
from torch_tilegemm import QuantizedWeight, gemm, gemm_, grouped_gemm, reference

pytestmark = pytest.mark.filterwarnings("error:There is a performance drop")


def looped(function, inputs, in_dims, size):
    def sample(index):
        return [
            x if d is None else x.select(d, index) for x, d in zip(inputs, in_dims, strict=True)
        ]

    return torch.stack([function(*sample(index)) for index in range(size)])


def every_mapping(shapes, device, size=3):
    """Inputs for each choice of mapped tensors. The mapped dimension comes last."""
    for in_dims in itertools.product((None, -1), repeat=len(shapes)):
        if any(in_dims):
            pairs = zip(shapes, in_dims, strict=True)
            yield [integers((*s, size) if d else s, device) for s, d in pairs], in_dims


@pytest.mark.parametrize(
    "shapes",
    [
        [(4, 5), (5, 2), (2,), (2,), (4, 1)],
        [(5,), (5,), (), (1,), ()],
        [(5,), (6, 5, 2), (6, 1), (2,), (6, 1, 1)],
        [(6, 4, 5), (5,), (4,), (1,), (1, 1, 1, 1)],
    ],
    ids=str,
)
def test_vmap_over_any_arguments(device, shapes):
    def with_c(a, b, c, bias, a_scale):
        return gemm(a, b, c, 2, 3, bias, a_scale, activation="relu", c_transform="abs")

    def without_c(a, b, bias):
        return gemm(a, b, None, 2, 0, bias, c_transform="abs")

    for function, used in ((with_c, shapes), (without_c, [*shapes[:2], shapes[3]])):
        for inputs, in_dims in every_mapping(used, device):
            assert_same(func.vmap(function, in_dims)(*inputs), looped(function, inputs, in_dims, 3))


def test_vmap_nests_and_makes_one_call(device):
    a, b = integers((2, 4, 5), device), integers((3, 5, 6), device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = func.vmap(func.vmap(gemm, (None, 0)), (0, None))(a, b)
    assert_same(result, a[:, None] @ b)
    calls = [event for event in profile.events() if event.name == "tilegemm::gemm"]
    assert sum(any(c.name == "aten::empty" for c in call.cpu_children) for call in calls) == 1


def test_vmap_does_not_disguise_wrong_shapes():
    three = torch.ones(3, 3)
    with pytest.raises(RuntimeError, match="at least one dimension"):
        func.vmap(gemm, (0, None))(torch.ones(3), torch.ones(1, 1))
    with pytest.raises(RuntimeError, match="bias has shape"):
        func.vmap(lambda bias: gemm(three, three, bias=bias))(torch.ones(3, 1))
    with pytest.raises(RuntimeError, match="c has shape"):
        func.vmap(lambda c: gemm(three, three, c))(torch.ones(3, 3, 3, 3))


def test_vmap_of_gemm_in_place(device):
    def updated(c, a, b):
        gemm_(c, a, b)
        return c

    c, a, b = (integers(shape, device) for shape in ((4, 3), (3, 4, 5), (5,)))
    expected = c + (a @ b).t()
    func.vmap(updated, (1, 0, None))(c, a, b)
    assert_same(c, expected)
    with pytest.raises(RuntimeError, match="c must be mapped too"):
        func.vmap(updated, (None, 0, None))(c[:, 0], a, b)


def test_vmap_of_grouped_gemm(device):
    def function(a, b, bias):
        return grouped_gemm(a, b, torch.tensor([1, 4], device=device), bias)

    for inputs, in_dims in every_mapping([(5, 2), (2, 2, 4), (2, 4)], device):
        assert_same(func.vmap(function, in_dims)(*inputs), looped(function, inputs, in_dims, 3))


def dense_loss(module, weight, x):
    hidden = module.gemm(x, weight, bias=weight[0], activation="gelu")
    return module.gemm(hidden, weight.t(), a_transform="tanh", activation="silu").sum()


def grouped_loss(module, weight, x):
    offsets = torch.tensor([1, 2], device=x.device)
    experts = torch.stack([weight, weight.sin()])
    return module.grouped_gemm(x, experts, offsets, weight[:2], activation="gelu").square().sum()


def jvp_along_itself(function):
    return lambda w, x: func.jvp(function, (w, x), (w, x))[1]


TRANSFORMATIONS = {
    "grad": func.grad,
    "jvp": jvp_along_itself,
    "jvp of jvp": lambda f: jvp_along_itself(jvp_along_itself(f)),
    "grad of jvp": lambda f: func.grad(jvp_along_itself(f)),
    "hessian": func.hessian,
    "jacrev of jacrev": lambda f: func.jacrev(func.jacrev(f)),
    "jacfwd of jacfwd": lambda f: func.jacfwd(func.jacfwd(f)),
    "per-sample grad": lambda f: (
        lambda w, x: func.vmap(func.grad(f), (None, 0))(w, torch.stack([x, x.cos()]))
    ),
    "functionalize": lambda f: func.functionalize(func.grad(f)),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
@pytest.mark.parametrize("loss", [dense_loss, grouped_loss])
def test_transformations_agree_with_the_reference(device, name, loss):
    weight, x = normal((3, 4), device), normal((3, 3), device)
    # The reference reads the offsets on the host, which functionalize forbids.
    plain = TRANSFORMATIONS["grad" if name == "functionalize" else name]
    actual = TRANSFORMATIONS[name](functools.partial(loss, torch.ops.tilegemm))(weight, x)
    torch.testing.assert_close(actual, plain(functools.partial(loss, reference))(weight, x))


def four_bits(x, scales=None):
    codes = torch.full((32, 16), 0x9F, dtype=torch.uint8, device=x.device)
    return QuantizedWeight(codes, x.new_ones(32, 1) if scales is None else scales, "nf4")


def written(a, b, **options):
    c = torch.zeros_like(a)
    gemm_(c, a, b, **options)
    return c


WITHOUT_FORWARD_MODE = {
    "a, beside 4 bits": lambda x, other: gemm(x, four_bits(other).T),
    "a bias, beside 4 bits": lambda x, other: gemm(other, four_bits(other).T, bias=x[0]),
    "the scales of 4 bits": lambda x, other: gemm(other, four_bits(other, x[:, :1]).T),
    "the same, in a program": lambda x, other: gemm(
        other, four_bits(other, x[:, :1]).T, activation=torch.sin
    ),
    "the same, decoded": lambda x, other: four_bits(other, x[:, :1]).dequantize(),
    "in place, beside 4 bits": lambda x, other: written(x, four_bits(other).T),
    "in place, with a function": lambda x, other: written(x, other, activation=torch.sin),
}


@pytest.mark.parametrize("name", WITHOUT_FORWARD_MODE)
def test_no_tangent_passes_for_zero(device, name):
    x, other = torch.randn(2, 32, 32, device=device)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        func.jvp(lambda it: WITHOUT_FORWARD_MODE[name](it, other), (x,), (x,))
