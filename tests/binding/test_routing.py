"""enable(): ATen's products on our kernels, with ATen's results, strides and errors."""

import itertools
import warnings

import pytest
import torch

import torch_tilegemm
from torch_tilegemm import _plans, _routing, disable, enable, enabled, explain, report
from torch_tilegemm._bench import shapes
from torch_tilegemm._build import targets

from .data import assert_same, integers, normal


@pytest.fixture(autouse=True)
def _stock_before_and_after():
    report(clear=True)
    yield
    disable()


def routed_calls():
    """Since the last time."""
    return sum(entry.calls for entry in report(clear=True).entries if entry.routed)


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
    ]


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
    ]
    for call in calls:
        expected = outcome(call)
        with enabled(always=True):
            assert_same_outcome(outcome(call), expected)
    assert routed_calls() == 0


@pytest.mark.parametrize("name", ["mm", "addmm", "bmm", "baddbmm", "matmul"])
def test_pytorchs_own_samples(kernel_device, name):
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    infos = [info for info in op_db if info.name == name]
    for info, dtype in itertools.product(infos, (torch.float32, torch.complex128)):
        samples = list(info.sample_inputs(kernel_device, dtype))
        samples += [sample.noncontiguous() for sample in samples]
        if info.error_inputs_func:
            samples += [error.sample_input for error in info.error_inputs(kernel_device)]
        for sample, variant in itertools.product(samples, ("new", "out", "in place")):

            def call(info=info, sample=sample, variant=variant):
                first, options = sample.input.clone(), dict(sample.kwargs)
                if variant == "out":
                    options["out"] = first.new_empty(0)
                op = info.inplace_variant if variant == "in place" else None
                return (op or info.op)(first, *sample.args, **options)

            expected = outcome(call)
            with enabled(always=True):
                actual = outcome(call)
            if isinstance(expected, str):
                assert actual == expected
            else:  # Sums cancel, so rounding errors scale with the terms: products up to 9 * 9.
                scale = max([81, *expected.abs().flatten().tolist()])
                tolerance = 8 * torch.finfo(dtype).eps * scale
                torch.testing.assert_close(
                    actual, expected, atol=tolerance, rtol=0, check_stride=True
                )
    assert routed_calls() > 0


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
            _plans.set_tuned(kernel_device, plan.key, plan.plan, wins)
            with enabled():
                for _ in range(2 + wins):
                    torch.mm(a, b)
    finally:
        _plans.set_tuned(kernel_device, "", "", False)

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


def test_batch_invariant_routing(kernel_device):
    a, b = (normal(shape, kernel_device, torch.float32) for shape in ((40, 300), (300, 8)))
    with enabled(batch_invariant=True):
        assert_same(a[7:8] @ b, (a @ b)[7:8])
        assert_same(a @ b, torch_tilegemm.gemm(a, b, batch_invariant=True))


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
        (8192, 4096, 4096, torch.bfloat16, False),
        (710, 4930, 17, torch.bfloat16, False),
        (102, 5394, 4157, torch.bfloat16, True),
        (102, 5394, 4156, torch.bfloat16, False),
        (64, 64, 64, torch.float32, False),
        (2048, 2048, 2048, torch.float64, False),
    ],
)
def test_hopper_routes_only_clear_wins(m, n, k, dtype, wins):
    if targets.of_device(0) != "sm_90":
        pytest.skip("the cost model decides only on sm_90")
    a, b = (torch.zeros(rows, k, dtype=dtype, device="cuda") for rows in (m, n))
    with enabled():
        a @ b.T
    assert routed_calls() == wins


def test_an_unmeasured_gpu_is_mentioned_once(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "A100")
    monkeypatch.setattr(_routing, "_unmeasured_gpus", set())
    monkeypatch.setattr(_routing, "_mentioned_gpus", set())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        _routing.note_first_use(torch.device("cuda", 0))
        enable(always=True)
        assert not caught
        enable()
        enable()
    assert ["A100" in str(warning.message) for warning in caught] == [True]
