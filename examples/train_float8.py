"""Trains the GPT of train.py twice on one GPU, in float8 and in bfloat16, and compares the losses.

python examples/train_float8.py [--steps 1000]
"""

import argparse
import copy
import statistics
import sys
import sysconfig
from pathlib import Path

import torch
from tqdm import tqdm
from train import GPT, Run, Size

import torch_tilegemm

SIZE = Size(width=2048, layers=2, context=256, batch=32, steps=1000, learning_rate=3e-4)
PARTS = 10


def read_text() -> torch.Tensor:
    """Python's standard library: enough that the model can't learn it by heart."""
    root = Path(sysconfig.get_path("stdlib"))
    files = sorted([*root.glob("*.py"), *root.glob("*/*.py")])
    chosen = (path for path in files if path.parent.name not in ("test", "site-packages"))
    return torch.frombuffer(bytearray().join(map(Path.read_bytes, chosen)), dtype=torch.uint8)


def use_float8(model: GPT) -> None:
    """All but the output layer. Prints whether the planner finds that it pays."""
    for name, layer in model.blocks.named_modules():
        if isinstance(layer, (torch_tilegemm.nn.Linear, torch_tilegemm.nn.FusedLinear)):
            layer.precision = "float8"
            weight = layer.weight.detach().to("cuda", torch.bfloat16)
            x = weight.new_empty(SIZE.batch * SIZE.context, layer.in_features)
            plan = torch_tilegemm.explain(x, weight.T, precision="float8")
            print(f"{name:14} {'float8' if plan.quantizes else 'bfloat16'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=SIZE.steps, help="default: %(default)s")
    steps = parser.parse_args().steps
    if steps < PARTS:
        parser.error(f"--steps is {steps}, but must be at least {PARTS}")
    if not torch.cuda.is_available():
        sys.exit("error: this needs a GPU")

    device = torch.device("cuda")
    all_windows = read_text().to(device).unfold(0, SIZE.context + 1, 1)
    print(f"{len(all_windows) / 1e6:.1f} MB of text, {torch.cuda.get_device_name()}")
    torch.manual_seed(0)
    with device:
        wide = GPT(SIZE, ours=True)
    use_float8(narrow := copy.deepcopy(wide))
    runs = [Run(model, SIZE, device) for model in (narrow, wide)]
    for step in tqdm(range(steps), "training", disable=None):
        windows = all_windows[torch.randint(len(all_windows), (SIZE.batch,))].long()
        for run in runs:
            run.step(windows)
            if step >= steps // 2:  # The learning rate falls to zero over the second half.
                run.optimizer.param_groups[0]["lr"] = SIZE.learning_rate * 2 * (1 - step / steps)

    print(f"\n{'mean loss up to step':22}{'float8':>10}{'bfloat16':>10}")
    for part in range(PARTS):
        span = slice(steps * part // PARTS, steps * (part + 1) // PARTS)
        print(f"{span.stop:<22}", *(f"{statistics.mean(run.losses[span]):9.4f}" for run in runs))
    print(f"{'median step, ms':22}", *(f"{1e3 * statistics.median(r.seconds):9.2f}" for r in runs))


if __name__ == "__main__":
    main()
