"""nn.Linear and nn.FusedLinear, and the tools that models meet: checkpoints, flops, copies."""

import copy
import functools
import pickle
import subprocess
import sys

import pytest
import torch
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from torch_tilegemm import GEMM_OPS, gemm, gemm_, grouped_gemm, reference
from torch_tilegemm.nn import FusedLinear, Linear

from .data import assert_same, integers, normal
from .test_autograd import Products


@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
@pytest.mark.parametrize("bias", [True, False])
def test_layers_are_torchs_linear(any_device, activation, bias):
    torch.manual_seed(1)
    stock = torch.nn.Linear(8, 5, bias, any_device)
    torch.manual_seed(1)
    layer = functools.partial(FusedLinear, activation=activation) if activation else Linear
    ours = layer(8, 5, bias, any_device)
    assert_same(ours.state_dict(), stock.state_dict())
    assert isinstance(ours, torch.nn.Linear) == (activation is None)

    for shape in ((8,), (2, 3, 8), (0, 8)):
        x = normal(shape, any_device, torch.float32, requires_grad=True)
        results = ours(x), reference.TRANSFORMS.get(activation, torch.clone)(stock(x))
        torch.testing.assert_close(*results)
        torch.testing.assert_close(
            torch.autograd.grad(results[0].sum(), (x, *ours.parameters())),
            torch.autograd.grad(results[1].sum(), (x, *stock.parameters())),
        )


def test_fused_linear_checks_and_shows_its_activation():
    with pytest.raises(ValueError, match="activation is 'swish', but must be one of neg"):
        FusedLinear(2, 2, activation="swish")
    assert repr(FusedLinear(2, 3, activation="silu")) == (
        "FusedLinear(in_features=2, out_features=3, bias=True, activation='silu')"
    )


def test_fused_linear_starts_on_the_meta_device():
    layer = FusedLinear(16, 4, device="meta", activation="gelu").to_empty(device="cpu")
    torch.nn.init.constant_(layer.weight, 9)
    layer.reset_parameters()
    assert 0 < layer.weight.abs().max() <= 0.25


def test_pickle_and_deepcopy():
    model = torch.nn.Sequential(FusedLinear(4, 4, activation="silu"), Linear(4, 2))
    x = normal((3, 4), "cpu", torch.float32)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin[0].weight is not model[0].weight
        assert_same(twin(x), model(x))


def test_backward_recomputes_no_product(device):
    layer = FusedLinear(4, 6, device=device, activation="gelu")
    with Products() as products:
        layer(normal((3, 4), device, torch.float32, True)).sum().backward()
    assert len(products.calls) == 3


@pytest.mark.parametrize(
    ("options", "recomputed"),
    [
        ({"use_reentrant": True}, 2),
        ({"use_reentrant": False}, 1),  # It stops once the last product's inputs are saved.
        (
            {
                "use_reentrant": False,
                "context_fn": lambda: checkpoint.create_selective_checkpoint_contexts([*GEMM_OPS]),
            },
            0,
        ),
    ],
    ids=["reentrant", "plain", "selective"],
)
def test_activation_checkpointing(device, options, recomputed):
    model = torch.nn.Sequential(FusedLinear(4, 6, activation="gelu"), Linear(6, 2)).to(device)
    x = normal((3, 4), device, torch.float32, True)
    inputs = x, *model.parameters()
    with Products() as products:
        checkpoint.checkpoint(model, x, **options).sum().backward()
    assert len(products.calls) == 6 + recomputed
    torch.testing.assert_close(
        tuple(each.grad for each in inputs), torch.autograd.grad(model(x).sum(), inputs)
    )


def test_flops_are_those_of_the_stock_layer():
    def flops(function):
        with FlopCounterMode(display=False) as counter:
            function()
        return counter.get_total_flops()

    x = integers((2, 3, 8), "cpu", requires_grad=True)
    for layer in (torch.nn.Linear(8, 5), Linear(8, 5), FusedLinear(8, 5, activation="gelu")):
        assert flops(lambda layer=layer: layer(x).sum().backward()) == 3 * 2 * 6 * 8 * 5
    a, offsets = x.detach()[0], torch.tensor([1, 3])
    assert flops(lambda: gemm(a[0], a[1])) == 2 * 8
    assert flops(lambda: gemm_(torch.zeros(3, 3), a, a.t())) == 2 * 3 * 3 * 8
    assert flops(lambda: grouped_gemm(a, x.mT, offsets, activation="silu")) == 2 * 3 * 8 * 3
    assert flops(lambda: grouped_gemm(a.t(), a, offsets)) == 2 * 8 * 3 * 8


@pytest.mark.parametrize("early", [True, False])
def test_heavy_modules_get_their_rules_without_being_imported(early):
    heavy = "import torch.distributed.tensor, torch.utils.flop_counter"
    program = f"""
import sys, torch
{heavy if early else ""}
before = set(sys.modules)
import torch_tilegemm
assert not {{"torch._dynamo", "torch.distributed.tensor", "triton"}} & (set(sys.modules) - before)
{heavy}
assert torch.ops.tilegemm.gemm in torch.utils.flop_counter.flop_registry
propagator = torch.distributed.tensor.DTensor._op_dispatcher.sharding_propagator
assert torch.ops.tilegemm.gemm.default in propagator.op_strategy_funcs
"""
    subprocess.run([sys.executable, "-c", program], check=True)
