"""The blocks need few kernels, and compile them side by side."""

import contextlib
import threading
import types

import offline
import pytest
import torch

from torch_tilegemm import gated_mlp, linear_cross_entropy
from torch_tilegemm._blocks import products
from torch_tilegemm._ops import call
from torch_tilegemm._ops.binding import ops
from torch_tilegemm._program import ahead
from torch_tilegemm._program import compile as programs

from .cases import BLOCKS, outcome, place


class NeededError(Exception):
    pass


@pytest.fixture
def kernels(offline_planner, monkeypatch):
    """Those that an H100's calls wait for, and that start in spare time. None is compiled."""
    torch.use_deterministic_algorithms(False)  # So no large tensor is ever touched.
    found, real = types.SimpleNamespace(awaited=set(), foreseen=set()), call._bare_fused_gemm_into

    def note(graph, variant):
        if (graph.text, variant) not in found.awaited | found.foreseen:
            (found.foreseen if ahead.caller.is_spare else found.awaited).add((graph.text, variant))
        raise NeededError

    def run(*arguments, **options):
        with contextlib.suppress(NeededError):
            real(*arguments, **options)

    later = []
    monkeypatch.setitem(programs.COMPILERS, "cpu", note)
    monkeypatch.setattr(call, "_bare_fused_gemm_into", run)
    monkeypatch.setattr(ahead, "in_spare_time", later.append)

    def catch_up():
        with monkeypatch.context() as context:
            context.setattr(ahead.caller, "is_spare", True)
            while later:
                with contextlib.suppress(NeededError):
                    later.pop()()

    found.catch_up = catch_up
    with offline.planning_for("H100", offline_planner):
        yield found


def test_lengths_that_vary_wait_for_few_kernels(kernels, monkeypatch):
    monkeypatch.setattr(products, "_gemm", lambda a, b, *_, **__: a.new_empty(len(a), b.shape[1]))
    monkeypatch.setattr(products, "_gemm_into", lambda *_, **__: None)
    monkeypatch.setattr(ops, "_add_tokens", lambda *_: None)
    width, inner, words = 2048, 8192, 32000
    shapes = (inner, width), (inner, width), (width, inner), (words, width)
    *mlp, head = weights = [torch.empty(it, dtype=torch.bfloat16).requires_grad_() for it in shapes]
    stalls = []
    for tokens in [2000, 2000, *range(500, 8000, 97)]:
        x = torch.empty(tokens, width, dtype=torch.bfloat16).requires_grad_()
        target, known = torch.zeros(tokens, dtype=torch.int64), len(kernels.awaited)
        loss = linear_cross_entropy(gated_mlp(x, *mlp), head, target, z_loss=1 / tokens)
        torch.autograd.grad(loss, weights)
        kernels.catch_up()
        stalls += [len(kernels.awaited) - known] * (len(kernels.awaited) > known)
    first, *later = stalls
    assert first <= 9 and len(later) <= 3 and sum(later) <= 5
    assert len(kernels.foreseen) <= 12


def test_nothing_is_foreseen_until_a_second_length(kernels):
    weight = torch.empty(4096, 1792, dtype=torch.bfloat16)
    for tokens, foresees in (1500, False), (1500, False), (1600, True):
        x, y = (torch.empty(tokens, it, dtype=weight.dtype) for it in weight.shape)
        call.run_into([y], (x, x), (weight, weight), call.bare)
        kernels.catch_up()
        assert bool(kernels.foreseen) == foresees


def test_a_call_waits_for_a_spare_thread_rather_than_compile_again():
    key, started, may_end, calls = object(), threading.Event(), threading.Event(), []

    def make():
        calls.append(threading.current_thread())
        started.set()
        return may_end.wait(60)

    ahead.in_spare_time(lambda: ahead.result_of(key, make))
    assert started.wait(60)
    threading.Timer(0.01, may_end.set).start()
    assert ahead.result_of(key, make) is True
    assert len(calls) == 1 and threading.current_thread() not in calls


@pytest.mark.parametrize("block", BLOCKS.values(), ids=BLOCKS)
@pytest.mark.parametrize("tokens", [9, 120])
def test_a_rehearsal_meets_every_program_and_changes_nothing(block, tokens, device, monkeypatch):
    arguments = place(block.arguments(tokens), device, torch.bfloat16)
    expected, real = outcome(block.ours, arguments), call._bare_fused_gemm_into
    started, awaited = set(), set()

    def run(outputs, a, b, program, *rest, **options):
        (started if ahead.caller.is_impatient else awaited).add(program)
        if ahead.caller.is_impatient:
            raise ahead.StillCompilingError
        real(outputs, a, b, program, *rest, **options)

    monkeypatch.setattr(call, "_bare_fused_gemm_into", run)
    torch.testing.assert_close(outcome(block.ours, arguments), expected, rtol=0, atol=0)
    assert started == awaited and len(started) > 1


def test_both_passes_are_compiled_side_by_side(kernel_device, monkeypatch):
    real, threads = programs.COMPILERS[kernel_device.type], set()
    together = threading.Barrier(2, timeout=60)

    def compile_in_company(graph, variant):
        if variant.tail:  # Another test may have loaded the sum's.
            return ahead.result_of((graph.text, variant), lambda: real(graph, variant))

        def make():
            threads.add(threading.current_thread())
            together.wait()
            return real(graph, variant)

        return ahead.result_of((graph.text, variant), make)

    monkeypatch.setitem(programs.COMPILERS, kernel_device.type, compile_in_company)
    arguments = place(BLOCKS["mlp"].arguments(64, 32, 64), kernel_device, torch.bfloat16)
    arguments["activation"] = lambda x: x * 0.8125  # No other test has compiled this one.
    first = outcome(gated_mlp, arguments)
    assert len(threads - {threading.current_thread()}) == 2
    torch.testing.assert_close(first, outcome(gated_mlp, arguments), rtol=0, atol=0)
