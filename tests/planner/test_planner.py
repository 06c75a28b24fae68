"""The planner and its cost model, as on an H100 but with no GPU. Operands are never touched."""

import offline
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torch_tilegemm import QuantizedWeight, explain, gemm
from torch_tilegemm._blocks import gating
from torch_tilegemm._ops import call
from torch_tilegemm._ops.plans import candidates
from torch_tilegemm._program import compile as programs

EXTENTS = st.floats(0, 15).map(lambda exponent: round(2**exponent))


@pytest.fixture(scope="module", autouse=True)
def _h100(offline_planner):
    with offline.planning_for("H100", offline_planner):
        yield


def operands(m, n, k, dtype=torch.bfloat16, layout="nt"):
    def blank(rows, columns, letter):
        matrix = torch.empty(rows, columns, dtype=dtype)
        return matrix if letter == "n" else matrix.view(columns, rows).T

    return blank(m, k, layout[0]), blank(k, n, layout[1])


@settings(max_examples=60)
@given(EXTENTS, EXTENTS, EXTENTS, st.sampled_from(["nn", "nt", "tn", "tt"]))
def test_aligned_16_bit_operands_are_never_copied(m, n, k, layout):
    for plan in candidates(*operands(*(8 * -(-x // 8) for x in (m, n, k)), layout=layout)):
        assert not plan.copies_a and not plan.copies_b and plan.scratch_bytes <= 64e6, plan


@settings(max_examples=60)
@given(EXTENTS, EXTENTS, EXTENTS, st.sampled_from([torch.float16, torch.float32, torch.int8]))
def test_any_call_has_plans_that_are_bounded_ranked_and_can_be_forced(m, n, k, dtype):
    a, b = operands(m, n, k, dtype, "nn")
    plans = candidates(a, b)
    times = [plan.predicted_microseconds for plan in plans]
    assert times[1:] == sorted(times[1:]) and 0 < times[0] <= 1.2 * min(times)
    assert max(plan.scratch_bytes for plan in plans) <= 512e6
    assert explain(a, b) == plans[0]
    for plan in plans[::17]:
        assert explain(a, b, tile=plan.plan) == plan


def test_a_large_product_takes_a_large_tile_and_one_pass():
    plan = explain(*operands(8192, 8192, 8192))
    assert plan.tile.startswith("wgmma") and (plan.split_k, plan.scratch_bytes) == (1, 0)
    assert 1200 < plan.predicted_microseconds < 1800  # 1.1 PFLOP at 600 to 900 TFLOP/s.


def test_a_small_result_of_a_long_sum_is_split():
    assert explain(*operands(64, 64, 1 << 20, layout="tn")).split_k > 32


def test_large_unaligned_operands_are_packed_for_tensor_cores():
    plan = explain(*operands(4095, 4095, 4095))
    assert plan.tile.startswith("wgmma") and plan.copies_a and plan.copies_b


def test_small_unaligned_products_are_read_where_they_lie():
    plan = explain(*operands(333, 777, 21))
    assert plan.tile.startswith("unaligned") and plan.scratch_bytes == 0


def test_narrow_products_with_even_rows_are_loaded_in_pairs():
    plan = explain(*operands(24, 7420, 622, layout="nn"))
    assert plan.tile.startswith("paired") and not plan.copies_a and not plan.copies_b


def test_only_one_wave_of_blocks_is_placed():
    def any_placed(*sizes):
        plans = candidates(*operands(*sizes), tile="wgmma_128x64")
        return any(plan.plan.endswith("/placed") for plan in plans)

    assert any_placed(1024, 1024, 8192) and not any_placed(4096, 4096, 8192)


def test_tiny_matrices_in_bulk_take_the_small_family():
    a = torch.empty(1_000_000, 3, 3)
    assert explain(a, a).tile.startswith("small")


@pytest.mark.parametrize(
    ("precision", "word"), [(None, "split"), ("split", "split"), ("tf32", "tf32"), ("ieee", "fma")]
)
def test_precision_chooses_the_instruction(precision, word):
    assert word in explain(*operands(4096, 4096, 4096, torch.float32), precision=precision).tile


@pytest.mark.parametrize(
    ("dtype", "word"), [(torch.complex64, "wgmma_split"), (torch.complex128, "mma_f64")]
)
def test_large_complex_products_take_tensor_cores(dtype, word):
    plan = explain(*operands(4096, 4096, 4096, dtype))
    assert plan.tile.startswith(word) and plan.scratch_bytes <= 512e6


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_gram_matrix_takes_about_half_the_time(dtype):
    a, b = operands(8192, 8192, 4096, dtype)
    gram, plain = explain(a, a.T), explain(a, b)
    assert gram.predicted_microseconds < 0.65 * plain.predicted_microseconds
    assert gram.key == plain.key
    assert explain(a, a.T, batch_invariant=True) == explain(a, b, batch_invariant=True)


def test_a_covariance_too_large_to_pack_is_cut_along_k():
    samples = torch.empty(50_000, 2048)
    plan = explain(samples.T, samples)
    # Cutting the result takes four slices, and packs each half of the operand twice.
    assert 1 < plan.slices < 4 and plan.split_k > plan.slices and plan.scratch_bytes <= 512e6


@pytest.mark.parametrize(
    ("sizes", "pays"),
    [
        ((8192, 14336, 4096), True),
        ((16, 14336, 4096), False),
        ((4096, 5248, 1152), False),
        ((1205, 6259, 2105), False),
        ((12197, 9326, 7112), True),
        ((1024, 1024, 1024), False),
    ],
)
def test_float8_is_chosen_only_where_it_pays(sizes, pays):
    plan, usual = explain(*operands(*sizes), precision="float8"), explain(*operands(*sizes))
    assert plan.quantizes == pays and plan.key != usual.key
    assert plan.predicted_microseconds <= usual.predicted_microseconds * (0.9 if pays else 1)


def test_a_small_gain_of_float8_is_predicted_as_measured():
    a, b = operands(4096, 4096, 4096)
    plan, handicap = explain(a, b, precision="float8"), 1.08
    assert plan.quantizes
    assert plan.predicted_microseconds / handicap == pytest.approx(164, rel=0.08)
    at_the_power_limit = 199
    assert explain(a, b).predicted_microseconds == pytest.approx(at_the_power_limit, rel=0.08)


@pytest.mark.parametrize(("n", "pays"), [(4096, True), (512, False)])
def test_under_batch_invariance_that_choice_ignores_the_rows(n, pays):
    for m in (1, 300, 16384):
        plans = candidates(*operands(m, n, 4096), precision="float8", batch_invariant=True)
        assert {(plan.quantizes, plan.swapped and pays) for plan in plans} == {(pays, False)}


@pytest.mark.parametrize(
    ("count", "quantized", "three_consumers"), [(2, True, True), (3, True, False), (3, False, True)]
)
def test_three_quantised_results_avoid_three_consumers(
    count, quantized, three_consumers, monkeypatch
):
    class ChosenError(Exception):
        pass

    def report(_, variant):
        raise ChosenError(variant.tile)

    # The plan of a quantising call shows only in the kernel that it asks for.
    monkeypatch.setitem(programs.COMPILERS, "cpu", report)
    m, n, k, narrow = 8192, 14336, 4096, torch.float8_e4m3fn
    a, b = operands(m, n, k, narrow)
    scales = torch.empty(k // 128, m).T, torch.empty(n // 128, k // 128).T
    kept = torch.empty(m, n, dtype=torch.bfloat16)
    backward = gating.backward("silu", (True, True, False, count == 3))
    fused = call.lower(a, b, backward, [kept, kept, 1.0], None, *scales, [kept.dtype] * count)
    with pytest.raises(ChosenError) as chosen:
        if quantized:
            results = [torch.empty(m, n, dtype=narrow) for _ in range(count)]
            result_scales = torch.empty(count, n // 128, m).mT
            torch.ops.tilegemm._fused_gemm_quantized(results, result_scales, *fused.arguments())
        else:
            torch.ops.tilegemm._fused_gemm(*fused.arguments())
    assert (str(chosen.value) == "wgmma_f8_192x128") == three_consumers


def experts(count, rows, n, k):
    a, b = operands(rows, n, k)
    weights = torch.empty(count, n, k, dtype=b.dtype).mT
    return explain(a, weights, offsets=torch.empty(count, dtype=torch.int32))


def test_many_experts_take_a_wgmma_tile_in_one_slice():
    for plan in (experts(512, 65536, 512, 2048), experts(16384, 16 * 16384, 128, 128)):
        assert plan.tile.startswith("wgmma") and plan.slices == 1 and plan.scratch_bytes < 1e6


def test_empty_groups_cost_next_to_nothing():
    few, many = (experts(count, 16, 512, 256).predicted_microseconds for count in (64, 5000))
    assert many < 1.1 * few


@pytest.mark.parametrize("k", [64, 4096, 200_000])
def test_batch_invariant_splits_depend_on_k_alone(k):
    splits = {
        plan.split_k
        for m in (1, 17, 2048)
        for plan in candidates(*operands(m, 512, k), batch_invariant=True)
    }
    assert splits == {-(-k // 65536)}


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ("wgmma_128x256/split=x", "is not a plan"),
        ("wgmma_128x256/split=1/cluster=3x1x1", "1, 2 or 4 blocks"),
        ("wgmma_128x256/split=4/cluster=1x1x2", "only of all its splits"),
        ("mma_64x64/split=1/cluster=2x1x1", "only wgmma tiles"),
        ("wgmma_128x64/split=1/cluster=2x1x1/placed", "placed only with no cluster"),
        ("mma_64x64/split=1/placed", "placed only with no cluster"),
        ("wgmma_1x1", "is not built for sm_90"),
    ],
)
def test_a_plan_that_cant_run_is_refused(plan, message):
    with pytest.raises(RuntimeError, match=message):
        explain(*operands(512, 512, 512), tile=plan)


@pytest.mark.parametrize(("layout", "copies"), [("nt", 0), ("nn", 0), ("tt", 0), ("tn", 1)])
def test_tf32_copies_an_operand_only_if_neither_runs_along_k(layout, copies):
    plan = explain(*operands(4096, 4096, 4096, torch.float32, layout), precision="tf32")
    assert plan.copies_a + plan.copies_b == copies


@pytest.mark.parametrize(("width", "inner"), [(2048, 8192), (4096, 14336)])
def test_a_long_pair_keeps_to_the_wide_tile(width, inner):
    """In ping-pong, a step of Llama 8B takes 6% longer on an H100."""
    x, weight = operands(8192, inner, width)
    plans = candidates(x, (weight, weight), epilogue=lambda g, u: (g.sigmoid() * u, g, u))
    assert plans[0].tile == "wgmma_128x256"


def test_a_forced_tile_that_can_t_run_a_later_matrix_is_refused_before_any_launch():
    codes = torch.empty(9000, dtype=torch.uint8)
    codes = codes.as_strided((2, 2, 2, 16, 64), (4098, 2048, 1024, 64, 1))
    weight = QuantizedWeight(codes, torch.empty(2, 2, 2, 16, 2), "nf4")
    # No two of these batch dimensions merge, so the second half of the codes is a call of its own.
    a = torch.empty(2, 3, 3, 8, 128, dtype=torch.bfloat16)[:, :2, :2]
    assert explain(a, weight.mT).tile
    for call_on in (explain, gemm):
        with pytest.raises(RuntimeError, match="decode where it lies"):
            call_on(a, weight.mT, tile="decoding_8x16")
