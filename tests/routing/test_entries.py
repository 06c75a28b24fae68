"""enable(): ATen's products on our kernels, with ATen's results, strides and errors."""

import warnings

import pytest
import torch

from tests import emulator
from tests.support.data import assert_same, integers, normal
from torch_tilegemm import disable, enable, enabled, explain, reference, report
from torch_tilegemm._ops import plans
from torch_tilegemm._tools.bench import shapes

from .tools import reasons, routed_calls


def every_form(device, dtype):
    a, b, c = (integers(shape, device, dtype) for shape in ((2, 3, 5), (2, 5, 4), (2, 3, 4)))

    def empty():
        return torch.empty(0, dtype=dtype, device=device)

    return [
        lambda: torch.mm(a[0], b[0]),
        lambda: torch.mm(b[0].mH, a[0].mH),
        lambda: torch.mm(a[0], b[0], out=empty()),
        lambda: torch.mm(a[0], b[0], out=c[0].t().contiguous().t()),
        lambda: torch.addmm(c[0, 0], a[0], b[0]),
        lambda: torch.addmm(c[0, 0].expand(3, 4), a[0], b[0], alpha=2),
        lambda: torch.addmm(c[0, :, :1], a[0], b[0], beta=-2, alpha=3),
        lambda: torch.addmm(c[0] * torch.nan, a[0], b[0], beta=0),
        lambda: torch.addmm(c[0, 0, 0], a[0], b[0], out=empty()),
        lambda: torch.addmm(own := c[0].clone(), a[0], b[0], out=own),
        lambda: c[0].clone().addmm_(a[0], b[0], beta=2),
        lambda: c[0, :1].clone().addmm_(a[0, :1], b[0]),
        lambda: torch.bmm(a, b),
        lambda: torch.bmm(a, b[:1].expand_as(b), out=empty()),
        lambda: torch.baddbmm(c[:, :1], a, b, alpha=-1),
        lambda: torch.baddbmm(c[0, 0], a, b, out=empty()),
        lambda: c.clone().baddbmm_(a, b),
        lambda: torch.nn.functional.linear(a, b[0].t(), c[0, 0]),
        lambda: torch.einsum("bmk,bkn->mbn", a, b),
        lambda: torch.mv(a[0], b[0, :, 0]),
        lambda: torch.addmv(c[0, :1, 0], a[0].conj(), b[0, :, 0], beta=2, out=empty()),
        lambda: c[0, :, 0].clone().addmv_(a[0], b[0, :, 0], alpha=2),
        lambda: torch.dot(a[0, 0], b[0, :, 0].conj()),
        lambda: torch.vdot(a[0, 0], b[0, :, 0]),
        lambda: torch.vdot(a[0, 0].conj(), b[0, :, 0], out=empty()),
        lambda: torch.addbmm(c[0], a[:1], b[:1]),
        *[lambda: torch._addmm_activation(c[0, 0], a[0], b[0])] * (not dtype.is_complex),
    ]


def every_gpu_form(device):
    """Entries that the CPU lacks, or has with other rules."""
    a, b, c = (
        integers(it, device, torch.bfloat16) for it in ((2, 32, 48), (2, 64, 48), (2, 32, 64))
    )
    b, wide = b.mT, torch.float32
    ends = torch.tensor([16, 32], dtype=torch.int32, device=device)
    a8, b8 = a[0].to(torch.float8_e4m3fn), b[0].to(torch.float8_e4m3fn)
    two, rows, columns = (torch.full(it, 2.0, device=device) for it in ((), (32, 1), (1, 64)))
    functional, half = torch.nn.functional, torch.bfloat16
    by_rows, by_tensor = functional.ScalingType.RowWise, functional.ScalingType.TensorWise
    return [
        lambda: torch.mm(a[0], b[0], wide),
        lambda: torch.mm(a[0], b[0], wide, out=c[0].float()),
        lambda: torch.addmm(c[0].float(), a[0], b[0], wide, beta=2),
        lambda: torch.addmm(c[0], a[0], b[0], wide),
        lambda: torch.bmm(a, b, wide),
        lambda: torch.baddbmm(c, a, b, wide),
        lambda: torch._int_mm(a[0].char(), b[0].char()),
        lambda: torch._int_mm(a[0].char(), b[0].char().contiguous(), out=c[0].int()),
        lambda: torch._scaled_mm(a8, b8, two, two, out_dtype=wide),
        lambda: torch._scaled_mm(a8, b8, two, two, c[0, 0], out_dtype=half),
        lambda: torch._scaled_mm(a8, b8, rows, columns, c[0, 0], out_dtype=half),
        lambda: functional.scaled_mm(a8, b8, two, by_tensor, two, by_tensor),
        lambda: functional.scaled_mm(a8, b8, rows, by_rows, columns, by_rows),
        lambda: torch._grouped_mm(a[0], b, ends),
        lambda: torch._grouped_mm(a[0].float(), b.float()[..., :61], ends),
        lambda: torch._grouped_mm(a[0].T, c[0], ends),
        lambda: torch._grouped_mm(a, b),
    ]


