"""`quantize`, block scales in programs, the reference's rounding, and the float8 layer."""

import math

import offline
import pytest
import torch

import torch_tilegemm
from tests.support.compare import assert_matches
from tests.support.data import assert_same, integers
from torch_tilegemm import explain, fused_gemm, gemm, quantize, reference
from torch_tilegemm._ops import float8

CPU = torch.device("cpu")
E4M3 = torch.float8_e4m3fn
BLOCKS = [(1, 128), (128, 1), (128, 128)]


def powers_of_two(size, device):
    return 2.0 ** torch.randint(-2, 3, size, device=device)


def relative_error(actual, exact, dim=None):
    return ((actual.double() - exact).norm(dim=dim) / exact.norm(dim=dim)).max().item()


def restored(values, scales, block):
    for dim, size in zip((-2, -1), block, strict=True):
        scales = scales.repeat_interleave(size, dim).narrow(dim, 0, values.shape[dim])
    return values.double() * scales


@pytest.mark.parametrize("magnitude", [1e-30, 1, 1e30])
@pytest.mark.parametrize("block", BLOCKS)
def test_quantize(device, block, magnitude):
    x = torch.randn(2, 130, 300, device=device).bfloat16() * magnitude
    x[1, :128, :128] = 0
    values, scales = quantize(x.requires_grad_(), block)
    assert (values.dtype, scales.dtype, values.requires_grad) == (E4M3, torch.float32, False)
    expected = reference.quantize(x, block)
    assert_same((values.float(), scales), (expected[0].float(), expected[1]))
    assert relative_error(restored(values, scales, block), x.double()) < 0.03


def test_quantize_compiles_and_refuses_other_blocks():
    x = torch.randn(5, 200)
    values, scales = torch.compile(quantize, fullgraph=True, backend="aot_eager")(x, (128, 1))
    assert_same(restored(values, scales, (128, 1)), restored(*quantize(x, (128, 1)), (128, 1)))
    with pytest.raises(RuntimeError, match=r"block is \(64, 64\)"):
        quantize(x, (64, 64))


