"""Fake tensors, torch.compile, compiled autograd and torch.export."""

import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import run_and_get_code

from tests.support.data import assert_same, integers, normal
from torch_tilegemm import fused_gemm, gemm, gemm_, grouped_gemm
from torch_tilegemm.nn import FusedLinear, Linear

ops = torch.ops.tilegemm
pytestmark = pytest.mark.usefixtures("compiler")


def opcheck_samples(device):
    def trained(*shape, dtype=torch.float32):
        return integers(shape, device, dtype, requires_grad=True)

    def plain(*shape, dtype=torch.float32):
        return integers(shape, device, dtype)

    offsets = torch.tensor([1, 4], device=device)
    fused = (trained(2, 3, 5), trained(5, 4), trained(3, 1), 2, -0.5, trained(4), plain(3, 1))
    complex_operands = (trained(5, dtype=torch.cfloat), trained(2, 5, 3, dtype=torch.cfloat))
    return {
        "fused": (ops.gemm, fused, {"activation": "gelu", "b_transform": "tanh"}),
        "complex": (ops.gemm, complex_operands, {"alpha": 1j}),
        "int8": (ops.gemm, (plain(3, 5, dtype=torch.int8), plain(5, dtype=torch.int8)), {}),
        "empty": (ops.gemm, (trained(3, 0), trained(0, 2)), {}),
        "in place": (ops.gemm_, (plain(4, 3).t(), plain(3, 5), plain(5, 4), 2), {}),
        "rows": (
            ops.grouped_gemm,
            (trained(5, 3), trained(2, 3, 4), offsets, trained(2, 4)),
            {"activation": "silu"},
        ),
        "depth": (ops.grouped_gemm, (trained(3, 5), trained(5, 4), offsets), {}),
    }


@pytest.mark.parametrize("name", opcheck_samples("meta"))
def test_opcheck(device, name):
    op, args, kwargs = opcheck_samples(device)[name]
    assert set(torch.library.opcheck(op.default, args, kwargs).values()) == {"SUCCESS"}


def mlp(device, dtype=torch.float32):
    layers = FusedLinear(8, 16, activation="gelu"), Linear(16, 4)
    return torch.nn.Sequential(*layers).to(device, dtype)


def outputs_and_gradients(function, model, x):
    result = function(x)
    return result, torch.autograd.grad(result.square().sum(), list(model.parameters()))


def test_one_graph_serves_every_shape(device):
    model, counter = mlp(device), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    for shape in ((2, 3, 8), (5, 7, 8), (11, 2, 8)):
        x = normal(shape, device, torch.float32)
        torch.testing.assert_close(
            outputs_and_gradients(compiled, model, x), outputs_and_gradients(model, model, x)
        )
    assert counter.frame_count == 1


def test_a_scale_changes_without_recompiling(device):
    counter, a = CompileCounterWithBackend("aot_eager"), integers((3, 3), device)
    compiled = torch.compile(lambda s: gemm(a, a, a_scale=s), fullgraph=True, backend=counter)
    for value in (2.0, -3.0, 0.5):
        assert_same(compiled(torch.tensor(value, device=device)), value * a @ a)
    assert counter.frame_count == 1


def test_a_row_count_that_depends_on_data(device):
    def routed(x, weight):
        return gemm(x[x[:, 0] > 0], weight, activation="relu").sum(0)

    x, weight = integers((9, 4), device), integers((4, 3), device, requires_grad=True)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        result = torch.compile(routed, fullgraph=True, backend="aot_eager")(x, weight)
    gradients = [torch.autograd.grad(r.sum(), weight) for r in (result, routed(x, weight))]
    assert_same(*gradients)


@pytest.mark.spawns
def test_inductor_under_autocast(device):
    model, x = mlp(device), normal((2, 3, 8), device, torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        compiled = outputs_and_gradients(torch.compile(model, fullgraph=True), model, x)
        eager = outputs_and_gradients(model, model, x)
    assert_same(compiled[0], eager[0])
    torch.testing.assert_close(compiled[1], eager[1], rtol=2**-6, atol=2**-6)


@pytest.mark.spawns
def test_inductor_checks_the_results_of_other_ops_but_not_ours(device):
    def layers(x):
        return torch.histc(fused_gemm(gemm(x, x), x, torch.relu))

    x = integers((8, 8), device)
    result, (code,) = run_and_get_code(torch.compile(layers, fullgraph=True), x)
    assert_same(result, layers(x))
    checks = [it for it in code.splitlines() if "assert_size_stride(buf" in it]
    assert len(checks) == 1 and "histc" in checks[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_inductor_writes_in_place(device, dtype):
    def update(c, a):
        gemm_(c[1:], a, a.mH, alpha=2)

    c, a = integers((4, 3), device, dtype), integers((3, 5), device, dtype)
    expected = torch.cat([c[:1], c[1:] + 2 * a @ a.mH])
    torch.compile(update, fullgraph=True)(c, a)
    assert_same(c, expected)


def test_compile_of_func_transformations(device):
    def per_sample(weight, x):
        loss = torch.func.grad(lambda w, row: gemm(row, w, activation="tanh").sum())
        return torch.vmap(loss, (None, 0))(weight, x)

    inputs = normal((4, 3), device), normal((5, 4), device)
    compiled = torch.compile(per_sample, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*inputs), per_sample(*inputs))


def test_compiled_autograd(device):
    def loss(a, b, c, bias):
        hidden = gemm(a, b[0], c, 2, 0.5, bias[0], activation="gelu", c_transform="square")
        offsets = torch.tensor([1, 3], device=device)
        return grouped_gemm(hidden.flatten(0, 1), b, offsets, bias, activation="relu").sum()

    counter = CompileCounterWithBackend("aot_eager")
    compiler = torch.compile(fullgraph=True, backend=counter)
    compilations = []
    for rows in (3, 5, 6):
        shapes = (2, rows, 4), (2, 4, 4), (rows, 1), (2, 4)
        inputs = [normal(shape, device, requires_grad=True) for shape in shapes]
        with torch._dynamo.compiled_autograd._enable(compiler):
            loss(*inputs).backward()
        expected = torch.autograd.grad(loss(*inputs), inputs)
        torch.testing.assert_close(tuple(x.grad for x in inputs), expected)
        compilations.append(counter.frame_count)
    assert 0 < compilations[1] == compilations[2]  # The second shape made the sizes dynamic.


def test_export_keeps_the_op_and_a_dynamic_batch(device):
    model = mlp(device)
    example = (normal((3, 8), device, torch.float32),)
    program = torch.export.export(model, example, dynamic_shapes=[{0: torch.export.Dim("batch")}])
    file = io.BytesIO()
    torch.export.save(program.run_decompositions(), file)
    file.seek(0)
    loaded = torch.export.load(file)
    assert [node.target for node in loaded.graph.nodes].count(ops.gemm.default) == 2
    x = normal((7, 8), device, torch.float32)
    assert_same(loaded.module()(x), model(x))


@pytest.mark.gpu
def test_reduce_overhead_replays_cuda_graphs():
    from torch._dynamo.utils import counters

    counters.clear()
    model = mlp("cuda")
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        x = normal((6, 8), "cuda", torch.float32)
        torch.testing.assert_close(
            outputs_and_gradients(compiled, model, x), outputs_and_gradients(model, model, x)
        )
    assert counters["inductor"]["cudagraph_skips"] == 0