def test_every_gpu_form_is_routed(kernel_device):
    compared = 0
    for form in every_gpu_form(kernel_device):
        with enabled(always=True):
            result = form()
        assert routed_calls() == 1
        try:
            expected = form()
        except RuntimeError:
            assert kernel_device.type == "cpu"
            continue
        assert_same(result, expected)
        assert result.stride() == expected.stride()
        compared += 1
    assert compared >= 8


def test_out_dtype_and_the_fused_gelu(kernel_device):
    a, bias = (integers(shape, kernel_device, torch.bfloat16) for shape in ((8, 8), (8,)))
    a, bias = a / 4, bias.float()
    expected = torch._addmm_activation(bias, a.float(), a.float(), use_gelu=True)
    with enabled(always=True):
        result = torch._addmm_activation(bias, a.float(), a.float(), use_gelu=True)
        wide = torch.mm(a, a * 101, torch.float32)
    torch.testing.assert_close(result, expected)
    assert_same(wide, reference.gemm(a, a * 101, out_dtype=torch.float32))
    assert routed_calls() == 2


def test_a_list_of_products(kernel_device):
    if not hasattr(torch, "_foreach_mm"):
        pytest.skip("this torch has no _foreach_mm")
    matrices = [*integers((2, 8, 8), kernel_device, torch.bfloat16)]
    expected = [it @ it for it in matrices]
    with enabled(always=True):
        assert_same(torch._foreach_mm(matrices, matrices), expected)
    assert routed_calls() == 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.complex128])
def test_every_form_is_routed_and_gives_atens_result(kernel_device, dtype):
    for form in every_form(kernel_device, dtype):
        expected = form()
        with enabled(always=True):
            result = form()
        assert routed_calls() == 1
        assert_same(result, expected)
        assert result.stride() == expected.stride()


def outcome(function):
    try:
        return function()
    except (RuntimeError, IndexError) as error:
        return f"{type(error)}: {str(error).splitlines()[0]}"


def assert_same_outcome(actual, expected):
    if isinstance(expected, str):
        assert actual == expected
    else:
        assert_same(actual, expected)


def test_what_is_no_plain_product_is_left_to_aten(kernel_device):
    a = integers((3, 3), kernel_device)
    batch = a.expand(2, 3, 3)
    calls = [
        lambda: torch.mm(a, a[:2]),
        lambda: torch.mm(a, a[0]),
        lambda: torch.mm(a, a.double()),
        lambda: torch.mm(a.long(), a.long()),
        lambda: torch.mm(a[:, :0], a[:0]),
        lambda: torch.mm(a, a, out=a.double()),
        lambda: torch.addmm(a[:2], a, a),
        lambda: torch.addmm(a.half(), a, a),
        lambda: torch.addmm(a, a, a, alpha=1j),
        lambda: torch.addmm(a, a * torch.nan, a, alpha=0),
        lambda: a[0].clone().addmm_(a, a),
        lambda: a[0].clone().expand(3, 3).addmm_(a, a).shape,
        lambda: torch.bmm(batch, batch[:1]),
        lambda: torch.baddbmm(batch[None], batch, batch),
        lambda: torch.addmm(a, a, a, alpha=1e300),
        lambda: torch.addmv(a, a, a[0]),
        lambda: torch.dot(a[0], a[0, :2]),
        lambda: torch.dot(a[0], torch._efficientzerotensor(3, device=a.device)),
        lambda: torch.mm(a.to_sparse(), a),
        lambda: torch.mm(a.to("meta"), a.to("meta")).new_empty(0, device="cpu"),
        lambda: torch._grouped_mm(batch, batch),
        lambda: torch._grouped_mm(a, batch),
    ]
    for call in calls:
        expected = outcome(call)
        with enabled(always=True):
            assert_same_outcome(outcome(call), expected)
    assert routed_calls() == 0


