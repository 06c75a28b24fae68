"""The back end's rewrites, against the same function in eager PyTorch."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from torch_tilegemm import enabled
from torch_tilegemm._compiler import backend
from torch_tilegemm._compiler.logits.lazy import LazyLogits

from .test_logits import COMPUTED, FUSED, WORDS, less_a_baseline

pytestmark = pytest.mark.usefixtures("compiler")


def compiled(function, inductor=False, dynamic=None, **options):
    """And the list of what was done to its graphs."""
    notes = []

    def compile_graph(module, inputs):
        ours, settings = backend.configured(None, options)
        compiler = backend.without_inductor
        if inductor or inputs[-1].is_cuda:
            compiler = lambda *args: backend.with_inductor(settings, *args)  # noqa: E731
        with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
            result = ours.compile(compiler, module, inputs)
        notes.extend(ours.notes)
        return result

    return torch.compile(function, backend=compile_graph, fullgraph=True, dynamic=dynamic), notes


def tensors(*shapes, device="cpu", dtype=torch.float32):
    drawn = (torch.randn(it, device=device) * it[-1] ** -0.5 for it in shapes)
    return [it.to(dtype).requires_grad_() for it in drawn]


def outcome(function, operands):
    results = function(*operands)
    results = results if isinstance(results, tuple) else (results,)
    trained = [it for it in operands if it.requires_grad]
    total = sum(
        (it.float() * torch.linspace(1, 2, it.numel(), device=it.device).view(it.shape)).sum()
        for it in results
    )
    return [*results, *torch.autograd.grad(total, trained)]


def assert_same(function, operands, **options):
    ours, notes = compiled(function, **options)
    torch.testing.assert_close(outcome(ours, operands), outcome(function, operands))
    return "\n".join(notes)


def gated(x, gate, up, down):
    return x + F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def mlp(activation):
    return lambda x, up, bias, down: F.linear(activation(F.linear(x, up, bias)), down)


GATED = (2, 5, 8), (16, 8), (16, 8), (8, 16)
MLP = (2, 5, 8), (16, 8), (16,), (8, 16)
INDUCTOR = [False, pytest.param(True, marks=pytest.mark.spawns)]


@pytest.mark.parametrize("inductor", INDUCTOR)
def test_a_gated_mlp_becomes_a_pair(inductor):
    notes = assert_same(gated, tensors(*GATED), inductor=inductor)
    assert "forward: a pair of products with sigmoid, mul" in notes
    assert "forward: a product with add" in notes and "backward: a product with sigmoid" in notes


@pytest.mark.parametrize("inductor", INDUCTOR)
def test_a_gated_mlp_keeps_two_matrices_and_stores_the_third_again(inductor):
    (ours, _), kept = compiled(gated, inductor), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        result = ours(*tensors(*GATED))
    assert [it.numel() for it in kept].count(2 * 5 * 16) == 2
    with torch.profiler.profile() as profile:
        result.backward(torch.ones_like(result))
    ran = {
        it.name
        for it in profile.events()
        if not it.cpu_parent or "tilegemm" not in it.cpu_parent.name
    }
    assert "tilegemm::_fused_gemm" in ran and not {"aten::mul", "aten::exp"} & ran


@pytest.mark.parametrize(
    ("activation", "row"),
    [
        (F.gelu, "normal_cdf"),
        (lambda x: F.gelu(x, approximate="tanh"), "sigmoid"),
        (F.relu, "relu"),
        (lambda x: F.relu(x).square(), "relu"),
        (lambda x: x * torch.sigmoid(1.702 * x), "sigmoid"),
    ],
)
def test_an_activation_moves_into_both_passes(activation, row):
    notes = assert_same(mlp(activation), tensors(*MLP)).splitlines()
    assert any(it.startswith("forward") and row in it for it in notes)
    assert any(it.startswith("backward") and it.endswith("column sums") for it in notes)


UNUSUAL = {
    "a norm follows": lambda x, w, b, v: F.layer_norm(x @ w.T + b, (16,)) @ v.T,
    "a later product is an input": lambda x, w, b, v: (y := (x @ w.T).sin()) * (y @ v.T @ w.T),
    "the twin feeds the other's input": lambda x, w, b, v: (
        (g := x @ w.T) * (g @ v.T @ w.T) * (x @ v)
    ),
    "per sample": lambda x, w, b, v: (x @ w.T * (x[:, :1] @ v)).tanh(),
    "per token": lambda x, w, b, v: (x @ w.T * x[..., :1]).tanh(),
    "broadcast wider": lambda x, w, b, v: (x @ w.T)[None] * b[:3, None, None, None],
    "transposed input": lambda x, w, b, v: x[0] @ w.T + (w @ x[1].T).T,
    "masked": lambda x, w, b, v: torch.where(x @ w.T > b, x @ v, 0.0),
    "many results": lambda x, w, b, v: tuple((x @ w.T * i).sin() for i in range(1, 7)),
    "no row for it": lambda x, w, b, v: (x @ w.T).exp().lgamma(),
    "scaled addmm": lambda x, w, b, v: torch.addmm(b, x[0], w.T, beta=2, alpha=3).relu(),
    "addmm of a matrix": lambda x, w, b, v: torch.addmm(x[1] @ v, x[0], w.T).relu(),
    "addmm of a strided matrix": lambda x, w, b, v: torch.addmm(w[:, :5].T, x[0], w.T).relu(),
    "float64 step": lambda x, w, b, v: ((x @ w.T).double() + 1e9 - 1e9).float(),
    "small values of erf": lambda x, w, b, v: (x @ w.T * 1e-6).erf() * 1e6,
    "integers": lambda x, w, b, v: (x @ w.T * 4).int() // 2 * b,
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_graphs(name):
    def function(*operands):
        results = UNUSUAL[name](*operands)
        return *(results if isinstance(results, tuple) else [results]), *(it * 1 for it in operands)

    assert_same(function, tensors(*MLP))


def test_work_that_a_norm_s_kernel_does_stays_there():
    assert "forward: a product with" not in assert_same(UNUSUAL["a norm follows"], tensors(*MLP))


@pytest.mark.parametrize("inductor", INDUCTOR)
def test_dynamic_shapes_compile_once(inductor):
    ours, notes = compiled(gated, inductor, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for shape in ((2, 5, 8), (3, 7, 8)):
            operands = tensors(shape, *GATED[1:])
            torch.testing.assert_close(outcome(ours, operands), outcome(gated, operands))
    assert any("a pair of products" in it for it in notes)


@pytest.mark.parametrize(("function", "shapes"), [(gated, GATED), (mlp(F.gelu), MLP)])
def test_under_autocast_it_errs_no_more_than_stock(function, shapes, device):
    scale = 8 if device.type == "cpu" else 128
    operands = tensors(*([scale * size for size in it] for it in shapes), device=device)
    narrow = torch.autocast(device.type, torch.bfloat16)(function)
    ours, notes = compiled(narrow)
    exact = outcome(function, operands)
    for found, stock, wanted in zip(
        outcome(ours, operands), outcome(narrow, operands), exact, strict=True
    ):
        assert (
            found.dtype == stock.dtype and (found - wanted).norm() < 1.1 * (stock - wanted).norm()
        )
    assert "backward: a product stores float32 itself" in notes or device.type == "cuda"
    assert any(it.startswith("forward: a p") and " with " in it for it in notes)


def test_two_casts_of_one_product_stay_two_tensors():
    def function(x, weight):
        y = x @ weight
        return y.float(), y.float()

    x, weight = (torch.randint(-3, 4, (8, 8)).bfloat16() for _ in range(2))
    first, second = compiled(function)[0](x, weight)
    torch.testing.assert_close((first, second), function(x, weight))
    assert first.data_ptr() != second.data_ptr()


def test_batch_invariance_compiles_again_and_leaves_the_products_to_routing():
    (ours, notes), operands = compiled(gated), tensors(*GATED)
    ours(*operands)
    with enabled(batch_invariant=True), torch.profiler.profile() as profile:
        ours(*operands)
    assert notes and not any("tilegemm" in it.name for it in profile.events())


@pytest.mark.parametrize("name", [*FUSED, "words cut", "negative scale", "changed in place"])
def test_the_loss(name):
    def function(x, weight, bias, target):
        return (FUSED | COMPUTED)[name](F.linear(x, weight, bias), target)

    operands = [*tensors((2, 5, 8), (WORDS, 8), (WORDS,)), torch.randint(WORDS, (2, 5))]
    assert ("linear_cross_entropy" in assert_same(function, operands)) == (name in FUSED)


@pytest.mark.parametrize("cut", ["layer", "scale", "view"])
def test_the_loss_passes_no_gradient_through_no_grad(cut):
    def function(x, weight, bias, target):
        return less_a_baseline(lambda: F.linear(x, weight, bias), target, cut)

    operands = [*tensors((2, 5, 8), (WORDS, 8), (WORDS,)), torch.randint(WORDS, (2, 5))]
    assert "linear_cross_entropy" in assert_same(function, operands)


def test_returned_logits_pass_no_gradient_through_no_grad():
    def function(x, weight, target):
        logits = F.linear(x, weight)
        with torch.no_grad():
            shifted = logits[1:]
        return F.cross_entropy(logits, target), shifted * 2

    operands = [*tensors((5, 8), (WORDS, 8)), torch.randint(WORDS, (5,))]
    assert "linear_cross_entropy" in assert_same(function, operands)


@pytest.mark.parametrize("dynamic", [False, True])
def test_logits_that_are_returned_too_are_lazy(dynamic):
    def function(x, weight, target):
        logits = torch.tanh(F.linear(x * 2, weight) / 3) * 3
        flat = logits.view(x.shape[0] * x.shape[1], -1)
        return F.cross_entropy(flat, target.flatten()), logits, flat

    operands = [*tensors((2, 5, 8), (WORDS, 8)), torch.randint(WORDS, (2, 5))]
    assert "linear_cross_entropy" in assert_same(function, operands, dynamic=dynamic)
    assert type(compiled(function)[0](*operands)[1]) is LazyLogits
    assert type(compiled(function, keep_logits=True)[0](*operands)[1]) is torch.Tensor


def test_float8_spares_routers_and_the_output_layer():
    def function(x, gate, up, down, router, head):
        x = gated(x, gate, up, down)
        x = x + F.linear(F.linear(x, up), down)
        return F.linear(x * F.linear(x, router).softmax(-1).topk(1).values, head)

    ours, _ = compiled(function, precision="float8")
    graphs = []
    real = backend.without_inductor
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "without_inductor", lambda m, x: graphs.append(m.code) or real(m, x))
        operands = tensors(*GATED, (4, 8), (WORDS, 8))
        torch.testing.assert_close(outcome(ours, operands), outcome(function, operands))
    counts = [graphs[0].count(it) for it in ("_float8_mlp.", "_float8_linear.", "_nn.linear(")]
    assert counts == [1, 2, 2]


@pytest.mark.spawns
def test_a_cached_graph_keeps_its_notes_and_other_compilations_are_stock():
    operands = tensors(*GATED)
    first = assert_same(gated, operands, inductor=True)
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    assert assert_same(gated, operands, inductor=True) == first
    assert torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"] == 1
    stock = torch.compile(gated)
    stock(*operands)
    with torch.profiler.profile() as profile:
        stock(*operands)
    assert not any("tilegemm" in it.name for it in profile.events())


@pytest.mark.spawns
def test_it_is_found_by_name():
    code = """
import sys, torch
torch._inductor.config.cpp.vec_isa_ok = False
f = lambda a, b: (a @ b).relu()
a, b = torch.randn(2, 8, 8)
assert "torch_tilegemm" not in sys.modules
compiled = torch.compile(f, backend="tilegemm", mode="max-autotune-no-cudagraphs")
torch.testing.assert_close(compiled(a, b), f(a, b))
assert "tilegemm: forward: a product with relu" in torch._dynamo.utils.counters["inductor"]
"""
    subprocess.run(
        [
            sys.executable,
            "-c",
            code.replace("import sys, torch", "import sys, torch._inductor.config"),
        ],
        check=True,
    )


def test_an_unknown_option_is_named():
    with pytest.raises(ValueError, match="precision is 'int4'"):
        backend.configured(None, {"precision": "int4"})
    with pytest.raises(RuntimeError, match="precison"):
        backend.configured(None, {"precison": "float8"})
