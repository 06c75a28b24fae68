"""Split float32 is safe as a default, tf32 rounds to nearest, and float8 sums don't drift."""

import accuracy
import pytest
import torch

import torch_tilegemm
from tests import emulator
from torch_tilegemm import explain, gemm
from torch_tilegemm._measure.tolerance import relative_error
from torch_tilegemm._tools.check import Case, View, verify
from torch_tilegemm._tools.check.verify import _distance

pytestmark = pytest.mark.spawns

EMULATED = ["mma_split_128x64", "mma_tf32_128x128"]
FLOAT32 = torch.finfo(torch.float32)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    with emulator.unless_on_gpu(request.param, EMULATED):
        yield request.param


def plans(device, math):
    """Every tile of that kind: plain, swapped, and with K split."""
    names = [tile.name for tile in torch_tilegemm.tiles(device) if f"_{math}_" in tile.name]
    if not names:
        pytest.skip(f"this GPU has no {math} tile")
    return [f"{name}/{rest}" for name in names for rest in ("split=1", "swap/split=1", "split=2")]


def product_error(result, a, b):
    return relative_error(result, a.double() @ b.double())


def every_exponent(rows, columns, device):
    """Finite values with random bits, from the subnormals to the largest."""
    bits = torch.randint(-(2**31), 2**31, (rows, columns), device=device).int()
    return bits.view(torch.float32).nan_to_num(FLOAT32.max, FLOAT32.max, FLOAT32.min)


@pytest.mark.gpu
@pytest.mark.parametrize("data", accuracy.DATA)
@pytest.mark.parametrize("k", accuracy.DEPTHS)
@pytest.mark.parametrize("side", [256, 2048])
def test_split_errs_no_more_than_the_vendors_float32(data, k, side):
    a, b = accuracy.operands(data, k, torch.float32, side)
    allowed = max(1.5 * product_error(accuracy.stock(a, b), a, b), 2**-22)
    names = {plan.split("/")[0] for plan in plans("cuda", "split")} if side == 256 else []
    for tile in [None, *names]:
        result = gemm(a, b, precision="split", tile=tile)
        assert product_error(result, a, b) <= allowed, tile


def test_split_times_the_identity_is_exact(device):
    eye = torch.eye(72, device=device)
    wild = every_exponent(40, 72, device)
    # Rows with a huge value go to FMA, so most rows must have none.
    a = torch.cat([wild[:4], wild.where(wild.abs() < 1e9, 1 / wild)])
    for plan in plans(device, "split"):
        assert torch.equal(gemm(a, eye, tile=plan), a), plan
        assert torch.equal(gemm(eye, a.T, tile=plan), a.T), plan


def test_split_sums_integers_exactly(device):
    a, b = torch.randint(-300, 301, (2, 40, 128), device=device).float()
    for plan in plans(device, "split"):
        assert torch.equal(gemm(a, b.T, tile=plan).double(), a.double() @ b.double().T), plan


@pytest.mark.parametrize(
    "value", [torch.inf, -torch.inf, torch.nan, FLOAT32.max, FLOAT32.tiny, 2.0**-149, 3 * 2.0**-140]
)
def test_split_gives_what_fma_gives_at_the_ends_of_the_range(device, value):
    a, b = torch.randint(-1, 2, (2, 40, 72), device=device).float()
    a[3], b[5] = 0, 0
    a[3, 70] = b[5, 2] = value
    expected = (a.double() @ b.double().T).float()
    for plan in plans(device, "split"):
        result = gemm(a, b.T, tile=plan)
        torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True, msg=plan)


def test_split_multiplies_infinities_and_nans_as_ieee_does(device):
    values = [torch.inf, -torch.inf, torch.nan, 0, 1 + 2**-20, -3, 2.0**-149]
    values = torch.tensor(values, device=device)
    pairs = torch.cartesian_prod(values, values)
    expected = (pairs.double()[:, None] * pairs.double()).sum(-1).float()
    for plan in plans(device, "split"):
        result = gemm(pairs, pairs.clone().T, tile=plan)
        torch.testing.assert_close(result, expected, equal_nan=True, msg=plan)


@pytest.mark.parametrize("activation", [None, "relu"])
@pytest.mark.parametrize("exponent", [34, 39, 40, 45, 60])
def test_split_is_right_whether_or_not_large_values_overflow_its_sums(device, exponent, activation):
    a, b = torch.randint(-3, 4, (2, 70, 136), device=device).float() * 2.0**exponent
    expected = torch_tilegemm.reference.gemm(a, b.T, activation=activation)
    for plan in plans(device, "split"):
        assert torch.equal(gemm(a, b.T, activation=activation, tile=plan), expected), plan


