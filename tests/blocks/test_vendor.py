"""The blocks on the vendor's products, and the choice of them."""

import itertools

import pytest
import torch

from tests.routing.conftest import plant, planted_library  # noqa: F401
from torch_tilegemm import enabled
from torch_tilegemm._blocks import products
from torch_tilegemm._blocks.loss import logits
from torch_tilegemm._ops import vendor
from torch_tilegemm._routing import verdicts

from .cases import BLOCKS, assert_as_exact_as_stock, assert_equals_stock, is_trained, outcome, place
from .test_loss import every_option

every_block = pytest.mark.parametrize("block", BLOCKS.values(), ids=BLOCKS)


@pytest.fixture
def _our_products():
    """Replaces that of conftest.py: here the choice is what is tested."""


@pytest.fixture
def by_vendor(monkeypatch):
    monkeypatch.setattr(products, "_is_fitted", lambda _: False)
    monkeypatch.setattr(products, "_choose", lambda *_: products.VendorProducts(are_right=False))
    for name in ("_gemm", "_gemm_into", "_grouped_gemm"):
        monkeypatch.delattr(products, name)
    yield
    verdicts.forget()


@every_block
@pytest.mark.usefixtures("by_vendor")
def test_any_subset_of_gradients_and_any_size(block, device):
    arguments = block.arguments()
    if "top_k_index" in arguments:  # One expert gets nothing, and its choices go to none.
        arguments["top_k_index"][arguments["top_k_index"] == 2] = -1
    names = [name for name, value in arguments.items() if is_trained(name, value)]
    for frozen in itertools.combinations(names, len(names) - 1):
        assert_equals_stock(block, arguments, device, frozen)
    for sizes in [(0, 8, 8), (1, 1, 1), (120, 24, 35)]:
        assert_equals_stock(block, block.arguments(*sizes), device)
    with torch.no_grad():
        arguments = place(arguments, device, torch.float64)
        torch.testing.assert_close(block.ours(**arguments), block.stock(**arguments))


@every_block
@pytest.mark.usefixtures("by_vendor")
@pytest.mark.parametrize("tokens", [60, 300])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_as_exact_as_stock(block, device, dtype, tokens):
    arguments = block.arguments(tokens, 64, 264)
    if "top_k_index" in arguments:
        arguments["top_k_index"][arguments["top_k_index"] == 2] = -1
    assert_as_exact_as_stock(block, arguments, device, dtype)


@pytest.mark.usefixtures("by_vendor")
@pytest.mark.parametrize("label_smoothing", [0, 0.1])
@pytest.mark.parametrize("tokens", [19, 300])
def test_the_loss_with_all_options_and_huge_logits(device, tokens, label_smoothing, monkeypatch):
    monkeypatch.setattr(logits, "_CHUNK_TOKENS", 70)
    loss = BLOCKS["loss"]
    arguments = loss.arguments(tokens) | every_option() | {"label_smoothing": label_smoothing}
    assert_equals_stock(loss, arguments, device)
    arguments["input"][::3] *= 3000
    assert_equals_stock(loss, arguments | {"softcap": None}, device)


@pytest.mark.usefixtures("by_vendor")
def test_the_loss_takes_three_products_a_chunk_at_a_time(monkeypatch):
    monkeypatch.setattr(logits, "_CHUNK_TOKENS", 100)
    shapes, real = [], vendor.multiply_into
    monkeypatch.setattr(
        vendor, "multiply_into", lambda *it: shapes.append(it[0].shape) or real(*it)
    )
    arguments = BLOCKS["loss"].arguments(300, 24, 104)
    arguments["input"] *= 3000
    outcome(BLOCKS["loss"].ours, place(arguments, "cpu", torch.float32))
    assert shapes == [(100, 104), (100, 24), (104, 24)] * 3


@every_block
def test_a_wrong_kernel_is_never_used(block, plant, kernel_device):  # noqa: F811
    plant("wrong")
    assert_as_exact_as_stock(block, block.arguments(67, 24, 96), kernel_device, torch.bfloat16)


def test_the_choice_is_made_once_for_a_kind(plant, kernel_device, monkeypatch):  # noqa: F811
    torch.use_deterministic_algorithms(False)
    size = 32 if kernel_device.type == "cpu" else 2048

    def chosen(tokens=size):
        return products.products_for(kernel_device, torch.bfloat16, tokens, size, size)

    plant("slow")
    assert chosen().by_vendor and chosen().are_right
    monkeypatch.delattr(products, "standing")
    assert chosen(size - 3) is chosen()
    with enabled(batch_invariant=True):
        assert not chosen().by_vendor


@pytest.mark.gpu
@every_block
@pytest.mark.parametrize("kernel_device", ["cuda"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_with_a_slow_kernel_the_host_never_waits_again(block, dtype, plant):  # noqa: F811
    torch.use_deterministic_algorithms(False)
    plant("slow")
    arguments = place(block.arguments(2048, 512, 1024), "cuda", dtype)
    outcome(block.ours, arguments)
    torch.cuda.set_sync_debug_mode("error")
    try:
        block.ours(**arguments).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    (exact,) = torch.autograd.grad(block.stock(**arguments).sum(), arguments["input"])
    assert (arguments["input"].grad - exact).float().norm() < 0.02 * exact.float().norm()