@pytest.mark.parametrize(("k", "b_scale"), [(300, (3, 260)), (300, (3, 3)), (100, (1, 3))])
def test_block_scales_in_the_reference_and_under_vmap(device, k, b_scale):
    a, b = integers((2, 5, k), device, E4M3), integers((k, 260), device, E4M3)
    a_scale, b_scale = (powers_of_two(x, device) for x in ((2, 5, -(-k // 128)), b_scale))

    def run(function, a, a_scale):
        return function(a, b, a_scale=a_scale, b_scale=b_scale, out_dtype=torch.float32)

    assert_same(run(gemm, a, a_scale), run(reference.gemm, a, a_scale))
    assert_same(torch.vmap(run, (None, 0, 0))(gemm, a, a_scale), run(gemm, a, a_scale))


@pytest.mark.parametrize("grouped", [False, True])
def test_block_scales_in_programs(any_device, grouped):
    groups = (3,) if grouped else ()
    a = integers((40, 200), any_device, E4M3)
    pair = tuple(integers((2, *groups, 130, 200), any_device, E4M3).mT)
    share = integers((40, 1), any_device, requires_grad=True)
    options = {"offsets": torch.tensor([9, 9, 35], device=any_device)} if grouped else {}
    options |= {"a_scale": powers_of_two((40, 2), any_device)}
    scales = tuple(powers_of_two((2, *groups, 2, 2), any_device))
    for b_scale in (scales, scales[0], powers_of_two((*groups, 1, 130), any_device)):
        assert_matches(
            a, pair, lambda g, u, s: ((g - u) * s).amax(-1), share, b_scale=b_scale, **options
        )


def test_scales_that_a_program_cannot_take():
    a, scale = torch.zeros(4, 200, dtype=E4M3), torch.ones(2, 4)
    with pytest.raises(RuntimeError, match="b_scale may be a pair only"):
        fused_gemm(a, a.T, torch.relu, b_scale=(scale, scale))
    with pytest.raises(RuntimeError, match="must be 1, or 2"):
        fused_gemm(a, a.T, torch.relu, a_scale=torch.ones(4, 3))
    with pytest.raises(RuntimeError, match="gradient"):
        fused_gemm(a, a.T, torch.relu, b_scale=scale.requires_grad_())


def float8_product(a, b):
    """On a GPU, on a tile that does quantise. Elsewhere the reference stands in."""
    names = [
        x.name for x in torch_tilegemm.tiles(a.device) if x.family == "wgmma" and E4M3 in x.dtypes
    ]
    options = {
        "precision": "float8",
        "out_dtype": torch.float32,
        "tile": names[0] if names else None,
    }
    assert not names or explain(a, b, **options).quantizes
    return (gemm if names else reference.gemm)(a, b, **options)


@pytest.mark.parametrize("magnitudes", [(1, 1), (1e-30, 1e30), (1e30, 1e-30), (1e-15, 1e-15)])
def test_any_magnitude_and_blocks_of_zeros(device, magnitudes):
    a = (torch.randn(70, 520, device=device) * magnitudes[0]).bfloat16()
    b = (torch.randn(520, 200, device=device) * magnitudes[1]).bfloat16()
    a[:, :128] = b[128:256] = 0
    a[3] *= 1e6  # It must cost the other rows nothing.
    result = float8_product(a, b)
    assert 0.02 < relative_error(result, a.double() @ b.double(), dim=1) < 0.06
    modelled = reference.gemm(a, b, precision="float8", out_dtype=torch.float64)
    assert relative_error(result, modelled, dim=1) < 2e-3


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_what_is_not_finite_spoils_only_its_own_line(device, value):
    a, b = torch.randn(70, 300, device=device), torch.randn(300, 200, device=device)
    a[5, 17] = b[140, 9] = value
    spoilt = torch.zeros(70, 200, dtype=torch.bool, device=device)
    spoilt[5] = spoilt[:, 9] = True
    result = float8_product(a, b)
    assert torch.equal(~result.isfinite(), spoilt)
    assert relative_error(result[~spoilt], (a.double() @ b.double())[~spoilt]) < 0.04


@pytest.fixture
def always_pays(monkeypatch):
    monkeypatch.setattr(float8, "planned_float8", lambda *_: E4M3)


@pytest.mark.usefixtures("always_pays")
@pytest.mark.parametrize("trained", ["both", "input", "weight"])
@pytest.mark.parametrize("shape", [(3, 70, 300), (300,)])
def test_the_layer_keeps_a_float8_input_and_no_copy_of_the_weight(device, shape, trained):
    layer = torch_tilegemm.nn.Linear(300, 260, device=device, precision="float8")
    layer.weight.requires_grad_(trained != "input")
    x = torch.randn(shape, device=device, requires_grad=trained != "weight")
    saved = []
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x),
        torch.autocast(device.type, torch.bfloat16),
    ):
        result = layer(x)
    assert result.dtype == torch.bfloat16
    copies = [it.dtype for it in saved if it is not layer.weight]
    assert copies == [E4M3, torch.float32] * (trained != "input")

    exact = torch.nn.functional.linear(x.double(), layer.weight.double(), layer.bias.double())
    leaves = [it for it in (x, layer.weight, layer.bias) if it.requires_grad]
    incoming = torch.randn_like(result)
    ours, theirs = (
        torch.autograd.grad(it.mul_(2), leaves, incoming.to(it.dtype)) for it in (result, exact)
    )
    for actual, expected in zip((result, *ours), (exact, *theirs), strict=True):
        assert actual.shape == expected.shape
        assert relative_error(actual, expected.double()) < (0.04 if x.dim() > 1 else 0.05)


@pytest.mark.usefixtures("always_pays")
def test_the_layer_refuses_a_second_derivative():
    layer = torch_tilegemm.nn.Linear(8, 8, precision="float8")
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(layer(torch.ones(8)).sum(), layer.weight, create_graph=True)


def test_the_layer_follows_the_planner(offline_planner):
    def planned(size):
        return float8.planned_float8.__wrapped__(size, size, size, torch.bfloat16, CPU)

    with offline.planning_for("H100", offline_planner):
        assert (planned(256), planned(8192)) == (None, E4M3)


def test_a_small_layer_stays_exact(device):
    layer = torch_tilegemm.nn.Linear(64, 64, device=device, precision="float8")
    x = torch.randn(8, 64, device=device)
    torch.testing.assert_close(layer(x), torch.nn.functional.linear(x, layer.weight, layer.bias))


@pytest.mark.gpu
@pytest.mark.parametrize("swap", ["", "/swap"])
@pytest.mark.parametrize("has_bias", [False, True])
def test_each_tile_of_a_block_gets_its_own_scales(swap, has_bias):
    """With one step along K, the next tile's scales arrive as soon as they may."""
    names = [it.name for it in torch_tilegemm.tiles("cuda") if "wgmma_f8" in it.name]
    if not names:
        pytest.skip("needs Hopper")
    a, b = (integers((it, 128), "cuda", E4M3) for it in (5000, 4008))
    options = {
        "a_scale": powers_of_two((5000, 1), "cuda"),
        "b_scale": powers_of_two((1, 4008), "cuda"),
        "bias": integers((4008,), "cuda", torch.bfloat16) if has_bias else None,
    }
    expected = reference.gemm(a, b.T, **options)
    for name in names:
        assert_same(gemm(a, b.T, **options, tile=f"{name}{swap}/split=1"), expected)
