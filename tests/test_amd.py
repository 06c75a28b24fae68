"""What is particular to AMD, in the emulator. test_properties.py runs every AMD tile as well."""

import ctypes
import itertools
import json
import random
from pathlib import Path

import emulator
import pytest
import torch

import torch_tilegemm
from torch_tilegemm import _spec, gemm, grouped_gemm, reference
from torch_tilegemm._tools.check import draw_grouped_case, verify

TESTS = Path(__file__).resolve().parent
# The output of AMD's matrix instruction calculator, kept beside the repository.
AMD_TABLES = TESTS.parents[1] / "shared" / "mfma_layouts.json"

# Every instruction that the kernels use, by its name in those tables, and its emulation.
INSTRUCTIONS = {
    "gfx90a": {
        "v_mfma_f32_16x16x16f16": "mfma_16_f16",
        "v_mfma_f32_16x16x16bf16_1k": "mfma_16_bf16",
        "v_mfma_f32_16x16x4f32": "mfma_4_f32",
        "v_mfma_f64_16x16x4f64": "mfma_4_f64",
    },
    "gfx942": {
        "v_mfma_f32_16x16x16_f16": "mfma_16_f16",
        "v_mfma_f32_16x16x16_bf16": "mfma_16_bf16",
        "v_mfma_f32_16x16x4_f32": "mfma_4_f32",
        "v_mfma_f64_16x16x4_f64": "mfma_4_f64",
    },
    "gfx950": {
        "v_mfma_f32_16x16x32_f16": "mfma_32_f16",
        "v_mfma_f32_16x16x32_bf16": "mfma_32_bf16",
    },
    "gfx1100": {
        "v_wmma_f32_16x16x16_f16": "wmma_gfx11_f16",
        "v_wmma_f32_16x16x16_bf16": "wmma_gfx11_bf16",
    },
    "gfx1201": {
        "v_wmma_f32_16x16x16_f16": "wmma_gfx12_f16",
        "v_wmma_f32_16x16x16_bf16": "wmma_gfx12_bf16",
    },
}
A_16_BIT_TILE = {
    "gfx90a": "mfma_128x64",
    "gfx942": "mfma_128x64",
    "gfx950": "mfma950_128x128",
    "gfx1100": "wmma11_64x64",
    "gfx1201": "wmma12_64x64",
}


class Place(ctypes.Structure):
    _fields_ = (("row", ctypes.c_int), ("column", ctypes.c_int))


@pytest.fixture(scope="module")
def tables():
    return emulator.load_program(TESTS / "amd_tables.cpp", "gfx942")


def integers(*size, dtype, most=3):
    generator = torch.Generator().manual_seed(sum(size))
    return torch.randint(-most, most + 1, size, generator=generator).to(dtype)


