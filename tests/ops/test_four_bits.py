"""`QuantizedWeight`: what it stands for, and where it can be a `b`."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F

import torch_tilegemm
from tests.support.compare import assert_matches, assert_near
from tests.support.data import assert_same, integers, normal
from torch_tilegemm import (
    QuantizedWeight,
    explain,
    fused_gemm,
    gemm,
    grouped_gemm,
    quantize_weight,
    reference,
)
from torch_tilegemm._ops.quantized_weight import taken_apart

BF16 = torch.bfloat16


def whole_numbers(*shape, device="cpu", group=64):
    """A weight whose products with small integers are exact."""
    *lines, length = shape
    codes = torch.randint(256, (*lines, length // 2), dtype=torch.uint8)
    scales = 2.0 ** torch.randint(-1, 1, (*lines, length // group))
    return QuantizedWeight(codes, scales, "int4").to(device)


def test_an_element_is_its_table_s_entry_times_its_scale():
    codes = torch.tensor([[0x21] * 16 + [0xF0] * 16], dtype=torch.uint8)
    scales, table = torch.tensor([[1.0, -0.5]]), [10.0 * it for it in range(16)]
    low, high = (QuantizedWeight(codes, scales, table, high_first=it) for it in (False, True))
    assert low.dequantize().tolist() == [[10, 20] * 16 + [0, -75] * 16]
    assert high.dequantize().tolist() == [[20, 10] * 16 + [-75, 0] * 16]
    assert (low.shape, low.T.shape) == ((1, 64), (64, 1))
    assert_same(low.T.dequantize(), low.dequantize().T)


@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32, torch.float64])
def test_dequantize_is_the_reference_s(any_device, dtype):
    weight = quantize_weight(normal((2, 5, 256), any_device, torch.float32))
    assert_same(weight.mT.dequantize(dtype), reference.dequantize(weight.mT, dtype))


@pytest.mark.parametrize(("format", "group"), [("nf4", 64), ("int4", 128), ("mxfp4", 32)])
def test_quantize_weight_takes_the_nearest_value(device, format, group):
    weight = normal((6, 256), device, torch.float32) * 10.0 ** torch.arange(-3, 3).view(6, 1).to(
        device
    )
    weight[0, :128] = 0
    rounded = quantize_weight(weight, format)
    assert rounded.scales.shape == (6, 256 // group)
    table = weight.new_tensor(rounded.table)
    choices = rounded.scales.float().repeat_interleave(group, -1).unsqueeze(-1) * table
    least = (choices - weight.unsqueeze(-1)).abs().amin(-1)
    torch.testing.assert_close((rounded.dequantize() - weight).abs(), least)
    assert (choices.amax(-1) * (1 + 1e-6) >= weight.abs()).all()


@pytest.mark.parametrize("format", ["nf4", "mxfp4"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_what_is_not_finite_spoils_its_own_group(format, value):
    weight = torch.ones(1, 128)
    weight[0, 70] = value
    assert quantize_weight(weight, format, 64).dequantize().isnan().tolist() == [
        [False] * 64 + [True] * 64
    ]


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("storage", [torch.uint8, BF16])
def test_bitsandbytes_own_decoding_agrees(any_device, kind, nested, storage):
    bnb = pytest.importorskip("bitsandbytes")
    options = {"quant_type": kind, "compress_statistics": nested, "quant_storage": storage}
    parameter = bnb.nn.Params4bit(torch.randn(100, 192), requires_grad=False, **options)
    parameter = parameter.to(any_device)
    theirs = bnb.functional.dequantize_4bit(parameter.data, parameter.quant_state)
    weight = QuantizedWeight.from_bitsandbytes(parameter)
    assert weight.codes.data_ptr() == parameter.data_ptr()
    torch.testing.assert_close(weight.dequantize(), theirs, rtol=3e-7, atol=0)
    x = normal((3, 192), any_device, BF16)
    assert_near(gemm(x, weight.T), (x.float() @ theirs.T).to(BF16), BF16)


def test_transformers_own_decoding_of_mxfp4_agrees(device):
    mxfp4 = pytest.importorskip("transformers.integrations.mxfp4")
    blocks = torch.randint(256, (2, 6, 3, 16), dtype=torch.uint8, device=device)
    powers = torch.randint(110, 140, (2, 6, 3), dtype=torch.uint8, device=device)
    weight = QuantizedWeight(blocks.flatten(-2), powers.view(torch.float8_e8m0fnu), "mxfp4")
    theirs = mxfp4.convert_moe_packed_tensors(blocks, powers)
    assert_same(weight.mT.dequantize(BF16), theirs.to(device))


@pytest.mark.parametrize("rows", [1, 70])
@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_a_product_is_that_of_the_values_in_both_directions(any_device, rows, dtype):
    weight = whole_numbers(40, 128, device=any_device)
    for b in (weight.T, weight):
        a, bias = (integers(it, any_device, dtype) for it in [(rows, len(b)), b.shape[1:]])
        expected = gemm(a, b.dequantize(dtype), bias=bias, activation="relu")
        assert_same(gemm(a, b, bias=bias, activation="relu"), expected)


def test_gradients_reach_all_but_the_weight_and_keep_no_copy_of_it(device):
    weight, kept = whole_numbers(64, 128, device=device), []
    x, bias = integers((2, 5, 128), device, BF16, True), integers((64,), device, BF16, True)
    with torch.autograd.graph.saved_tensors_hooks(lambda it: kept.append(it) or it, lambda it: it):
        ours = gemm(x, weight.T, bias=bias, activation="relu")
    assert max(it.nbytes for it in kept) <= weight.codes.nbytes
    theirs = F.linear(x, weight.dequantize(BF16), bias).relu()
    for pair in zip(
        *(torch.autograd.grad(it.sum(), (x, bias)) for it in (ours, theirs)), strict=True
    ):
        assert_near(*pair, BF16)


def test_pairs_and_sums(device):
    gate, up = whole_numbers(64, 128, device=device), whole_numbers(64, 128, device=device)
    x, low, first, second = (
        integers(it, device, BF16, True) for it in [(9, 128), (9, 4), (4, 64), (4, 64)]
    )
    assert_matches(x, (gate.T, up.T), torch.maximum)
    assert_matches((x, low), ((gate.T, first), (up.T, second)), lambda g, u: g.relu() + u)
    assert_matches((x, x), (gate.T, up.T), lambda y: y)


def test_groups(device):
    weight, x = whole_numbers(3, 32, 64, device=device), integers((20, 64), device, BF16, True)
    offsets = torch.tensor([7, 7, 20], dtype=torch.int32, device=device)
    results = [grouped_gemm(x, b, offsets) for b in (weight.mT, weight.mT.dequantize(BF16))]
    assert_same(*results)
    assert_same(*(torch.autograd.grad(it.sum(), x) for it in results))


def _mlp(x, weight):
    return torch_tilegemm.gated_mlp(x, weight(128, 64), weight(128, 64), weight(64, 128))


def _loss(x, weight):
    target = torch.arange(len(x), device=x.device)
    return torch_tilegemm.linear_cross_entropy(x, weight(100, 64), target)


def _experts(x, weight):
    chosen = torch.arange(2 * len(x), device=x.device).view(-1, 2) % 3
    shares = x.new_full(chosen.shape, 0.5)
    return torch_tilegemm.mixture_of_experts(
        x, weight(3, 128, 64), weight(3, 64, 64), chosen, shares
    )


@pytest.mark.parametrize("block", [_mlp, _loss, _experts])
def test_the_blocks_take_them(device, block):
    x = normal((24, 64), device, BF16, True)

    def outcome(finish):
        torch.manual_seed(0)
        result = block(x, lambda *size: finish(quantize_weight(torch.randn(size).to(device) / 8)))
        return result, *torch.autograd.grad(result.sum(), x)

    for pair in zip(outcome(lambda it: it), outcome(lambda it: it.dequantize(BF16)), strict=True):
        assert_near(*pair, BF16)


def test_autocast_chooses_the_type(device):
    weight, x = whole_numbers(8, 64, device=device), integers((3, 64), device)
    with torch.autocast(device.type, BF16):
        assert_same(gemm(x, weight.T), (x @ weight.T.dequantize()))


def test_it_compiles_whole(device, compiler):
    weight, x = whole_numbers(64, 64, device=device), integers((3, 64), device, BF16, True)

    def layers(x):
        return fused_gemm(gemm(x, weight.T).sign(), weight, torch.relu) + gemm(x, weight)

    results = [it(x) for it in (torch.compile(layers, backend="aot_eager", fullgraph=True), layers)]
    assert_same(*results)
    assert_same(*(torch.autograd.grad(it.sum(), x) for it in results))


def test_a_module_makes_one_of_its_buffers_with_dynamic_shapes(compiler):
    weight, x = whole_numbers(64, 64), integers((3, 64), "cpu", BF16)

    def layer(x, codes, scales):
        return gemm(x, QuantizedWeight(codes, scales, "int4").T)

    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_same(compiled(x, weight.codes, weight.scales), gemm(x, weight.T))


def test_copies_and_pickles():
    weight = whole_numbers(8, 64).T
    for twin in (copy.deepcopy(weight), pickle.loads(pickle.dumps(weight))):
        assert_same(twin.dequantize(), weight.dequantize())


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 100, 3000])
def test_a_cuda_graph_replays_it(rows):
    weight, x = whole_numbers(512, 1024, device="cuda"), integers((rows, 1024), "cuda", BF16)
    gemm(x, weight.T)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = gemm(x, weight.T)
    x.neg_()
    graph.replay()
    assert_same(result, reference.gemm(x, weight.T))


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["nf4", "int4", "mxfp4"])
@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_every_tile_rounds_a_weight_at_most_once_more(format, dtype):
    weight = quantize_weight(normal((18000, 1152), "cuda", torch.float32), format)
    identity, exact = torch.eye(1152, device="cuda", dtype=dtype), weight.T.dequantize()
    for tile in filter(lambda it: it.decodes, torch_tilegemm.tiles("cuda", True)):
        found = gemm(identity, weight.T, out_dtype=torch.float32, tile=f"{tile.name}/split=1")
        torch.testing.assert_close(found, exact, rtol=torch.finfo(dtype).eps, atol=0)


@pytest.mark.gpu
def test_with_batch_invariance_a_row_does_not_depend_on_the_others():
    weight = quantize_weight(normal((14336, 1024), "cuda", torch.float32))
    x = normal((4096, 1024), "cuda", BF16)
    expected = gemm(x, weight.T, batch_invariant=True)
    for rows in (1, 64, 256, 1024):
        assert_same(gemm(x[:rows], weight.T, batch_invariant=True), expected[:rows])


@pytest.mark.parametrize("power", [-40, 40])
@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_a_table_may_lie_outside_the_range_of_float16(kernel_device, power, dtype):
    usual = whole_numbers(32, 512, device=kernel_device)
    table = [it * 2.0**power for it in usual.table]
    weight = QuantizedWeight(usual.codes, usual.scales * 2.0**-power, table)
    x = integers((3, 512), kernel_device, dtype)
    assert_same(gemm(x, weight.T), reference.gemm(x, usual.T))


def blank_llama_weight():
    codes = torch.empty(14336, 2048, dtype=torch.uint8)
    return QuantizedWeight(codes, torch.empty(14336, 64), "nf4")


@pytest.mark.parametrize("rows", [1, 16, 64, 512, 32768])
def test_explain_says_where_it_is_decoded(offline_planner, rows):
    import offline

    with offline.planning_for("H100", offline_planner):
        plan = explain(torch.empty(rows, 4096, dtype=BF16), blank_llama_weight().T)
    where = "pass" if rows == 32768 else "main loop"
    assert plan.decodes == where and where in str(plan)


@pytest.mark.parametrize("rows", [1, 1000, 4096])
def test_it_is_predicted_to_win_wherever_it_is_decoded(offline_planner, rows):
    import offline

    codes, encodings, decoding = taken_apart([blank_llama_weight().T])
    with offline.planning_for("H100", offline_planner):
        ((*_, wins),) = torch.ops.tilegemm._plans(
            "cpu",
            False,
            torch.empty(rows, 4096, dtype=BF16),
            codes,
            encodings=encodings,
            decoding=decoding,
        )
    assert wins


def test_scratch_stays_bounded(offline_planner):
    import offline

    codes = torch.empty(1, 8192, dtype=torch.uint8).expand(1 << 17, -1)
    weight = QuantizedWeight(codes, torch.empty(1, 256).expand(1 << 17, -1), "nf4")
    with offline.planning_for("H100", offline_planner):
        plan = explain(torch.empty(4096, 16384, dtype=BF16), weight.T)
    assert plan.scratch_bytes <= 1 << 29


CODES, SCALES = torch.zeros(4, 32, dtype=torch.uint8), torch.ones(4, 1)
BAD = {
    "codes is torch.int8": lambda: QuantizedWeight(CODES.char(), SCALES, "nf4"),
    r"codes has shape \(32,\)": lambda: QuantizedWeight(CODES[0], SCALES[0], "nf4"),
    "scales is torch.uint8": lambda: QuantizedWeight(CODES, SCALES.byte(), "nf4"),
    r"scales has shape \(3, 1\)": lambda: QuantizedWeight(CODES, SCALES[:3], "nf4"),
    r"scales has shape \(4, 4\)": lambda: QuantizedWeight(CODES, torch.ones(4, 4), "nf4"),
    "scales is on meta": lambda: QuantizedWeight(CODES, SCALES.to("meta"), "nf4"),
    "scales requires a": lambda: QuantizedWeight(CODES, SCALES.clone().requires_grad_(), "nf4"),
    "table is 'nf5'": lambda: QuantizedWeight(CODES, SCALES, "nf5"),
    r"table is \[0, 1, 2\]": lambda: QuantizedWeight(CODES, SCALES, [0, 1, 2]),
    "table is .*nan": lambda: QuantizedWeight(CODES, SCALES, [torch.nan] * 16),
    "table is None": lambda: QuantizedWeight(CODES, SCALES, None),
    "parameter is a Tensor": lambda: QuantizedWeight.from_bitsandbytes(CODES),
    "format is 'int8'": lambda: quantize_weight(torch.ones(4, 64), "int8"),
    "group is 48": lambda: quantize_weight(torch.ones(4, 96), group=48),
    r"weight has shape \(4, 96\)": lambda: quantize_weight(torch.ones(4, 96)),
    "weight is torch.uint8": lambda: quantize_weight(CODES),
    r"b has shape \[4, 64\]": lambda: gemm(
        torch.ones(2, 64), QuantizedWeight(CODES, SCALES, "nf4")
    ),
    r"\ba\b.*int8": lambda: gemm(torch.ones(2, 4).char(), QuantizedWeight(CODES, SCALES, "nf4")),
}


@pytest.mark.parametrize("words", BAD)
def test_bad_input_is_named(words):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=words):
        BAD[words]()
