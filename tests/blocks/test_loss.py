"""What is particular to `linear_cross_entropy`."""

import gc
import itertools

import pytest
import torch

from torch_tilegemm import linear_cross_entropy
from torch_tilegemm._blocks.loss import logits
from torch_tilegemm._program.trace import function as trace

from .cases import (
    BLOCKS,
    assert_as_exact_as_stock,
    assert_equals_stock,
    errors,
    loss_arguments,
    outcome,
    place,
)

LOSS = BLOCKS["loss"]
any_reduction = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])


def every_option():
    return {
        "linear_bias": torch.randn(101),
        "weight": torch.rand(101).masked_fill(torch.rand(101) < 0.2, 0),
        "label_smoothing": 0.1,
        "softcap": 2.5,
        "z_loss": 0.03,
    }


# Backward is left the logits' gradient, or the operands'.
few_and_many = pytest.mark.parametrize("tokens", [19, 120])


@any_reduction
@few_and_many
def test_every_combination_of_options(reduction, tokens):
    arguments, options = loss_arguments(tokens) | {"reduction": reduction}, every_option()
    for count in range(len(options) + 1):
        for chosen in itertools.combinations(options.items(), count):
            assert_equals_stock(LOSS, arguments | dict(chosen), "cpu")


@pytest.mark.parametrize("label_smoothing", [0, 0.1])
def test_all_options_in_many_chunks(device, label_smoothing, monkeypatch):
    monkeypatch.setattr(logits, "_CHUNK_TOKENS", 70)
    arguments = loss_arguments(300) | every_option() | {"label_smoothing": label_smoothing}
    assert_equals_stock(LOSS, arguments, device)
    assert_equals_stock(LOSS, arguments, device, frozen=("input", "linear_weight"))
    assert_as_exact_as_stock(LOSS, arguments, device, torch.bfloat16)


@any_reduction
@pytest.mark.parametrize("shape", [(), (2, 3)], ids=str)
def test_any_leading_dimensions_and_an_ignored_class(device, shape, reduction):
    target = torch.arange(torch.Size(shape).numel(), dtype=torch.int32).view(shape)
    changes = {"input": torch.randn(*shape, 24), "target": target, "ignore_index": 2}
    assert_equals_stock(LOSS, loss_arguments() | changes | {"reduction": reduction}, device)


@any_reduction
def test_no_token_counts(device, reduction):
    changes = {"target": torch.full((37,), -100), "reduction": reduction}
    assert_equals_stock(LOSS, loss_arguments() | changes, device)


@any_reduction
@few_and_many
@pytest.mark.parametrize("size", [15, 40, 3000])
def test_logits_far_above_the_label(device, size, reduction, tokens):
    arguments = loss_arguments(tokens) | {"reduction": reduction}
    arguments["input"][::3] *= size
    assert_equals_stock(LOSS, arguments, device)
    assert_as_exact_as_stock(LOSS, arguments, device, torch.bfloat16)


def test_overflow_is_repaired_on_the_kernels(kernel_device):
    arguments = loss_arguments(67, 20, 35)
    arguments["input"][::3] *= 100
    assert_as_exact_as_stock(LOSS, arguments, kernel_device, torch.bfloat16)


@any_reduction
def test_masked_classes(device, reduction):
    arguments = loss_arguments() | {"reduction": reduction}
    bias = torch.full((101,), -torch.inf)
    arguments["target"][arguments["target"] == 0] = 1  # So the ignored tokens' stand-in is masked.
    bias[arguments["target"].clamp(min=1)] = 0
    assert_equals_stock(LOSS, arguments | {"linear_bias": bias}, device)


@any_reduction
def test_confident_tokens_keep_their_gradients(device, reduction):
    """Here softmax - 1 is about 1e-9, which float32 would cancel to nothing."""
    arguments = loss_arguments(width=256) | {"reduction": reduction}
    arguments["linear_weight"] = torch.nn.functional.normalize(arguments["linear_weight"])
    arguments["input"] = 26 * arguments["linear_weight"][arguments["target"].clamp(min=0)]
    arguments = place(arguments, device, torch.float32)
    exact = outcome(LOSS.stock, place(arguments, device, torch.float64))
    assert max(errors(outcome(linear_cross_entropy, arguments), exact).values()) < 1e-4


