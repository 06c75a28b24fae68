"""The gated MLP in float8, and the results that its kernels quantise themselves."""

import math

import pytest
import torch

from torch_tilegemm import enabled, gated_mlp, quantize, tiles
from torch_tilegemm._ops import call, float8
from torch_tilegemm._ops.float8 import E4M3, Intermediate, Operand
from torch_tilegemm._tools.check import stock


@pytest.fixture
def always_pays(monkeypatch):
    monkeypatch.setattr(float8, "planned_float8", lambda *_: E4M3)


def arguments(tokens, width, inner, device, dtype=torch.bfloat16):
    shapes = (inner, width), (inner, width), (width, inner)
    weights = [torch.randn(shape) * shape[1] ** -0.5 for shape in shapes]
    return [it.to(device, dtype) for it in (torch.randn(tokens, width), *weights)]


def outcome(function, leaves, seed, **options):
    result = function(*leaves, **options)
    trained = [it for it in leaves if it.requires_grad]
    return result, *torch.autograd.grad(result, trained, seed.to(result.dtype))


def errors(leaves):
    seed = torch.randn_like(leaves[0])
    wide = [it.detach().double().requires_grad_(it.requires_grad) for it in leaves]
    ours = outcome(gated_mlp, leaves, seed, precision="float8")
    pairs = zip(ours, outcome(stock.gated_mlp, wide, seed), strict=True)
    assert all(it.dtype == leaves[0].dtype and it.is_contiguous() for it in ours)
    return [((found - exact).norm() / exact.norm()).item() for found, exact in pairs]


@pytest.mark.usefixtures("always_pays")
@pytest.mark.parametrize("trained", [(0, 1, 2, 3), (0,), (2,), (1, 3)], ids=str)
@pytest.mark.parametrize("sizes", [(70, 140, 256), (130, 64, 99)], ids=str)
def test_it_is_as_exact_as_its_format(device, sizes, trained):
    leaves = [it.requires_grad_(i in trained) for i, it in enumerate(arguments(*sizes, device))]
    assert all(0.04 < error < 0.08 for error in errors(leaves))


@pytest.mark.usefixtures("always_pays")
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_other_types_and_inference(any_device, dtype):
    leaves = [it.requires_grad_() for it in arguments(40, 136, 128, any_device, dtype)]
    assert max(errors(leaves)) < 0.08
    with torch.no_grad():
        inferred = gated_mlp(*leaves, precision="float8")
    assert torch.equal(inferred, gated_mlp(*leaves, precision="float8"))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_a_large_one_is_quantised_by_its_own_kernels(monkeypatch, dtype):
    if not any(it.name == "wgmma_f8_128x128" for it in tiles()):
        pytest.skip("needs a Hopper GPU")
    made, real = [], Intermediate.__new__
    monkeypatch.setattr(Intermediate, "__new__", lambda *it: made.append(it[2]) or real(*it))
    leaves = [it.requires_grad_() for it in arguments(4100, 4096, 8192, "cuda", dtype)]
    assert all(0.04 < error < 0.08 for error in errors(leaves))
    assert len(made) == 4
    assert all(scales is not None for scales in made)


@pytest.mark.gpu
def test_a_row_has_the_same_bits_in_any_batch():
    x, *weights = arguments(3000, 2048, 2048, "cuda")
    seed = torch.randn_like(x)
    with enabled(batch_invariant=True):
        few, many = (
            outcome(gated_mlp, [x[:n].requires_grad_(), *weights], seed[:n], precision="float8")
            for n in (5, 3000)
        )
    assert all(torch.equal(part, whole[:5]) for part, whole in zip(few, many, strict=True))


def by_powers_of_two(x):
    """What a kernel makes of its results."""
    blocks = (x + 0 * x).float().unflatten(1, (-1, 128))
    most = blocks.abs().nan_to_num().amax(-1).clamp_min(2.0**-110)
    scales = (most.cpu().double() / 448).log2().ceil().exp2().to(most)  # A GPU divides inexactly.
    return (blocks / scales[..., None]).flatten(1).to(E4M3), scales


def spread(rows, columns, device):
    """Magnitudes from 1e-30 to 1e30, a block of zeros, and values that are not finite."""
    x = torch.randn(rows, columns) * 10 ** torch.linspace(-30, 30, rows)[:, None]
    x[3, :128] = 0
    x[1, 5], x[2, 70], x[-1, -1] = math.nan, math.inf, -math.inf
    return x.to(device, torch.bfloat16)


def assert_equal(found, expected):
    for x, y in zip(found, expected, strict=True):
        torch.testing.assert_close(x.float(), y.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [9, 200, 777])
@pytest.mark.parametrize(
    "plan", ["256x128/split=1", "256x128/split=1/cluster=1x2x1", "128x128/split=2/cluster=1x1x2"]
)
def test_results_leave_as_float8(plan, rows):
    if not any(it.name == "wgmma_f8_128x128" for it in tiles()):
        pytest.skip("needs a Hopper GPU")
    a, b = (torch.randint(-2, 3, (n, 512), device="cuda").to(E4M3) for n in (rows, 384))
    factors, product = spread(rows, 384, "cuda"), a.float() @ b.float().T
    fused = call.lower(
        a, b.T, lambda y, x: (y * x, -y, y + 1), [factors], tile=f"wgmma_f8_{plan}"
    ).arguments()
    values = torch.ones(2, rows + 1, 384, device="cuda").to(E4M3)
    scales, plain = torch.ones(2, rows + 1, 3, device="cuda"), torch.empty_like(factors)
    outputs = [*values[:, :-1], plain]
    assert torch.ops.tilegemm._fused_gemm_quantized(outputs, scales[:, :-1], *fused)
    for index, exact in enumerate((product * factors, -product)):
        assert_equal((outputs[index], scales[index, :-1]), by_powers_of_two(exact.bfloat16()))
    assert torch.equal(plain, (product + 1).bfloat16())
    assert (values[:, -1].float() == 1).all() and (scales[:, -1] == 1).all()


@pytest.mark.parametrize("rows", [9, 300])
def test_a_transposition_rounds_only_what_becomes_subnormal(kernel_device, rows):
    for x in (spread(rows, 256, kernel_device), torch.randn(rows, 256, device=kernel_device)):
        values, scales = by_powers_of_two(x)
        turned = Intermediate(values, scales.T.contiguous().T, E4M3).as_b()
        assert turned.values.stride(0) == 1
        largest = torch.stack([part.amax(0) for part in scales.split(128)])
        factors = scales / largest.repeat_interleave(128, 0)[:rows]
        expected = (values.float() * factors.repeat_interleave(128, 1)).to(E4M3)
        assert_equal(turned, (expected, largest))


def test_without_such_a_kernel_a_pass_quantises(any_device):
    # The sums are exact, since the two products may have different plans.
    a, b = (torch.randint(-3, 4, it, device=any_device).to(E4M3) for it in ((5, 200), (200, 130)))
    a, b = (
        Operand(x, 2.0 ** torch.randint(-2, 3, (rows, 2), device=any_device))
        for x, rows in ((a, 5), (b, 2))
    )
    (result,) = float8.quantized_results(a, b, torch.relu, [], count=1)
    expected = float8.multiply(a, b, torch.bfloat16, activation="relu")
    assert_equal(result.as_a(), quantize(expected))
    assert_equal(result.as_b(), quantize(expected, (128, 128)))
