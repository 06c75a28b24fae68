"""Random calls give the reference's result: on every tile, on the GPU and in the emulator.

torch_tilegemm/_check draws the calls and judges the results, as it does for the `check` command.
"""

import emulator
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import torch_tilegemm
from torch_tilegemm._check import draw_case, draw_grouped_case, verify
from torch_tilegemm._check.draw import ANY_TILE

CPU, GPU = torch.device("cpu"), torch.device("cuda")
# The other NVIDIA architectures differ from sm_90 only in which tiles they have.
EMULATED = ["sm_90", "gfx942", "gfx90a", "gfx950", "gfx1100", "gfx1201"]


def check_property(draw, device, examples, shrink=True):
    """`draw` makes a case from a function that picks one of some choices."""

    @st.composite
    def cases(take):
        return draw(lambda choices: take(st.sampled_from(choices)))

    @settings(max_examples=examples, phases=[Phase.generate] + [Phase.shrink] * shrink)
    @given(cases())
    def result_is_the_references(case):
        verify(case, device)

    result_is_the_references()


def check_tile(name, device, examples, **options):
    (tile,) = (tile for tile in torch_tilegemm.tiles(device) if tile.name == name)
    large = device.type == "cuda"
    check_property(lambda pick: draw_case(pick, tile, device, large), device, examples, **options)


def emulated_tiles():
    """CI runs each tile on one architecture, and the first of each family on all of them."""
    seen = set()
    for architecture in EMULATED:
        families = set()
        for tile in emulator.select(architecture).tiles:
            in_ci = tile.name not in seen or tile.family not in families
            marks = [] if in_ci else [pytest.mark.release]
            yield pytest.param(architecture, tile.name, marks=marks)
            seen.add(tile.name)
            families.add(tile.family)


def test_aten_path():
    check_property(lambda pick: draw_case(pick, ANY_TILE, CPU), CPU, examples=1000)


def test_aten_path_grouped():
    check_property(draw_grouped_case, CPU, examples=200)


@pytest.mark.parametrize(("architecture", "name"), list(emulated_tiles()))
def test_emulated_tile(architecture, name):
    with emulator.attached(architecture, [name]):
        check_tile(name, CPU, examples=40)


@pytest.mark.parametrize("architecture", ["sm_90", "gfx942"])
def test_emulated_planners_choice(architecture):
    tiles = None if architecture == "sm_90" else ["mfma", "fma_c*", "fma_i8*"]
    with emulator.attached(architecture, tiles):
        check_property(lambda pick: draw_case(pick, ANY_TILE, CPU), CPU, examples=100)
        check_property(draw_grouped_case, CPU, examples=40)


# On a GPU nothing is shrunk: a fault there often leaves the device unusable.


@pytest.mark.gpu
@pytest.mark.parametrize("name", [t.name for t in torch_tilegemm.tiles()] or [None])
def test_gpu_tile(name):
    check_tile(name, GPU, examples=100, shrink=False)


@pytest.mark.gpu
def test_gpu_planners_choice():
    check_property(lambda pick: draw_case(pick, ANY_TILE, GPU, True), GPU, 300, shrink=False)


@pytest.mark.gpu
def test_gpu_grouped():
    check_property(lambda pick: draw_grouped_case(pick, True), GPU, 200, shrink=False)