@pytest.mark.parametrize(("tokens", "words"), [(256, 4000), (32, 32000)])
def test_the_best_case_of_stock(device, tokens, words):
    """Near-uniform logits and a power of two of tokens: stock rounds next to nothing."""
    arguments = loss_arguments(tokens, 64, words) | {"target": torch.randint(words, (tokens,))}
    arguments["linear_weight"] *= 0.1
    assert_as_exact_as_stock(LOSS, arguments, device, torch.bfloat16, scale=1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("width", [1, 35, 64])
def test_tokens_reach_the_rows_of_their_labels(kernel_device, dtype, width):
    """Small integers, so that sums are exact. Some labels are common, and some out of range."""
    wide = torch.promote_types(dtype, torch.float32)
    labels = torch.cat([torch.randint(-2, 42, (60,)), torch.full((41,), 39)]).to(kernel_device)
    counts = (labels >= 0) & (labels < 40)
    values = torch.randint(-9, 9, (101, 2 * width + 8), device=kernel_device).to(dtype)
    factors = torch.randint(-9, 9, (101,), device=kernel_device).to(wide)
    for tokens in (values[:, :width], values[:, 1 : width + 1], values[:, : 2 * width : 2]):
        rows = torch.ones(40, width, dtype=wide, device=kernel_device)
        wanted = rows.index_add(0, labels[counts], (tokens * factors[:, None])[counts])
        torch.ops.tilegemm._add_tokens(rows, labels.int(), tokens, factors)
        assert torch.equal(rows, wanted)


def test_float16_under_a_loss_scale(device):
    """Without the scale, all but the labels' terms would underflow."""
    assert_as_exact_as_stock(LOSS, loss_arguments(512, 32, 4000), device, torch.float16, 2**15)


def test_float32_bias_and_class_weights(device):
    arguments = place(loss_arguments(), device, torch.bfloat16)
    options = every_option()
    arguments |= place({it: options[it] for it in ("linear_bias", "weight")}, device, torch.float32)
    ours = outcome(linear_cross_entropy, arguments)
    exact = outcome(LOSS.stock, place(arguments, device, torch.float64))
    assert ours["result"].dtype == ours["linear_bias"].dtype == torch.float32
    assert errors(ours, exact)["result"] < 1e-6 and max(errors(ours, exact).values()) < 2**-8


@any_reduction
@pytest.mark.parametrize("label", [-1, 101, 2**40])
def test_a_target_out_of_range_gives_nan(device, label, reduction):
    arguments = loss_arguments() | {"reduction": reduction}
    arguments["target"][7] = label
    found = outcome(linear_cross_entropy, place(arguments, device, torch.bfloat16))
    assert found["result"].isnan().sum() == 1 and found["input"][7].isnan().all()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("reduction", "max"),
        ("label_smoothing", 1.5),
        ("softcap", 0),
        ("z_loss", -1),
        ("linear_bias", torch.zeros(100)),
        ("weight", torch.ones(101, requires_grad=True)),
        ("linear_weight", torch.zeros(0, 24)),
        ("target", torch.zeros(36, dtype=torch.int64)),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_errors_name_the_option(name, value):
    with pytest.raises(ValueError, match=f"^{name} "):
        linear_cross_entropy(**loss_arguments() | {name: value})


@pytest.mark.parametrize("tokens", [1, 30, 64, 100, 200, 1000])
@pytest.mark.parametrize("frozen", [(), ("linear_weight",)], ids=str)
def test_a_call_keeps_the_smaller_of_the_logits_and_the_gradients(tokens, frozen):
    width, words = 32, 640
    arguments = place(loss_arguments(tokens, width, words), "cpu", torch.bfloat16, frozen)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        linear_cross_entropy(**arguments)
    made = [it for it in saved if not any(it is given for given in arguments.values())]
    least = min(2 * tokens * words, 4 * width * (tokens + words * (not frozen)))
    assert least <= sum(it.untyped_storage().nbytes() for it in made) < least + 32


def test_a_new_z_loss_is_no_new_program(monkeypatch):
    assert_equals_stock(LOSS, loss_arguments() | {"z_loss": 0.5}, "cpu")
    monkeypatch.delattr(trace, "_trace")
    assert_equals_stock(LOSS, loss_arguments() | {"z_loss": 1}, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}], ids=str)
@pytest.mark.parametrize("words", [32000, 32003])
@pytest.mark.parametrize(("tokens", "calls"), [(64, 1), (64, 16), (1500, 1), (1500, 4), (2400, 4)])
def test_it_needs_no_more_memory_than_stock(tokens, calls, words, options):
    arguments = place(loss_arguments(tokens, 1024, words), "cuda", torch.bfloat16)
    x, weight, target = arguments.values()

    def stock(x, weight, target, **options):  # With no float32 copy of the logits.
        return torch.nn.functional.cross_entropy(x @ weight.T, target, **options)

    def peak(function):
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        torch.autograd.grad(
            sum(function(x, weight, target, **options) for _ in range(calls)), (x, weight)
        )
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before

    peak(stock)  # cuBLAS takes its workspace.
    assert peak(linear_cross_entropy) <= peak(stock) + 2**18


@pytest.mark.gpu
@any_reduction
def test_the_logits_never_exist_whole(reduction):
    tokens, words = 32768, 32000
    arguments = place(loss_arguments(tokens, 64, words), "cuda", torch.bfloat16)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    linear_cross_entropy(**arguments, reduction=reduction).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 2 * tokens * words / 4


@pytest.mark.parametrize(
    ("tokens", "words", "is_frozen", "lengths"),
    [
        (8192, 128256, False, [2048] * 4),
        (16384, 128256, False, [4096] * 4),
        (8192, 32000, False, [4096] * 2),
        (9000, 32000, False, [3072, 3072, 2856]),
        (4096, 128256, False, [2048] * 2),
        (4096, 128256, True, [1024] * 4),
    ],
)
def test_chunks_are_whole_tiles_and_shorter_for_many_words(tokens, words, is_frozen, lengths):
    x, weight, labels = torch.empty(tokens, 1), torch.empty(words, 1), torch.zeros(tokens).long()
    layer = logits.OutputLayer(x, weight, None, labels, x.dtype, None, stores=True)
    whole = torch.empty(tokens, words, device="meta")
    assert [len(room) for _, room in layer.chunks(whole, is_frozen)] == lengths