def test_disable_restores_the_dispatcher_exactly(kernel_device):
    def kernels():
        names = ("mm", "mm.out", "addmm", "addmm_", "bmm", "baddbmm.out")
        return [torch._C._dispatch_dump(f"aten::{name}") for name in names]

    stock = kernels()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        enable(always=True)
        enable(always=True)
    assert kernels() != stock
    disable()
    disable()
    assert kernels() == stock


def test_enabled_nests_and_unwinds_after_an_error(kernel_device):
    a = integers((3, 3), kernel_device)

    def is_routed():
        torch.mm(a, a)
        return routed_calls() == 1

    with enabled(always=True):
        with pytest.raises(KeyError), enabled(batch_invariant=True):
            assert is_routed()
            disable()
            assert not is_routed()
            raise KeyError
        assert is_routed()
    assert not is_routed()


def test_tuning_results_decide_and_the_report_says_so(kernel_device, tmp_path):
    a, b = integers((16, 24), kernel_device), integers((8, 24), kernel_device).t()
    plan = explain(a, b)
    try:
        for wins in (False, True):
            plans.set_tuned(kernel_device, plan.key, plan.plan, wins)
            with enabled():
                for _ in range(2 + wins):
                    torch.mm(a, b)
    finally:
        plans.set_tuned(kernel_device, "", "", False)

    assert str(report()).splitlines() == [
        "  dtype  batch   m  n   k  layout  epilogue  calls  ran on",
        "float32      1  16  8  24      nt      none      3  "
        "tilegemm: faster, by prediction or tuning",
        "float32      1  16  8  24      nt      none      2  vendor: no win predicted or tuned",
        "Routed 3 of 5 calls, 60% of the arithmetic.",
    ]
    report().save(tmp_path / "run.csv")
    (shape,) = shapes.read_csv(tmp_path / "run.csv")
    assert (shape.m, shape.n, shape.k, shape.layout, shape.dtype) == (16, 8, 24, "nt", "float32")


@pytest.mark.spawns
def test_the_report_counts_every_call_of_a_long_run():
    a, count = torch.empty(1, 1), (1 << 14) + 500
    with emulator.attached("sm_90", ["mma_64x64"]), enabled():  # No tile takes float32.
        for rows in range(1, count + 1):
            a.expand(rows, 1) @ a
    entries = report().entries
    assert sum(entry.calls for entry in entries) == count
    assert 0 < sum(entry.rounded for entry in entries) < 20 and "(sizes rounded)" in str(report())
    assert reasons() == {"no tile built for it": count}


def test_every_reported_shape_can_be_benchmarked(kernel_device, tmp_path):
    with enabled(always=True):
        for form in (*every_form(kernel_device, torch.complex64), *every_gpu_form(kernel_device)):
            form()
    report().save(tmp_path / "run.csv")
    listed = shapes.read_csv(tmp_path / "run.csv")
    assert {it.dtype for it in listed} >= {"int8", "float8_e4m3fn", "complex64"}
    assert sum(it.grouped for it in listed) == 3


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize("compiled", [False, True])
def test_an_unmodified_model_trains_on_our_kernels(kernel_device, compiled):
    layers = torch.nn.Linear(8, 16), torch.nn.Linear(16, 4, bias=False)
    model = torch.nn.Sequential(*layers).to(kernel_device)
    x = normal((6, 8), kernel_device, torch.float32)
    expected = torch.autograd.grad(model(x).sum(), list(model.parameters()))
    with enabled(always=True):
        loss = (torch.compile(model) if compiled else model)(x).sum()
        gradients = torch.autograd.grad(loss, list(model.parameters()))
    assert routed_calls() == 5
    torch.testing.assert_close(gradients, expected)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("m", "n", "k", "dtype", "wins"),
    [
        (8192, 50257, 768, torch.bfloat16, True),
        (8192, 3072, 768, torch.float32, True),
        (8192, 768, 768, torch.bfloat16, True),  # A tie on the GPU, and less time on the host.
        (1, 4096, 4096, torch.bfloat16, True),
        (64, 64, 64, torch.float32, True),
        (8192, 4096, 4096, torch.bfloat16, False),  # Too long for the host to matter.
        (2048, 2048, 2048, torch.float64, False),
    ],
)
def test_what_an_h100_routes(m, n, k, dtype, wins):
    if "H100 80GB" not in torch.cuda.get_device_name():
        pytest.skip("the cost model decides only on the card that it was fitted to")
    a, b = (torch.zeros(rows, k, dtype=dtype, device="cuda") for rows in (m, n))
    with enabled():
        a @ b.T
    assert routed_calls() == wins