def in_each_order(a, b):
    """The same values, row-major and column-major, in lines that start on 16 bytes."""

    def padded(matrix):
        room = matrix.new_zeros(matrix.shape[0], -(-matrix.shape[1] // 16) * 16)
        return room[:, : matrix.shape[1]].copy_(matrix)

    return itertools.product(*([padded(x), padded(x.T).T] for x in (a, b)))


@pytest.mark.skipif(not AMD_TABLES.exists(), reason="AMD's lane tables are not beside the clone")
@pytest.mark.parametrize("architecture", INSTRUCTIONS)
def test_emulated_lane_layouts_are_amds(tables, architecture):
    published = json.loads(AMD_TABLES.read_text())
    instructions = (published["archs"] | published["extrapolated"])[architecture]
    for name, emulation in INSTRUCTIONS[architecture].items():
        layout = getattr(tables, emulation)
        layout.restype = Place
        for operand in "ABD":
            lanes = instructions[name][operand]
            assert len(lanes) == (64 if "mfma" in name else 32)
            for lane, elements in enumerate(lanes):
                places = (layout(ord(operand), lane, i) for i in range(len(elements)))
                assert [[at.row, at.column] for at in places] == elements, (name, operand, lane)


def test_each_die_takes_one_run_of_work_items(tables):
    for blocks in (*range(1, 70), 304, 1001):
        by_die = [block for die in range(8) for block in range(die, blocks, 8)]
        assert [tables.order_by_die(block, blocks) for block in by_die] == list(range(blocks))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("architecture", A_16_BIT_TILE)
def test_only_gfx90a_flushes_subnormals(architecture, dtype):
    subnormal = torch.finfo(dtype).smallest_normal / 4
    a = torch.full((16, 16), subnormal, dtype=dtype)
    b = torch.full((16, 16), 64, dtype=dtype)
    with emulator.attached(architecture, [A_16_BIT_TILE[architecture]]):
        result = gemm(a, b).unique().item()
    assert _spec.load().architecture(architecture).flushes_subnormals == (architecture == "gfx90a")
    assert result == (0 if architecture == "gfx90a" else 1024 * subnormal)


def test_an_fma_tile_keeps_subnormals_on_gfx90a():
    a = torch.full((16, 16), 2.0**-20, dtype=torch.float16)
    b = torch.full((16, 16), 64, dtype=torch.float16)
    with emulator.attached("gfx90a", ["fma_f32_64x128"]):
        assert gemm(a, b, tile="fma_f32_64x128").unique().item() == 2.0**-10


@pytest.mark.parametrize("architecture", ["gfx942", "gfx1100"])
def test_int8_is_exact_and_scales(architecture):
    a = integers(70, 301, dtype=torch.int8, most=127)
    b = integers(301, 37, dtype=torch.int8, most=127)
    scales = {"a_scale": 2.0 ** integers(70, 1, dtype=torch.float32), "b_scale": torch.tensor(0.5)}
    with emulator.attached(architecture, ["fma_i8*"]):
        for x, y in in_each_order(a, b):
            assert torch.equal(gemm(x, y), a.int() @ b.int())
        assert torch.equal(gemm(a, b, **scales), reference.gemm(a, b, **scales))


@pytest.mark.parametrize("architecture", A_16_BIT_TILE)
def test_every_float8_value_has_pytorchs_meaning(architecture):
    """gfx942's own float8 has another encoding, so the operands are widened while packing."""
    types = torch.float8_e4m3fn, torch.float8_e5m2
    with emulator.attached(architecture, [A_16_BIT_TILE[architecture]]):
        for a_type, b_type in itertools.product(types, repeat=2):
            a = torch.arange(256, dtype=torch.uint8).view(a_type)[:, None]
            b = torch.tensor([[1, -2, 0.5]]).to(b_type)
            expected = a.float() * b.float()
            for result in gemm(a, b), gemm(b.T, a.T).T:
                torch.testing.assert_close(result.float(), expected, rtol=0, atol=0, equal_nan=True)

        a, b = integers(70, 301, dtype=types[0]), integers(301, 37, dtype=types[1])
        scales = {
            "a_scale": 2.0 ** integers(70, 1, dtype=torch.float32),
            "b_scale": 2.0 ** integers(1, 37, dtype=torch.float32),
        }
        for x, y in in_each_order(a, b):
            assert torch.equal(gemm(x, y, **scales), reference.gemm(a, b, **scales))


@pytest.mark.parametrize("architecture", ["gfx942", "gfx950", "gfx1100", "gfx1201"])
def test_groups_run_on_the_matrix_kernel(architecture):
    choices = random.Random(architecture)
    cases = (draw_grouped_case(choices.choice) for _ in itertools.count())
    with emulator.attached(architecture, [A_16_BIT_TILE[architecture]]):
        for case in itertools.islice((c for c in cases if c.a.dtype != torch.float32), 25):
            verify(case, "cpu")

        bad_offsets = torch.tensor([40, -5, 17, 10**6], dtype=torch.int32)
        rows = integers(100, 24, dtype=torch.bfloat16)
        for a, b in (rows, integers(4, 24, 40, dtype=torch.bfloat16)), (rows.T, rows):
            expected = reference.grouped_gemm(a, b, bad_offsets)
            assert torch.equal(grouped_gemm(a, b, bad_offsets), expected)


FAULTS = {
    "none": None,
    "no barrier after the store": (
        "hip/matrix_gemm.h",
        ("stage.b);\n      arch::sync_block();", "stage.b);"),
    ),
    "no barrier before the next store": ("hip/matrix_gemm.h", ("kStages == 1", "false")),
    "a partial chunk loaded whole": ("hip/matrix_operand.h", (" + kChunk - 1))", "))")),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_emulator_catches_a_fault_in_the_matrix_kernel(fault):
    a, b = integers(130, 101, dtype=torch.float32), integers(101, 70, dtype=torch.float32)
    edits = dict([FAULTS[fault]]) if FAULTS[fault] else None
    with emulator.attached("gfx942", ["mfma_f32_128x64"], edits=edits):
        assert [tile.family for tile in torch_tilegemm.tiles("cpu")] == ["mfma"]
        try:
            right = all(torch.equal(gemm(x, y), a @ b) for x, y in in_each_order(a, b))
        except RuntimeError as error:
            assert str(error).startswith("emulator:")
            right = False
    assert right == (fault == "none")