@pytest.mark.parametrize("row, k", [(0, 0), (37, 50), (69, 99)])
def test_one_huge_value_is_found_and_changes_no_other_row(device, row, k):
    a, b = torch.randn(2, 70, 100, device=device)
    huge = a.clone()
    huge[row, k] = 1e36
    others = torch.arange(70, device=device) != row
    for plan in plans(device, "split"):
        usual, result = (gemm(it, b.T, activation="relu", tile=plan) for it in (a, huge))
        assert torch.equal(result[others], usual[others]), plan
        torch.testing.assert_close(result[row], (1e36 * b[:, k]).relu(), msg=plan)


@pytest.mark.gpu
def test_every_slice_knows_of_a_huge_value_that_was_packed_once():
    a = torch.randint(1, 4, (200_000, 32), device="cuda").float()
    b = torch.zeros(32, 1024, device="cuda")
    b[31, 1000] = 2.0**120
    for plan in plans("cuda", "split"):
        result = torch.zeros(200_000, 1024, device="cuda")
        torch_tilegemm.gemm_(result, a, b, tile=plan)  # Its sums take more than all the scratch.
        assert torch.equal(result[:, 1000], 2.0**120 * a[:, 31]), plan


def test_split_takes_a_bfloat16_operand_beside_a_float32_one(device):
    narrow = torch.randint(-9, 10, (40, 64), device=device).bfloat16()
    wide = torch.randint(-3000, 3000, (64, 48), device=device).float()
    expected = narrow.double() @ wide.double()
    for plan in plans(device, "split"):
        assert torch.equal(gemm(narrow, wide, tile=plan).double(), expected), plan
        assert torch.equal(gemm(wide.T, narrow.T, tile=plan).double(), expected.T), plan


@pytest.mark.parametrize("transposed", [False, True])
def test_tf32_rounds_to_nearest(device, transposed):
    unit, eye = 2.0**-10, torch.eye(64, device=device)
    a = torch.tensor([1 + 0.75 * unit, 1 + 0.25 * unit], device=device).repeat(64, 32)
    a = a.T.contiguous().T if transposed else a
    expected = torch.tensor([1 + unit, 1], device=device).repeat(64, 32)
    for plan in plans(device, "tf32"):
        assert torch.equal(gemm(a, eye, precision="tf32", tile=plan), expected), plan
        assert torch.equal(gemm(eye, a, precision="tf32", tile=plan), expected), plan


def test_tf32_has_the_same_bits_in_either_order_of_a(device):
    a, b = torch.randn(300, 200, device=device), torch.randn(200, 280, device=device)
    for plan in plans(device, "tf32"):
        both = (gemm(it, b, precision="tf32", tile=plan) for it in (a, a.T.contiguous().T))
        assert torch.equal(*both), plan


def test_a_result_within_its_bound_may_overflow_where_the_exact_one_does_not(device):
    a = View(torch.int8, (200, 1), (1, 1))
    b = View(torch.float32, (1, 600), (600, 1))
    options = {"alpha": -3, "activation": "square", "out_dtype": torch.float16, "data": "normal"}
    verify(Case(a, b, precision="tf32", tile=plans(device, "tf32")[0], **options), device)


def test_only_a_result_near_the_largest_value_may_overflow():
    result = torch.tensor([torch.inf, torch.inf, -torch.inf, torch.inf, 1]).half()
    exact = torch.tensor([65500, 1e6, 65500, 1, 3]).double()
    assert _distance(result, exact).tolist() == [4, 0, 65504 + 65500, 65503, 2]


@pytest.mark.gpu
def test_adding_in_place_gives_the_same_bits_at_the_ends_of_the_range():
    """On Hopper it is the L2 cache that adds into a float32 result."""
    a, b = torch.randn(2, 264, 64, device="cuda").bfloat16()
    a[::2] *= 2.0**-70
    b[::2] *= 2.0**-70
    c = every_exponent(264, 264, "cuda")
    c[::4] = torch.randn_like(c[::4]) * 2.0**-135
    c[1, :3] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    for tile in torch_tilegemm.tiles():
        if torch.bfloat16 in tile.dtypes:
            plan = f"{tile.name}/split=1"
            expected = gemm(a, b.T, out_dtype=torch.float32, tile=plan) + c
            torch_tilegemm.gemm_(result := c.clone(), a, b.T, tile=plan)
            torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True, msg=plan)


@pytest.mark.gpu
def test_the_default_precision_follows_pytorchs_setting_on_every_call():
    if not any("tf32" in tile.name for tile in torch_tilegemm.tiles()):
        pytest.skip("this GPU has no tf32 tile")
    a = torch.empty(2048, 2048, device="cuda")
    try:
        for setting in ("high", "highest"):
            torch.set_float32_matmul_precision(setting)
            assert ("tf32" in explain(a, a).tile) == (setting == "high")
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.gpu
def test_float8_error_does_not_grow_with_k():
    def error(k):
        a, b = accuracy.operands("positive", k, torch.float8_e4m3fn)
        result = gemm(a, b, out_dtype=torch.float32, batch_invariant=True)  # K is not split.
        return product_error(result, a, b)

    assert error(65536) <= max(1.1 * error(256), 2**-10)
