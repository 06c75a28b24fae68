"""Whatever a hand-written module does, it still does after `patch`. These need no transformers."""

import copy
import dataclasses
import functools
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from torch_tilegemm import GEMM_OPS, patch, summary
from torch_tilegemm._compiler import backend

pytestmark = pytest.mark.usefixtures("compiler")
SLOW = pytest.mark.spawns, pytest.mark.release


class Layer(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.gate, self.up, self.down = nn.Linear(8, 12), nn.Linear(8, 12), nn.Linear(12, 8)

    def forward(self, x):
        hidden = F.silu(self.gate(x)) * self.up(x)
        self.penalty = hidden.abs().mean()
        if self.config.peeks:
            self.peeked = hidden.abs().sum().item()
        return x + self.down(F.dropout(hidden, self.config.dropout)) * self.config.scale


@dataclasses.dataclass
class Output:
    logits: torch.Tensor
    loss: torch.Tensor


class Model(nn.Module):
    def __init__(self, depth=2):
        super().__init__()
        self.config = types.SimpleNamespace(scale=1.0, dropout=0.0, peeks=False)
        self.words = nn.Embedding(13, 8)
        self.layers = nn.ModuleList(Layer(self.config) for _ in range(depth))
        self.head = nn.Linear(8, 13)
        self.call = lambda layer, x: layer(x)

    def forward(self, idx, targets):
        x = self.words(idx)
        for layer in self.layers:
            x = self.call(layer, x)
        logits = self.head(x)
        return Output(logits, F.cross_entropy(logits.view(-1, 13), targets.view(-1)))


def twins(depth=2):
    model = Model(depth)
    return patch(copy.deepcopy(model), verbose=False), model


def tokens(length=5):
    return torch.arange(4 * length).view(2, 2, length) % 13


def step(model, run=None):
    model.zero_grad()
    output = (model if run is None else run)(*tokens())
    (output.loss + sum(it.penalty for it in model.layers)).backward()
    return [output.loss, output.logits, *(it.grad for it in model.parameters())]


def assert_same(ours, stock):
    torch.testing.assert_close(step(ours), step(stock))


@pytest.mark.parametrize("depth", [1, 2])
def test_side_effects_and_later_changes_take_effect(depth):
    ours, stock = twins(depth)
    assert_same(ours, stock)
    assert "compiled" in summary(ours) and "linear_cross_entropy" in summary(ours)
    for model in (ours, stock):
        model.config.scale = 3.0
    assert_same(ours, stock)
    for model in (ours, stock):
        model.layers[-1].up.register_forward_hook(lambda _, __, output: -output)
    assert_same(ours, stock)
    for model in (ours, stock):
        model.config.dropout = 1.0
    assert_same(ours, stock)


def test_an_activation_that_a_hook_keeps_has_its_gradient():
    def gradient(model):
        kept = []
        model.layers[0].up.register_forward_hook(lambda *given: kept.append(given[-1]))
        tokens = torch.arange(10).view(2, 5)
        return torch.autograd.grad(model(tokens, tokens).loss, kept)

    torch.testing.assert_close(*map(gradient, twins()))


def test_a_parameter_that_only_an_unused_side_effect_reaches_gets_no_gradient():
    class Probed(nn.Module):
        def __init__(self):
            super().__init__()
            self.main, self.probe = nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(self, x):
            self.seen = self.probe(x)
            return self.main(x)

    model = patch(nn.Sequential(Probed(), Probed()), verbose=False)
    model(torch.ones(2, 8)).sum().backward()
    assert [it.grad is None for it in model.parameters()] == [False, False, True, True] * 2


@pytest.mark.parametrize("inductor", [False, pytest.param(True, marks=SLOW)])
def test_a_layer_s_result_may_be_changed_in_place(inductor, monkeypatch):
    if inductor:
        monkeypatch.setattr("torch_tilegemm._patch.compiled.INDUCTOR_DEVICES", {"cpu"})
    mlps = (nn.Sequential(nn.Linear(8, 12), nn.GELU(), nn.Linear(12, 8, False)) for _ in "ab")
    stock, x = nn.Sequential(*mlps), torch.randn(2, 5, 8)
    ours = patch(copy.deepcopy(stock), verbose=False)
    gradients = (torch.autograd.grad(it(x).mul_(x).sum(), it.parameters()) for it in (ours, stock))
    torch.testing.assert_close(*gradients)
    assert "op by op" not in summary(ours)


def test_what_breaks_the_graph_runs_as_it_is():
    ours, stock = twins()
    ours.config.peeks = stock.config.peeks = True
    assert_same(ours, stock)
    assert ours.layers[1].peeked == pytest.approx(stock.layers[1].peeked, rel=1e-5)


def test_a_function_mode_sees_every_linear_layer():
    class Counting(TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.count += function is F.linear
            return function(*args, **kwargs or {})

    ours, _ = twins()
    with Counting() as mode:
        step(ours)
    assert mode.count == 7 and "a TorchFunctionMode is active" in summary(ours)


def test_selective_checkpointing():
    ours, stock = twins()
    saved = [*GEMM_OPS, torch.ops.aten.addmm.default]
    contexts = functools.partial(create_selective_checkpoint_contexts, saved)
    ours.call = functools.partial(checkpoint, use_reentrant=False, context_fn=contexts)
    assert_same(ours, stock)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_its_masks_though_another_length_came_between(reentrant):
    ours, _ = twins()
    ours.config.dropout = 0.5

    def gradients():
        torch.manual_seed(0)
        loss = sum(ours(*tokens(length)).loss for length in (5, 7))
        ours.zero_grad()
        loss.backward()
        return [it.grad for it in ours.parameters()]

    ours.call = functools.partial(checkpoint, use_reentrant=reentrant)
    checkpointed = gradients()
    ours.call = lambda layer, x: layer(x)
    torch.testing.assert_close(checkpointed, gradients())


def test_backward_twice():
    gradients = []
    for model in twins():
        loss = model(*tokens()).loss
        loss.backward(retain_graph=True)
        loss.backward()
        gradients.append([it.grad for it in model.parameters()])
    torch.testing.assert_close(*gradients)


def test_without_a_compiler_it_warns_once_and_fuses_the_loss(monkeypatch):
    def fail(*_):
        raise RuntimeError("no C++ compiler")

    monkeypatch.setattr(backend, "without_inductor", fail)
    ours, stock = twins()
    with pytest.warns(UserWarning, match="no C.. compiler") as warned:
        assert_same(ours, stock)
        ours(*tokens(9))
    assert len([it for it in warned if "torch_tilegemm" in str(it.message)]) == 1
    assert "op by op" in summary(ours) and "linear_cross_entropy" in summary(ours)


def test_dynamo_s_settings_return():
    configs = torch._dynamo.config, torch.compiler.config, torch._functorch.config
    before = [it.get_config_copy() for it in configs]
    step(twins()[0])
    assert [it.get_config_copy() for it in configs] == before


@pytest.mark.parametrize("name", ["aot_eager", pytest.param("inductor", marks=SLOW)])
def test_the_user_s_own_compile_keeps_the_gains(name):
    ours, stock = twins()
    compiled = torch.compile(ours, fullgraph=True, backend=name)
    torch.testing.assert_close(step(ours, compiled), step(stock))
    assert "linear_cross_entropy" in summary(ours)
    assert ("forward: a product" in summary(ours)) == (name == "inductor")


@pytest.mark.parametrize("strict", [False, True])
def test_export_and_tracers_get_stock_ops(strict):
    model = patch(nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 5)), verbose=False)
    x = torch.randn(3, 8)
    traced = [torch.export.export(model, (x,), strict=strict).module()]
    traced += [torch.jit.trace(model, x)] if hasattr(torch.jit, "trace") else []
    for it in (*traced, torch.fx.symbolic_trace(model)):
        assert "tilegemm" not in it.code
        torch.testing.assert_close(it(x), model(x))
