"""enable(measure=True) and compare(): what is found slow or wrong on this card is not used."""

import time

import pytest
import torch

from tests.support.data import assert_same, integers
from torch_tilegemm import _routing, compare, enabled, report
from torch_tilegemm._routing import trials, verdicts
from torch_tilegemm._tuning import TuningFile

from .test_entries import every_form, every_gpu_form
from .tools import overridden, reasons, routed_calls

WAITING, WON, LOST = "not measured yet", "faster, as measured", "no faster, as measured"
WRONG = "our kernel gave a wrong result when it was checked"


@pytest.fixture
def operands(kernel_device):
    size, dtype = (32, torch.float32) if kernel_device.type == "cpu" else (2048, torch.bfloat16)
    return [integers((size, size), kernel_device, dtype) for _ in "ab"]


@pytest.fixture
def slow_vendor(kernel_device):
    def dawdle():
        time.sleep(0.03) if kernel_device.type == "cpu" else torch.cuda._sleep(10**6)

    with overridden("mm", kernel_device, dawdle):
        yield


def multiply(a, b, times=3):
    with _routing.block(None):
        expected = (a.float() @ b.float()).to(a)
    for _ in range(times):
        assert_same(a @ b, expected)
    return reasons()


@pytest.mark.parametrize(("fault", "reason"), [("slow", LOST), ("wrong", WRONG)])
def test_a_slow_or_wrong_kernel_is_never_used(plant, operands, fault, reason):
    plant(fault)
    with enabled():
        assert multiply(*operands) == {WAITING: 1, reason: 2}


@pytest.mark.usefixtures("slow_vendor")
def test_a_win_is_routed_and_holds_for_like_sizes(plant, operands, monkeypatch):
    plant("none")
    a, b = operands
    with enabled():
        assert multiply(a, b) == {WAITING: 1, WON: 2}
        monkeypatch.setattr(trials, "race", None)
        assert multiply(a[:-3], b) == {WON: 3}
        assert multiply(a[:4], b, times=1) == {WAITING: 1}
    with enabled(measure=False):
        assert multiply(a, b) == {"no win predicted or tuned": 3}


def test_forced_routing_checks_before_the_first_product(plant, operands, monkeypatch):
    monkeypatch.setattr(trials, "race", None)
    plant("wrong")
    with enabled(always=True):
        assert multiply(*operands) == {WRONG: 3}
    with enabled(batch_invariant=True), pytest.raises(RuntimeError, match=WRONG):
        torch.mm(*operands)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.complex64])
def test_every_form_passes_the_check_which_changes_nothing(kernel_device, dtype):
    forms = every_form(kernel_device, dtype)
    if kernel_device.type == "cuda" and dtype == torch.bfloat16:
        forms += every_gpu_form(kernel_device)
    module = torch.get_device_module(kernel_device)
    random_state = torch.get_rng_state if module is torch.cpu else module.get_rng_state
    for form in forms:
        expected, state = form(), random_state()
        with enabled(always=True, measure=True):
            assert_same(form(), expected)
        assert reasons().keys() == {"always or batch_invariant is set"}
        assert torch.equal(random_state(), state)
        verdicts.forget()


def test_nothing_is_timed_for_a_deterministic_program_or_beyond_the_budget(operands, monkeypatch):
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with enabled(measure=True):
            assert multiply(*operands) == {WAITING: 3}
    finally:
        torch.use_deterministic_algorithms(False)
    with enabled(measure=True):
        monkeypatch.setattr(verdicts, "_FREE_SECONDS", -1)
        assert multiply(*operands, times=8) == {WAITING: 8}
        monkeypatch.undo()
        assert multiply(*operands, times=12).keys() & {WON, LOST}


@pytest.mark.gpu
def test_nothing_is_measured_in_a_graph_capture():
    a = integers((256, 256), "cuda", torch.bfloat16)
    expected, graph = a @ a, torch.cuda.CUDAGraph()
    with enabled(measure=True), torch.cuda.graph(graph):
        results = [a @ a for _ in range(3)]
    graph.replay()
    assert_same(results, [expected] * 3)
    assert reasons() == {WAITING: 3}


@pytest.mark.usefixtures("compiler")
def test_measuring_within_backward_and_a_compiled_function(operands):
    a, b = operands

    @torch.compile(backend="aot_eager")
    def twice(x):
        return (x @ b).sin() @ b

    with enabled(measure=True):
        twice(a.requires_grad_()).sum().backward()
    counts = reasons()
    assert counts.pop(WAITING) == 2 and counts.keys() <= {WON, LOST}


def test_verdicts_reach_a_later_run(plant, operands, monkeypatch, tmp_path):
    monkeypatch.setattr(verdicts, "file_of", lambda _: TuningFile(tmp_path, "Card", "1"))
    plant("slow")
    with enabled():
        multiply(*operands)
        verdicts.forget()
        assert multiply(*operands) == {LOST: 3}
    assert TuningFile(tmp_path, "Card", "2").read_verdicts() == {}


def test_compare_shows_a_loss_and_its_cause(plant, operands, capsys):
    plant("slow")
    a, b = operands
    steps = []

    def step():
        steps.append([a @ b, a @ b])

    comparison = compare(step, rounds=3, always=True, measure=False)
    assert len(steps) == 2 * 3 + 8 and comparison.ratio < 0.7
    (gain,) = comparison.gains
    assert (gain.entry.m, gain.entry.calls) == (len(a), 2) and gain.gpu_seconds < 0
    assert (comparison.waits_for_host is None) == a.is_cpu
    assert f"routed: {comparison.ratio:.2f}x" in capsys.readouterr().out
    report(clear=True)
    step()
    assert routed_calls() == 0


def test_compare_times_every_form_of_product(kernel_device):
    forms = every_form(kernel_device, torch.float32) + every_form(kernel_device, torch.complex64)
    if kernel_device.type == "cuda":
        forms += every_gpu_form(kernel_device)
    for form in forms:
        (gain,) = compare(form, rounds=1, always=True, measure=False).gains
        assert gain.entry.calls == 1 and gain.gpu_seconds != 0


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "waits"), [(16, True), (8192, False)])
def test_compare_says_what_a_step_waits_for(size, waits):
    a = torch.randn(size, size, device="cuda", dtype=torch.bfloat16)
    assert compare(lambda: [a @ a for _ in range(10)], rounds=3).waits_for_host == waits


@pytest.mark.parametrize(
    ("host", "gpu", "wins"), [(22, 30, False), (22, 10, True), (8, 51, True), (1, 56, False)]
)
def test_host_time_that_is_lost_must_be_repaid_three_times(host, gpu, wins):
    assert verdicts.is_win(trials.Time(host, gpu), trials.Time(host=12, gpu=50)) == wins


@pytest.mark.parametrize(
    ("rows", "width", "wins"), [(3000, 384, False), (4096, 512, False), (4096, 1024, True)]
)
def test_only_long_float32_products_are_predicted_to_win(offline_planner, rows, width, wins):
    import offline

    a, b = torch.empty(rows, width), torch.empty(width, width).T
    with offline.planning_for("H100", offline_planner):
        ((*_, found),) = torch.ops.tilegemm._plans("cpu", False, a, [b])
    assert found == wins
