"""`enable()` takes the forward product of bitsandbytes' 4-bit layers."""

import subprocess
import sys

import pytest
import torch

from tests.support.compare import assert_near
from torch_tilegemm import enabled, report

from .tools import routed_calls

bnb = pytest.importorskip("bitsandbytes")
BF16 = torch.bfloat16


def outcome(layer, x):
    y = layer(x)
    return y, *torch.autograd.grad(y.sum(), [x, layer.bias])


def four_bit_layer(device, inputs=128, blocksize=64, **options):
    layer = bnb.nn.Linear4bit(inputs, 40, compute_dtype=BF16, **options)
    layer.weight.blocksize = blocksize
    return layer.to(device).train()


@pytest.mark.parametrize(
    "options",
    [
        {"quant_type": "nf4", "compress_statistics": True},
        {"quant_type": "fp4", "compress_statistics": False},
        {"quant_type": "nf4", "quant_storage": BF16, "blocksize": 128},
    ],
)
def test_results_and_gradients_are_their_own(kernel_device, options):
    layer = four_bit_layer(kernel_device, **options)
    x = torch.randn(2, 3, 128, dtype=BF16, device=kernel_device, requires_grad=True)
    theirs = outcome(layer, x)
    with enabled(always=True):
        ours = outcome(layer, x)
    (entry,) = (it for it in report().entries if it.dtype == "4bit")
    assert (entry.m, entry.n, entry.k, entry.routed) == (6, 40, 128, True)
    for pair in zip(ours, theirs, strict=True):
        assert_near(*pair, BF16)


@pytest.mark.filterwarnings("ignore:inner dimension")
@pytest.mark.parametrize("options", [{"inputs": 96}, {"inputs": 512, "blocksize": 512}])
def test_other_forms_stay_with_them(kernel_device, options):
    layer = four_bit_layer(kernel_device, **options)
    x = torch.randn(3, layer.in_features, dtype=BF16, device=kernel_device)
    theirs = layer(x)
    with enabled(always=True):
        assert_near(layer(x), theirs, BF16)
    assert not any(it.routed and it.dtype == "4bit" for it in report().entries)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 1000])
def test_few_rows_and_many_are_routed_by_default(rows):
    if not torch.ops.tilegemm._is_fitted(torch.device("cuda")):
        pytest.skip("the cost model decides only on the card that it was fitted to")
    layer = bnb.nn.Linear4bit(4096, 14336, False, BF16, quant_type="nf4").cuda()
    with enabled(measure=False), torch.no_grad():
        layer(torch.randn(rows, 4096, dtype=BF16, device="cuda"))
    assert routed_calls() == 1


@pytest.mark.spawns
def test_we_never_import_it_first():
    script = (
        "import sys, torch_tilegemm; torch_tilegemm.enable(); exit('bitsandbytes' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
