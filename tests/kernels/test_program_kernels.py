"""Generated programs in every kernel: on the card, in the emulator, and through both compilers.

The data are small integers, so sums are exact and a single misplaced element shows.
"""

import multiprocessing
import os
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import torch_tilegemm
from tests import emulator
from tests.support.data import assert_same, integers
from torch_tilegemm import _spec, reference
from torch_tilegemm._build import BuildError, Kernels, toolchain
from torch_tilegemm._build.driver import find_notes
from torch_tilegemm._ops import call
from torch_tilegemm._program import compile as programs
from torch_tilegemm._program import emit, rtc
from torch_tilegemm._program.graph import Graph, Node, Result, parse
from torch_tilegemm._program.table import OPERATIONS
from torch_tilegemm._program.variant import Variant

pytestmark = pytest.mark.spawns

ROCM = Path(__file__).parents[2] / "build" / "rocm" / "conda"


def terms(y, by_column, by_row, full, uniform, number):
    h = y * by_column + by_row + full * uniform + number
    return h, h.relu(), h.sum(-1), h.amax(-2, keepdim=True)


def pair(first, second, full):
    h = first - 2 * second + full
    return h, h > 0, (h / 64).logsumexp(-1), h.mean(-2)


def labels(y, label, column, mask):
    picked = torch.where(label == column, y, 0)
    return y.masked_fill(mask, -3), label - column + (y > 0), y.amin(-1), picked.sum(-2)


class Case(NamedTuple):
    program: object
    layout: str
    is_ragged: bool = False
    is_grouped: bool = False
    batch: tuple = ()

    def __str__(self):
        traits = ["ragged"] * self.is_ragged + ["grouped"] * self.is_grouped
        return "-".join([self.program.__name__, self.layout, *traits, *map(str, self.batch)])


CASES = [
    Case(terms, "nt"),
    Case(terms, "nn", is_ragged=True, batch=(2,)),
    Case(pair, "nn", is_grouped=True),
    Case(pair, "tt", is_ragged=True),
    Case(labels, "nt", is_ragged=True, is_grouped=True),
    Case(labels, "tn"),
]


