"""Random calls give the reference's result: on every tile, on the GPU and in the emulator.

torch_tilegemm/_tools/check draws the calls and judges the results, as for the `check` command.
"""

import os
import random

import pytest
import torch
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st

import torch_tilegemm
from tests import emulator
from torch_tilegemm._tools.check import (
    draw_block_case,
    draw_case,
    draw_four_bit_case,
    draw_four_bit_program_case,
    draw_grouped_case,
    draw_program_case,
    draw_scaled_case,
    draw_sum_case,
    verify,
)
from torch_tilegemm._tools.check.draw import ANY_TILE

pytestmark = pytest.mark.filterwarnings("error:.*unfused")

CPU, GPU = torch.device("cpu"), torch.device("cuda")
# The other NVIDIA architectures differ from sm_90 only in which tiles they have.
EMULATED = ["sm_90", "gfx942", "gfx90a", "gfx950", "gfx1100", "gfx1201"]
# In a longer run, most of Hypothesis' examples are slight variations of a few shapes.
ROUND = 10


def check_property(draw, device, examples, shrink=True):
    """`draw` makes a case from a function that picks one of some choices."""

    @st.composite
    def cases(take):
        return draw(lambda choices: take(st.sampled_from(choices)))

    @settings(max_examples=ROUND, phases=[Phase.generate] + [Phase.shrink] * shrink)
    @given(cases())
    def result_is_the_references(case):
        verify(case, device)

    for index in range(examples // ROUND):
        fixed = f"{os.environ.get('PYTEST_CURRENT_TEST')} {index}"
        seed(fixed if os.environ.get("CI") else random.random())(result_is_the_references)()


def check_tile(name, device, examples, **options):
    (tile,) = (tile for tile in torch_tilegemm.tiles(device, True) if tile.name == name)
    large, draw = device.type == "cuda", draw_four_bit_case if tile.decodes else draw_case
    check_property(lambda pick: draw(pick, tile, device, large), device, examples, **options)


def kind_of(tile):
    return tile.kind, tile.types if tile.family == "fma" else None


def tiles_for_ci():
    """The first tile of each kind on one architecture, and of each family on all of them."""
    chosen, kinds = {}, set()
    for architecture in EMULATED:
        tiles = emulator.select(architecture).tiles
        firsts = {tile.family: tile for tile in reversed(tiles)}.values()
        new = {kind_of(tile): tile for tile in reversed(tiles) if kind_of(tile) not in kinds}
        kinds |= new.keys()
        chosen[architecture] = [it.name for it in tiles if it in firsts or it in new.values()]
    return chosen


CI_TILES = tiles_for_ci()
EMULATED_TILES = [
    pytest.param(name, tile.name, marks=[] if tile.name in CI_TILES[name] else pytest.mark.release)
    for name in EMULATED
    for tile in emulator.select(name).tiles
]


@pytest.mark.slow
def test_aten_path():
    check_property(lambda pick: draw_case(pick, ANY_TILE, CPU), CPU, examples=1000)


def test_aten_path_grouped():
    check_property(draw_grouped_case, CPU, examples=200)


@pytest.mark.slow
def test_aten_path_programs():
    check_property(lambda pick: draw_program_case(pick, [], CPU), CPU, examples=200)


def test_aten_path_block_scales():
    check_property(lambda pick: draw_scaled_case(pick, [], CPU), CPU, examples=100)


@pytest.mark.slow
@pytest.mark.parametrize("draw", [draw_sum_case, draw_four_bit_program_case])
def test_aten_path_sums_and_four_bit_programs(draw):
    check_property(lambda pick: draw(pick, [], CPU), CPU, examples=50)


def test_aten_path_four_bits():
    check_property(lambda pick: draw_four_bit_case(pick, ANY_TILE, CPU), CPU, examples=50)


def test_aten_path_blocks():
    check_property(draw_block_case, CPU, examples=50)


@pytest.mark.spawns
@pytest.mark.parametrize(("architecture", "name"), EMULATED_TILES)
def test_emulated_tile(architecture, name):
    together = CI_TILES[architecture]  # They then compile in parallel.
    alone = [name, "mma_64x64"] if name.startswith("decoding") else [name]  # For what it refuses.
    with emulator.attached(architecture, together if name in together else alone):
        check_tile(name, CPU, examples=40)


@pytest.mark.spawns
def test_emulated_planners_choice():
    with emulator.attached("sm_90", CI_TILES["sm_90"]):
        check_property(lambda pick: draw_case(pick, ANY_TILE, CPU), CPU, examples=200)


@pytest.mark.spawns
@pytest.mark.parametrize("architecture", ["sm_90", "gfx942", "gfx1100"])
def test_emulated_grouped(architecture):
    with emulator.attached(architecture, CI_TILES[architecture]):
        check_property(draw_grouped_case, CPU, examples=50)


@pytest.mark.spawns
@pytest.mark.parametrize(
    ("architecture", "names"),
    [("gfx942", ["mfma_f8_128x128", "mfma_f32_128x64"]), ("sm_90", ["fma_f32_64x128"])],
)
def test_emulated_block_scales(architecture, names):
    with emulator.attached(architecture, names):
        tiles = torch_tilegemm.tiles(CPU)
        check_property(lambda pick: draw_scaled_case(pick, tiles, CPU), CPU, examples=30)


@pytest.mark.spawns
@pytest.mark.parametrize("architecture", ["sm_90", "gfx942"])
def test_emulated_four_bits(architecture):
    with emulator.attached(architecture, CI_TILES[architecture]):
        check_property(lambda pick: draw_four_bit_case(pick, ANY_TILE, CPU), CPU, examples=40)


# Each of a sum's kernels takes seconds to compile. tests/ops/test_sums.py has the ones for CI.
@pytest.mark.release
@pytest.mark.spawns
@pytest.mark.parametrize("architecture", EMULATED)
def test_emulated_sums(architecture):
    with emulator.attached(architecture):
        tiles = torch_tilegemm.tiles(CPU, decoding=True)
        check_property(lambda pick: draw_sum_case(pick, tiles, CPU), CPU, examples=20)


# On a GPU nothing is shrunk: a fault there often leaves the device unusable.


@pytest.mark.gpu
@pytest.mark.parametrize("name", [t.name for t in torch_tilegemm.tiles(decoding=True)] or [None])
def test_gpu_tile(name):
    check_tile(name, GPU, examples=100, shrink=False)


@pytest.mark.gpu
def test_gpu_planners_choice():
    check_property(lambda pick: draw_case(pick, ANY_TILE, GPU, True), GPU, 300, shrink=False)


@pytest.mark.gpu
def test_gpu_grouped():
    check_property(lambda pick: draw_grouped_case(pick, True), GPU, 200, shrink=False)


@pytest.mark.gpu
def test_gpu_programs():
    tiles = torch_tilegemm.tiles()
    check_property(lambda pick: draw_program_case(pick, tiles, GPU, True), GPU, 20, shrink=False)


@pytest.mark.gpu
@pytest.mark.parametrize("draw", [draw_sum_case, draw_four_bit_program_case])
def test_gpu_sums_and_four_bit_programs(draw):
    tiles = torch_tilegemm.tiles(decoding=True)
    check_property(lambda pick: draw(pick, tiles, GPU, True), GPU, 20, shrink=False)


@pytest.mark.gpu
def test_gpu_four_bits():
    check_property(
        lambda pick: draw_four_bit_case(pick, ANY_TILE, GPU, True), GPU, 200, shrink=False
    )


@pytest.mark.gpu
def test_gpu_block_scales():
    tiles = torch_tilegemm.tiles()
    check_property(lambda pick: draw_scaled_case(pick, tiles, GPU, True), GPU, 100, shrink=False)


@pytest.mark.gpu
def test_gpu_blocks():
    check_property(lambda pick: draw_block_case(pick, True), GPU, 20, shrink=False)
