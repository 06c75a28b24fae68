"""`fused_gemm` with several terms in one accumulator."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

from tests import emulator
from tests.support.compare import assert_matches, assert_near
from tests.support.data import assert_same, integers, normal
from torch_tilegemm import explain, fused_gemm, reference

BF16 = torch.bfloat16


def bare(y):
    return y


def gated(gate, up):
    return F.silu(gate) * up


def terms(depths, device, m=37, n=24, dtype=BF16, trained=False):
    """Every other term is stored the other way round."""

    def matrix(rows, columns, is_turned):
        values = integers((columns, rows) if is_turned else (rows, columns), device, dtype, trained)
        return values.T if is_turned else values

    a = tuple(matrix(m, k, i % 3 == 2) for i, k in enumerate(depths))
    return a, tuple(matrix(k, n, i % 2 == 0) for i, k in enumerate(depths))


def joined(a, b):
    return torch.cat([it.double() for it in a], -1) @ torch.cat([it.double() for it in b], -2)


@pytest.mark.parametrize("depths", [(72, 16), (1, 200, 0, 8), (0, 0), (3,), (9,) * 8])
def test_a_sum_is_one_product_of_the_joined_operands(any_device, depths):
    a, b = terms(depths, any_device)
    assert_same(fused_gemm(a, b, bare), joined(a, b).to(BF16))
    assert_same(reference.fused_gemm(a, b, bare), joined(a, b).to(BF16))


@pytest.mark.parametrize(
    ("architecture", "tile"), [("gfx942", "mfma_128x64"), ("gfx1201", "wmma12_128x128")]
)
@pytest.mark.spawns
def test_amd_s_main_loops_take_the_terms(architecture, tile):
    a, b = terms((200, 1, 16), "cpu")
    with emulator.attached(architecture, [tile]):
        for plan in (f"{tile}/split=1", f"{tile}/split=3"):
            assert_same(fused_gemm(a, b, bare, tile=plan), joined(a, b).to(BF16))


def test_the_terms_are_rounded_once(any_device):
    a = torch.tensor([[256.0, 1.0]], dtype=BF16, device=any_device)
    b = torch.ones(2, 8, dtype=BF16, device=any_device)
    assert fused_gemm((a, -a[:, :1]), (b, b[:1]), bare).tolist() == [[1.0] * 8]


def test_aligned_terms_are_read_where_they_lie(kernel_device):
    x, low, weight, lift = (integers(it, kernel_device, BF16) for it in [(64, 128), (64, 16)] * 2)
    plan = explain((x, low), (weight.T, lift.T), tile="mma_64x64/split=1")
    assert (plan.copies_a, plan.copies_b, plan.scratch_bytes) == (False, False, 0)


@pytest.mark.parametrize("dtype", [torch.float64, BF16])
def test_gradients_reach_every_term(device, dtype):
    a, b = terms((16, 40, 1), device, dtype=dtype, trained=True)
    _, second = terms((16, 40, 1), device, dtype=dtype, trained=True)
    bias = integers((24,), device, dtype, True)
    assert_matches(a, b, lambda y, bias: (y + bias).relu(), bias)
    assert_matches(a, (b, second), lambda g, u: g * u.clamp(-4, 4))


def test_an_adapter_passes_gradcheck_twice():
    x, weight, down, up = (normal(it, "cpu", requires_grad=True) for it in SHAPES)

    def layer(x, weight, down, up):
        return fused_gemm((x, x @ down.T), (weight.T, up.T), torch.tanh)

    assert torch.autograd.gradcheck(layer, (x, weight, down, up))
    assert torch.autograd.gradgradcheck(layer, (x, weight, down, up))


SHAPES = (2, 3, 8), (5, 8), (2, 8), (5, 2)


def test_groups_take_sums(device):
    a = tuple(integers((20, k), device, BF16, True) for k in (32, 8))
    b = tuple(integers((3, k, 16), device, BF16, True) for k in (32, 8))
    offsets = torch.tensor([4, 4, 20], dtype=torch.int32, device=device)
    assert_matches(a, b, torch.relu, offsets=offsets)


def test_float8_rounds_only_the_deepest_term(device):
    x, weight = normal((64, 256), device, BF16), normal((128, 256), device, BF16)
    low, lift = normal((64, 16), device, BF16), normal((128, 16), device, BF16)
    options = {"precision": "float8", "out_dtype": torch.float32}
    ours = fused_gemm((low, x), (lift.T, weight.T), bare, **options)
    frozen = fused_gemm(x, weight.T, bare, **options)
    torch.testing.assert_close(ours - frozen, low.float() @ lift.float().T, rtol=0, atol=0.02)


def test_autocast_casts_every_term(device):
    a, b = terms((32, 4), device, dtype=torch.float32)
    with torch.autocast(device.type, BF16):
        assert_same(fused_gemm((a[0].to(BF16), a[1]), b, bare), joined(a, b).to(BF16))


def test_it_compiles_whole(device, compiler):
    def layer(x, weight, down, up):
        return fused_gemm((x, x @ down.T), (weight.T, up.T), F.silu)

    operands = [normal(it, device, torch.float32, True) for it in SHAPES]
    results = [
        it(*operands) for it in (torch.compile(layer, backend="aot_eager", fullgraph=True), layer)
    ]
    for ours, eager in zip(
        *(torch.autograd.grad(it.sum(), operands) for it in results), strict=True
    ):
        assert_near(ours, eager, torch.float32)


def test_a_subclass_among_the_later_terms_is_refused():
    (x, low), b = terms((8, 4), "cpu")
    with pytest.raises(NotImplementedError, match="terms of a sum must be plain tensors"):
        fused_gemm((x, TwoTensor(low, low)), b, bare)


def test_every_term_s_flops_count():
    a, b = terms((32, 4), "cpu")
    with FlopCounterMode(display=False) as counter:
        fused_gemm(a, b, bare)
    assert counter.get_total_flops() == 2 * 37 * 24 * 36


FAULTS = {
    "rows": (lambda a, b: (a[:5], b), "term 1"),
    "columns": (lambda a, b: (a, b[:, :5]), "term 1"),
    "depth": (lambda a, b: (a, b[:3]), "term 1"),
    "type of a": (lambda a, b: (a.half(), b), "term 1"),
    "type of b": (lambda a, b: (a, b.float()), "term 1"),
    "device": (lambda a, b: (a.to("meta"), b), "term 1"),
    "vector": (lambda a, b: (a[0], b), "term 1 has a vector"),
    "no tensor": (lambda a, b: (a, 2.0), "term 1 has Tensor and float"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_an_error_names_the_term(device, fault):
    (a, b), (change, words) = terms((16, 8), device), FAULTS[fault]
    left, right = change(a[1], b[1])
    with pytest.raises((RuntimeError, TypeError), match=words):
        fused_gemm((a[0], left), (b[0], right), bare)


def test_the_counts_of_terms_must_fit():
    a, b = terms((4,) * 9, "cpu")
    with pytest.raises(RuntimeError, match="a has 9 terms, but a sum takes from 1 to 8"):
        fused_gemm(a, b, bare)
    with pytest.raises(RuntimeError, match="b has 3 terms, but must have 2"):
        fused_gemm(a[:2], (b[:2], b[:3]), gated)
    with pytest.raises(TypeError, match="must be a tuple of terms"):
        fused_gemm(a[:2], b[0], bare)