def check(case, tile, device, blocks):
    """On a product of a little over `blocks` tiles each way."""
    m, n = (blocks * max(extent, 16) + 24 for extent in (tile.block_m, tile.block_n))
    m, n, k = (extent + 3 * case.is_ragged for extent in (m, n, 2 * tile.block_k + 16))
    generator = torch.Generator().manual_seed(0)

    def draw(*shape, dtype=tile.dtypes[-1], order="n", high=3):
        stored = shape if order == "n" else (*shape[:-2], shape[-1], shape[-2])
        values = torch.randint(-2, high, stored, generator=generator).to(device).to(dtype)
        return values if order == "n" else values.mT

    groups = (4,) if case.is_grouped else ()
    a = draw(*case.batch, m, k, order=case.layout[0])
    b = [draw(*groups, k, n, order=case.layout[1]) for _ in range(2)]
    by_column = (*groups, 1, n)
    # Either is too large for float32 to tell from its neighbours.
    label_type, first_label = (torch.int64, 2**40) if case.is_ragged else (torch.int32, 2**30)
    inputs, out_dtype = {
        terms: (
            [
                *(draw(*by_column, dtype=torch.float16), draw(m, 1, dtype=torch.float32)),
                *(draw(*case.batch, m, n, dtype=torch.bfloat16), draw(dtype=torch.float32), 3.0),
            ],
            (torch.bfloat16, torch.float32, torch.float32, torch.float16),
        ),
        pair: ([draw(m, n, dtype=torch.float32)], (torch.float16, None, None, None)),
        labels: (
            [
                draw(m, 1, dtype=label_type, high=n) + first_label,
                (torch.arange(n, dtype=label_type, device=device) + first_label).expand(by_column),
                draw(m, n, dtype=torch.int8, order="t") > 0,
            ],
            (torch.float64, None, None, None),
        ),
    }[case.program]
    arguments = a, b if case.program is pair else b[0], case.program, *inputs
    options = {"out_dtype": out_dtype, "tile": tile.name}
    if "tf32" in tile.name:
        options["precision"] = "tf32"
    if case.is_grouped:  # One group is empty, and some rows are in none.
        options["offsets"] = torch.tensor([5, 5, m // 2 + 1, m - 19], device=device)
    try:
        found = torch_tilegemm.fused_gemm(*arguments, **options)
    except RuntimeError as error:
        if "can't run these groups" in str(error):
            return
        raise
    for result, wanted in zip(found, reference.fused_gemm(*arguments, **options), strict=True):
        is_exact = case.program is not pair or result.shape[-2:] == (m, n)
        tolerance = 0 if is_exact else 2e-6
        torch.testing.assert_close(result, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)


def real_tiles(device):
    return [tile for tile in torch_tilegemm.tiles(device) if not tile.dtypes[0].is_complex]


def emulated_cases():
    """CI gives each family a different few of the cases."""
    firsts = {}
    for architecture in "sm_90", "gfx942", "gfx1100":
        for tile in emulator.select(architecture).tiles:
            if not tile.types[0].startswith("complex") and not tile.decoders:
                firsts.setdefault(tile.family, (architecture, tile.name))
    for index, (architecture, name) in enumerate(firsts.values()):
        for place, case in enumerate(CASES):
            marks = [] if (index + place) % 2 == 0 else pytest.mark.release
            yield pytest.param(architecture, name, case, id=f"{name}-{case}", marks=marks)


@pytest.mark.filterwarnings("error:.*unfused")
@pytest.mark.parametrize(("architecture", "name", "case"), list(emulated_cases()))
def test_emulated_tile(architecture, name, case):
    with emulator.attached(architecture, [name]):
        check(case, *real_tiles("cpu"), "cpu", blocks=1)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:.*unfused")
@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("tile", real_tiles(None) or [None], ids=lambda tile: tile and tile.name)
def test_gpu_tile(tile, case):
    check(case, tile, "cuda", blocks=17)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:.*unfused")
@pytest.mark.parametrize("wide_first", [False, True])
@pytest.mark.parametrize("name", ["wgmma_128x256", "wgmma_pingpong_128x128", "wgmma_64x64"])
def test_inputs_of_two_widths_share_the_slabs(name, wide_first):
    if name not in [it.name for it in torch_tilegemm.tiles("cuda")]:
        pytest.skip("needs Hopper")
    m, n, k = 2200, 4264, 72
    a, b, narrow = (integers(it, "cuda", torch.bfloat16) for it in [(m, k), (k, n), (m, n)])
    inputs = [narrow, 1000 * integers((m, n), "cuda", torch.float32)][:: -1 if wide_first else 1]
    arguments = a, b, lambda y, first, second: y + first - 2 * second, *inputs
    options = {"out_dtype": torch.float32, "tile": name}
    assert_same(*(it.fused_gemm(*arguments, **options) for it in (torch_tilegemm, reference)))


@pytest.mark.filterwarnings("error:.*unfused")
@pytest.mark.parametrize("splits", [2, 4, 5])
@pytest.mark.parametrize("n", [40, 43])
def test_a_program_gets_all_the_splits_of_both_products(kernel_device, splits, n):
    device = kernel_device
    a = integers((35, 64 * splits), device, torch.bfloat16)
    b = tuple(integers((64 * splits, n), device, torch.bfloat16) for _ in range(2))
    arguments = a, b, lambda first, second: (first - 2 * second, first.amax(-1))
    options = {"out_dtype": torch.float32, "tile": f"mma_64x64/split={splits}"}
    assert_same(*(it.fused_gemm(*arguments, **options) for it in (torch_tilegemm, reference)))


# The compilers.


def graph_of_every_operation(products, arithmetic="float32"):
    """Each row of the table, on a float and on an integer where it takes one."""
    nodes = [Node("product", arithmetic, (), index) for index in range(products)]
    nodes += [Node("tensor", dtype, (), index) for index, dtype in enumerate([arithmetic, "int64"])]
    nodes.append(Node("gt", "bool", (0, products)))
    latest = {arithmetic: products - 1, "int64": products + 1}
    for row in OPERATIONS.values():
        for dtype in latest.keys() & row.types.keys():
            arguments = (latest[dtype], *[products + (dtype == "int64")] * (row.arity - 1))
            if row.name == "where":
                arguments = (products + 2, *arguments[:2])
            nodes.append(Node(row.name, "bool" if row.tests else dtype, arguments))
            if row.tests:
                nodes.append(Node("cast", dtype, (len(nodes) - 1,)))
            latest[dtype] = len(nodes) - 1
    value, integer = latest.values()
    results = Result(value, "bfloat16"), Result(integer, "int32")
    reductions = Result(value, arithmetic, "logsumexp", -1), Result(value, arithmetic, "sum", -2)
    return Graph(arithmetic, products, 2, 0, tuple(nodes), (*results, *reductions))


SLOTS = "in float16:PerColumn int64:PerRow out bfloat16:Aligned int32:Any float32:Any float32:Any"
GATED = Graph(
    *("float32", 2, 0, 0),
    nodes=(
        *(Node("product", "float32", (), index) for index in range(2)),
        Node("silu", "float32", (0,)),
        Node("mul", "float32", (2, 1)),
    ),
    results=(Result(3, "bfloat16"),),
)


def compile_for(graph, text, monkeypatch):
    variant, spec = Variant.parse(text), _spec.load()
    architecture = spec.architectures[variant.architecture]
    if architecture.vendor == "hip" and ROCM.exists():
        monkeypatch.setenv("ROCM_HOME", str(ROCM))
    if toolchain.runtime_compiler_library(architecture.vendor) is None:
        pytest.skip("needs the run-time compiler")
    source = emit.kernel_source(graph, variant, spec)
    compiled = rtc.compile_source(source.text, architecture.vendor, architecture.target)
    assert compiled.code.startswith(b"\x7fELF")
    assert b"tilegemm_program" in compiled.code
    return compiled


def sampled_tiles():
    for architecture in "sm_80", "sm_90", "gfx942", "gfx1100":
        firsts = {}
        for tile in _spec.load().select([architecture]).tiles:
            if tile.fused_products:
                firsts.setdefault(tile.family, tile)
        yield from (
            pytest.param(architecture, t, id=f"{architecture}-{t.name}") for t in firsts.values()
        )


@pytest.mark.parametrize(("architecture", "tile"), list(sampled_tiles()))
def test_each_family_compiles(architecture, tile, monkeypatch):
    graph = graph_of_every_operation(tile.fused_products)
    operand = f"{tile.types[0]}:K"
    compile_for(
        graph, f"{architecture} {tile.name} grouped alone {operand} {operand} {SLOTS}", monkeypatch
    )


@pytest.mark.parametrize(
    "start",
    [
        "sm_90 wgmma_128x256",
        "sm_90 wgmma_4bit_256x128",
        "sm_80 mma_128x128",
        "gfx942 mfma_256x256",
        "gfx1100 wmma11_64x64",
    ],
)
def test_a_pair_of_sums_compiles_without_spills(start, monkeypatch):
    variant = f"{start} dense bfloat16 bfloat16:K bfloat16:K in out bfloat16:Aligned"
    assert find_notes(compile_for(GATED, variant, monkeypatch).log, start, True) == []


@pytest.mark.parametrize("architecture", ["sm_90", "gfx942"])
def test_float64_compiles(architecture, monkeypatch):
    graph = graph_of_every_operation(1, "float64")
    compile_for(
        graph, f"{architecture} epilogue dense alone float64:K float64:K {SLOTS}", monkeypatch
    )


@pytest.mark.parametrize(("inputs", "stages"), [(0, 4), (1, 4), (2, 3), (3, 3)])
def test_the_largest_tile_gives_up_a_stage_only_to_stage_its_inputs(inputs, stages):
    tile, _, staged = _spec.load().tile("wgmma_f8_256x128").with_room_for(0, inputs, 3)
    assert (tile.stages, staged) == (stages, inputs)


@pytest.mark.parametrize("inputs", range(5))
def test_decoders_still_share_the_stages_evenly(inputs):
    for tile in (it for it in _spec.load().tiles if it.family == "wgmma" and it.decoders):
        assert tile.with_room_for(2, inputs, 4)[0].stages % tile.decoders == 0


def test_a_gated_pair_neither_spills_nor_serialises_the_largest_tile(monkeypatch):
    variant = "sm_90 wgmma_128x256 dense alone bfloat16:K bfloat16:K in out bfloat16:Aligned"
    log = compile_for(GATED, variant, monkeypatch).log
    assert "spill stores" in log
    assert find_notes(log, "the pair", must_not_spill=True) == []


# The cache.

STORED_SUMS = "sm_90 epilogue dense alone float32:K float32:K in out bfloat16:Aligned"


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    """An empty cache, and the list of the sources that are then compiled."""
    if toolchain.runtime_compiler_library("cuda") is None:
        pytest.skip("needs the run-time compiler")
    monkeypatch.setenv("TILEGEMM_CACHE", str(tmp_path))
    monkeypatch.setattr(programs, "_checked_recipe", lambda name: Kernels((name,)))
    sources, compile_source = [], rtc.compile_source
    monkeypatch.setattr(
        rtc, "compile_source", lambda *it: sources.append(it[0]) or compile_source(*it)
    )
    return sources


def fetch(text=STORED_SUMS):
    return programs.cached_image(GATED, Variant.parse(text))


def test_each_variant_is_compiled_once(compilations):
    assert fetch() == fetch() != fetch(STORED_SUMS.replace("bfloat16", "float16"))
    assert len(compilations) == 2


DAMAGES = {
    "empty": lambda content: b"",
    "cut": lambda content: content[:-1],
    "flipped": lambda content: content[:-9] + bytes([content[-9] ^ 1]) + content[-8:],
    "other size": lambda content: content.replace(b'"shared_bytes": ', b'"shared_bytes": 1'),
    "other format": lambda content: content.replace(b'"format": 1', b'"format": 2'),
    "no object": lambda content: b"[]\n" + content,
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_entry_is_rebuilt(damage, compilations, tmp_path):
    image = fetch()
    (entry,) = tmp_path.glob("programs/*")
    entry.write_bytes(DAMAGES[damage](entry.read_bytes()))
    assert fetch() == fetch() == image
    assert len(compilations) == 2


def test_a_cache_that_cannot_be_written_costs_only_time(compilations, tmp_path):
    (tmp_path / "programs").write_text("Unlike a missing permission, this stops root too.")
    assert fetch() == fetch()
    assert len(compilations) == 2


def test_eight_ranks_share_an_empty_cache(compilations, tmp_path):
    ranks = [multiprocessing.get_context("fork").Process(target=fetch) for _ in range(8)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] == [0] * 8
    assert len(os.listdir(tmp_path / "programs")) == 1
    assert fetch().code
    assert not compilations


def test_without_a_compiler_programs_run_unfused_and_warn_once(monkeypatch):
    def refuse(graph, variant):
        raise BuildError("there is no compiler")

    monkeypatch.setitem(programs.COMPILERS, "cpu", refuse)
    monkeypatch.setattr(programs, "_warned", False)
    a, b = torch.randint(-2, 3, (2, 24, 24)).bfloat16()
    with emulator.attached("sm_90", ["mma_64x64"]), pytest.warns(match="unfused") as caught:
        found = [torch_tilegemm.fused_gemm(a, b, f) for f in (lambda y: y - 71, lambda y: y * 73)]
    assert len(caught) == 1
    exact = a.float() @ b.float()
    assert [x.tolist() for x in found] == [x.bfloat16().tolist() for x in (exact - 71, exact * 73)]


def test_a_float32_input_is_staged_without_spills(monkeypatch):
    a, b = torch.empty(2, 8, 8, dtype=torch.bfloat16)
    graph = parse(call.lower(a, b, torch.add, [a.float()]).program.text)
    slots = "in float32:Aligned out float32:Aligned"
    variant = f"sm_90 wgmma_pingpong_128x128 dense alone bfloat16:K bfloat16:K {slots}"
    source = emit.kernel_source(graph, Variant.parse(variant), _spec.load())
    assert "kWideMatrices = 1;" in source.text
    assert find_notes(compile_for(graph, variant, monkeypatch).log, "the sum", True) == []


def test_a_column_sum_stays_in_registers(monkeypatch):
    a, b = torch.empty(2, 8, 8, dtype=torch.bfloat16)
    graph = parse(call.lower(a, b, lambda y: (y, y.sum(-2)), []).program.text)
    outputs = "bfloat16:Aligned float32:Aligned"
    variant = f"sm_90 wgmma_128x256 dense alone bfloat16:K bfloat16:MN in out {outputs}"
    assert " 0 bytes stack frame" in compile_for(graph, variant, monkeypatch).log
