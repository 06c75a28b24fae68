"""Random chains of layers and what lies between them, compiled, against eager PyTorch."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from .test_backend import compiled, outcome, tensors

pytestmark = [pytest.mark.usefixtures("compiler"), pytest.mark.slow]

# All are smooth: at a kink, one rounding could change a gradient.
STEPS = (
    "F.linear({x}, {wide})",
    "F.linear({x}, {wide}, {vector})",
    "{x} + {y} @ {wide}",
    "F.linear({x}, {wide}) + F.linear({x}, {wide})",
    "{x} @ {wide} - {y} @ {wide} + {y}",
    "F.linear({x}, {wide}, {vector}) + F.linear(F.linear({y}, {down}), {up}) * 2",
    "{x} @ {wide} + F.linear(F.linear({x}, {down}), {up}, {vector}) * i0.detach().amax()",
    "F.silu({x} @ {wide}) * ({x} @ {wide})",
    "checkpoint(lambda x, a, b: x + F.gelu(x @ a) @ b, {x}, {wide}, {wide}, use_reentrant=False)",
    "torch.sub({x}, {y}, alpha=0.5)",
    "{x} * {y}.tanh()",
    "{x} * {vector} + 1",
    "{x} * {y}[..., :1]",
    "F.gelu({x}, approximate='tanh')",
    "F.rms_norm({x}, {x}.shape[-1:], eps=0.1)",
    "({x} @ {wide}).mul_(2)",
    "{x}.to(i0.dtype)",
    "{x}.flatten(0, -2).view({x}.shape)",
    "{x}.transpose(0, -2).contiguous().transpose(0, -2)",
)


def drawn(seed):
    """The source of a function, and its operands' shapes."""
    draw = random.Random(seed)
    width = draw.choice([12, 136])  # A narrow product is rewritten in other ways.
    rows = draw.choice([(width,), (2, 6), (5, 1)])
    kinds = {"wide": (width, width), "down": (4, width), "up": (width, 4), "vector": (width,)}
    shapes, lines = [(*rows, width)], ["v0 = i0"]
    for count in range(1, draw.randint(3, 8)):
        step = draw.choice(STEPS)
        for kind, shape in kinds.items():
            while f"{{{kind}}}" in step:
                step = step.replace(f"{{{kind}}}", f"i{len(shapes)}", 1)
                shapes.append(shape)
        lines.append(f"v{count} = " + step.format(x=f"v{count - 1}", y=f"v{draw.randrange(count)}"))
    lines.append(f"return v{count}, v{draw.randint(1, count)}")
    arguments = ", ".join(f"i{it}" for it in range(len(shapes)))
    return "\n    ".join([f"def function({arguments}):", *lines]), shapes


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(it, marks=pytest.mark.release) for it in range(12, 300))]
)
def test_results_and_gradients_are_eager_s(seed, autocast):
    source, shapes = drawn(seed)
    names = {"torch": torch, "F": F, "checkpoint": checkpoint}
    exec(source, names)
    operands = tensors(*shapes)
    exact = outcome(names["function"], [it.double() for it in operands])
    function = torch.autocast("cpu", torch.bfloat16, enabled=autocast)(names["function"])
    ours, stock = outcome(compiled(function)[0], operands), outcome(function, operands)
    rounding = torch.finfo(torch.bfloat16 if autocast else torch.float32).eps
    for found, usual, wanted in zip(ours, stock, exact, strict=True):
        assert (found.shape, found.dtype) == (usual.shape, usual.dtype), source
        limit = 3 * (usual - wanted).norm() + 4 * rounding * wanted.norm()
        assert (found - wanted).norm() <= limit, source
