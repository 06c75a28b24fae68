"""Products that are added become one, and narrow ones share their input."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from torch_tilegemm._compiler.products import after_partition
from torch_tilegemm._measure.tolerance import relative_error
from torch_tilegemm._ops import float8
from torch_tilegemm._ops.binding import ops

from .test_backend import INDUCTOR, assert_same, compiled, outcome, tensors

pytestmark = pytest.mark.usefixtures("compiler")


def adapted(x, weight, down, up):
    return F.linear(x, weight) + F.linear(F.linear(x, down), up) * 2


def adapted_mlp(x, *weights):
    hidden = F.silu(adapted(x, *weights[:3])) * adapted(x, *weights[3:6])
    return x + adapted(hidden, *weights[6:])


def adapter(outputs, inputs, rank=4, **options):
    weight, down, up = tensors((outputs, inputs), (rank, inputs), (outputs, rank), **options)
    return weight.detach(), down, up


def mlp_operands(rows=(2, 70), width=136, inner=256, **options):
    layers = adapter(inner, width, **options), adapter(inner, width, 8, **options)
    last = adapter(width, inner, **options)
    return [*tensors((*rows, width), **options), *layers[0], *layers[1], *last]


@pytest.mark.parametrize("inductor", INDUCTOR)
def test_an_adapted_mlp_has_four_wide_products(inductor):
    notes = assert_same(adapted_mlp, mlp_operands(), inductor=inductor)
    assert "forward: a pair of sums of 2 products with sigmoid, mul" in notes
    assert "forward: a sum of 2 products with add" in notes
    assert "forward: 2 narrow products read their input once" in notes
    assert "backward: a sum of 2 products with" in notes
    assert "backward: a sum of 3 products" in notes


@pytest.mark.parametrize("inductor", INDUCTOR)
def test_gradients_take_the_place_of_a_recomputed_gate_and_up(device, inductor):
    def layer(*operands):
        return checkpoint(adapted_mlp, *operands, use_reentrant=False)

    if device.type == "cpu":
        operands, options = mlp_operands(), {}
    else:
        operands = mlp_operands((2, 1024), 1024, 4096, device=device, dtype=torch.bfloat16)
        options = {"rtol": 0.02, "atol": 0.02}
    ours, _ = compiled(layer, inductor)
    for pair in zip(outcome(ours, operands), outcome(layer, operands), strict=True):
        largest = pair[1].abs().max()
        torch.testing.assert_close(pair[0] / largest, pair[1] / largest, **options)
    with torch.profiler.profile() as profile:
        outcome(ours, operands)
    assert "tilegemm::_fused_gemm_into" in {it.name for it in profile.events()}


def test_the_gradient_of_an_input_that_three_layers_read():
    def attention(x, *weights):
        return tuple(F.linear(x, it) for it in weights)

    notes = assert_same(attention, tensors((9, 140), (200, 140), (130, 140), (130, 140)))
    assert "backward: a sum of 3 products" in notes


UNUSUAL = {
    "subtracted": lambda x, w, v, b: x @ w - x @ v / 3,
    "alpha": lambda x, w, v, b: torch.sub(x @ w, -(x @ v), alpha=0.5),
    "biases": lambda x, w, v, b: 3 * F.linear(x, w.T, b) - F.linear(x, v.T, 2 * b) + 1,
    "a learnt factor": lambda x, w, v, b: x @ w + b[0] * (x @ v),
    "a factor for each column": lambda x, w, v, b: x @ w + b * (x @ v),
    "a term is needed too": lambda x, w, v, b: ((y := x @ w) + x @ v, y),
    "a reshaped matrix is needed too": lambda x, w, v, b: (
        x @ w + x @ v + (y := x.flatten(0, 1) @ w).view(2, 6, 16),
        y,
    ),
    "the same twice": lambda x, w, v, b: (y := x @ w) + y + x @ v,
    "a broadcast term": lambda x, w, v, b: x @ w + x[0] @ v + x[:, :1] @ v,
    "terms of other shapes": lambda x, w, v, b: x[0] @ w + (v.T @ x[1].T).reshape(6, 16),
    "a transposed term": lambda x, w, v, b: x[0] @ w + (v.T @ x[1].T).T,
    "a term needs the other": lambda x, w, v, b: (y := x @ w) + (y[..., :8] @ v),
    "a term needs the sum": lambda x, w, v, b: (y := x @ w + x @ v) + y.tanh()[..., :8] @ v,
    "eleven terms": lambda x, w, v, b: sum((x + i) @ (w - i * v) / 50 for i in range(11)),
    "in float64": lambda x, w, v, b: (x @ w).double() + (x @ v).double(),
    "through integers": lambda x, w, v, b: (x @ w * 9).int().float() + x @ v,
    "no depth": lambda x, w, v, b: x @ w + x[..., :0] @ v[:0],
    "a factor of zero": lambda x, w, v, b: x @ w + 0 * (x @ v),
    "scaled and narrow": lambda x, w, v, b: ((x * 3) @ w[:, :2], (x * b[1]) @ v[:, :2]),
    "narrow and returned": lambda x, w, v, b: (x @ w[:, :2], x @ v[:, :3], x @ v[:, :2] @ w[:2]),
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_sums(name):
    def function(*operands):
        results = UNUSUAL[name](*operands)
        return *(results if isinstance(results, tuple) else [results]), *(it * 1 for it in operands)

    assert_same(function, tensors((2, 6, 8), (8, 16), (8, 16), (16,)))


def test_lengths_that_vary_compile_once():
    ours, notes = compiled(adapted_mlp, dynamic=True)
    _, *weights = mlp_operands()
    weights = [torch.nn.Parameter(it.detach(), it.requires_grad) for it in weights]
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in ((2, 70), (3, 11)):
            operands = [*tensors((*rows, 136)), *weights]
            torch.testing.assert_close(outcome(ours, operands), outcome(adapted_mlp, operands))
    assert any("a pair of sums" in it for it in notes)


@pytest.mark.parametrize("first_rows", [16, 64, 1024, 4096])
def test_the_length_at_compile_time_leaves_long_inputs_a_fast_tile(offline_planner, first_rows):
    import offline

    def blank(*shape):
        return torch.empty(shape, dtype=torch.bfloat16)

    def microseconds(program, tile):
        keywords = {"program": program, "terms": [blank(8192, 24), up], "tile": tile}
        ((plan, *_),) = ops._plans("cpu", False, blank(8192, 4096), [weight], **keywords)
        return plan["predicted_microseconds"]

    weight, up = blank(14336, 4096).T, blank(14336, 24).T
    trace = make_fx(lambda x, u, weight, up: x @ weight + u @ up, tracing_mode="symbolic")
    graph = trace(blank(first_rows, 4096), blank(first_rows, 24), weight, up).graph
    with offline.planning_for("H100", offline_planner):
        after_partition(graph)
        (call,) = graph.find_nodes(op="call_function", target=ops._fused_gemm.default)
        program, tile = call.args[2], call.kwargs.get("tile")
        assert microseconds(program, tile) < 1.1 * microseconds(program, None)
    assert (tile is not None) == (first_rows >= 1024)


def test_under_autocast_gradients_err_no_more_than_eager_s(device):
    operands = mlp_operands((4, 512), 512, 1024, device=device)
    signs = torch.randn_like(operands[0])  # Or a gradient's error would be a few random numbers.

    def signed(*operands):
        return adapted_mlp(*operands) * signs

    exact = outcome(signed, operands)
    function = torch.autocast(device.type, torch.bfloat16)(signed)
    ours, notes = compiled(function)
    errors = [[*map(relative_error, outcome(it, operands), exact)] for it in (ours, function)]
    assert any("sum of" in it for it in notes)
    ratios = [mine / eager for mine, eager in zip(*errors, strict=True)]
    assert max(ratios) <= 1.02, " ".join(f"{it:.2f}" for it in ratios)


@pytest.fixture
def _float8_pays_for_wide_layers(monkeypatch):
    def planned(*sizes):
        return float8.E4M3 if min(sizes[:3]) >= 128 else None

    monkeypatch.setattr(float8, "planned_float8", planned)


@pytest.mark.usefixtures("_float8_pays_for_wide_layers")
def test_under_a_checkpoint_backward_quantises_a_weight_once(device):
    def layer(x, weight):
        return checkpoint(lambda: x + F.linear(x, weight).sin(), use_reentrant=False)

    def quantized_shapes(function):
        with torch.profiler.profile(record_shapes=True) as profile:
            results = outcome(function, operands)
        events = [it for it in profile.events() if it.name == "tilegemm::_quantize"]
        return results, [it.input_shapes[0] for it in events]

    operands = tensors((128, 256), (256, 256), device=device, dtype=torch.bfloat16)
    ours, _ = compiled(layer, precision="float8")
    outcome(ours, operands)
    results, shapes = quantized_shapes(ours)
    assert shapes.count([256, 256]) == 2
    assert max(map(relative_error, results, outcome(layer, operands))) < 0.08


@pytest.mark.usefixtures("_float8_pays_for_wide_layers")
def test_in_float8_the_adapter_keeps_its_16_bits(device):
    options = {"device": device, "dtype": torch.bfloat16}
    rows, width = (256, 256) if device.type == "cpu" else (4096, 4096)
    x, (weight, down, up) = *tensors((rows, width), **options), adapter(width, width, 16, **options)
    ours, notes = compiled(adapted, precision="float8")
    operands = [x, torch.nn.Parameter(weight * 0, False), down, up]
    errors = map(relative_error, outcome(ours, operands), outcome(adapted, operands))
    assert max(errors) < 0.01
    assert any("float8" in it for it in notes) and any("sum of 2" in it for it in notes)
