"""Trains a small GPT on bytes of text twice, on torch_tilegemm and on stock PyTorch.

python examples/train.py [--text FILE]
torchrun --nproc-per-node 2 examples/train.py
"""

import argparse
import collections
import os
import pydoc_data.topics
import re
import statistics
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F
from torch.profiler import ProfilerActivity, profile
from tqdm import tqdm

import torch_tilegemm

BYTE_VALUES = 256


@dataclass(frozen=True)
class Size:
    width: int
    layers: int
    context: int
    batch: int
    steps: int
    learning_rate: float


GPU_SIZE = Size(width=1024, layers=6, context=512, batch=32, steps=200, learning_rate=3e-4)
CPU_SIZE = Size(width=128, layers=2, context=64, batch=16, steps=150, learning_rate=3e-3)


class Block(nn.Module):
    def __init__(self, width: int, ours: bool) -> None:
        super().__init__()
        linear = torch_tilegemm.nn.Linear if ours else nn.Linear
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = linear(width, 3 * width)
        self.projection = linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        if ours:  # The bias and the activation run inside the product's kernel.
            self.up = torch_tilegemm.nn.FusedLinear(width, 4 * width, activation="gelu_tanh")
            self.activation = nn.Identity()
        else:
            self.up = nn.Linear(width, 4 * width)
            self.activation = nn.GELU(approximate="tanh")
        self.down = linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        return x + self.down(self.activation(self.up(self.mlp_norm(x))))


class GPT(nn.Module):
    def __init__(self, size: Size, ours: bool) -> None:
        super().__init__()
        self.tokens = nn.Embedding(BYTE_VALUES, size.width)
        self.positions = nn.Parameter(torch.zeros(size.context, size.width))
        self.blocks = nn.Sequential(*(Block(size.width, ours) for _ in range(size.layers)))
        self.norm = nn.LayerNorm(size.width)
        self.head = (torch_tilegemm.nn.Linear if ours else nn.Linear)(size.width, BYTE_VALUES)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(self.tokens(tokens) + self.positions)))


class Run:
    """A model in training, with the loss and the duration of each step."""

    def __init__(self, model: GPT, size: Size, device: torch.device) -> None:
        self.model = model.to(device)
        if dist.is_initialized():
            self.model = nn.parallel.DistributedDataParallel(self.model)
        self.optimizer = torch.optim.AdamW(model.parameters(), size.learning_rate, fused=True)
        self.warm_up = torch.optim.lr_scheduler.LinearLR(self.optimizer, 0.05, total_iters=20)
        self.losses: list[float] = []
        self.seconds: list[float] = []

    def step(self, windows: Tensor) -> None:
        start = time.perf_counter()
        with torch.autocast(windows.device.type, torch.bfloat16, enabled=windows.is_cuda):
            logits = self.model(windows[:, :-1])
            loss = F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.warm_up.step()
        self.losses.append(loss.item())  # Waits for the whole step.
        self.seconds.append(time.perf_counter() - start)


def read_text(path: Path | None, context: int) -> Tensor:
    """By default the Python language reference, which comes with every Python."""
    try:
        text = path.read_bytes() if path else "\n".join(pydoc_data.topics.topics.values()).encode()
    except OSError as error:
        sys.exit(f"error: can't read {path}: {error.strerror}")
    if len(text) <= context:
        sys.exit(f"error: {path} has {len(text)} bytes, but training needs more than {context}")
    return torch.frombuffer(bytearray(text), dtype=torch.uint8)


def choose_device() -> torch.device:
    """Under torchrun, also joins the other processes."""
    on_gpu = torch.cuda.is_available()
    if on_gpu and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > torch.cuda.device_count():
        sys.exit(
            f"error: start one process for each GPU, of which there are {torch.cuda.device_count()}"
        )
    device = (
        torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        if on_gpu
        else torch.device("cpu")
    )
    if on_gpu:
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if on_gpu else "gloo")
    return device


def kernel_name(symbol: str) -> str | None:
    """A tile's name, a helper kernel's, or the whole symbol for another library's GEMM."""
    if "tilegemm" not in symbol:
        return f"{symbol} (not ours)" if re.search(r"nvjet|gemm|Cijk", symbol) else None
    found = re.search(r"tile_(\w+)::", symbol) or re.search(r"(\w+)Kernel", symbol)
    return found[1] if found else symbol


def op_name(event: torch.autograd.profiler_util.FunctionEvent) -> str | None:
    """An op appears again inside itself, once autograd has passed it on."""
    is_nested = event.cpu_parent and event.cpu_parent.name.startswith("tilegemm::")
    return event.name if event.name.startswith("tilegemm::") and not is_nested else None


def describe_kernels(run: Run, windows: Tensor) -> str:
    """Profiles one more step."""
    activity = ProfilerActivity.CUDA if windows.is_cuda else ProfilerActivity.CPU
    with profile(activities=[activity], acc_events=True) as profiler:
        run.step(windows)
    names = (kernel_name(e.name) if windows.is_cuda else op_name(e) for e in profiler.events())
    counts = collections.Counter(filter(None, names))
    title = (
        "Kernels in one step" if windows.is_cuda else "Ops in one step (ATen runs them on a CPU)"
    )
    return "\n".join([f"{title}:", *(f"{n:6} x {name}" for name, n in counts.most_common())])


def print_comparison(ours: Run, stock: Run) -> None:
    print(f"\n{'':16}{'tilegemm':>10}{'stock':>10}")
    last = len(ours.losses) - 1
    for step in sorted({round(last * part / 5) for part in range(6)}):
        print(f"{f'loss, step {step + 1}':16}{ours.losses[step]:10.4f}{stock.losses[step]:10.4f}")
    ours_ms, stock_ms = (1e3 * statistics.median(run.seconds) for run in (ours, stock))
    print(f"{'median step, ms':16}{ours_ms:10.2f}{stock_ms:10.2f}   {stock_ms / ours_ms:.2f}x\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="default: the Python language reference")
    parser.add_argument("--steps", type=int, help="default: 200 on a GPU, 150 on a CPU")
    args = parser.parse_args()
    if args.steps is not None and args.steps < 1:
        parser.error(f"--steps is {args.steps}, but must be at least 1")

    device = choose_device()
    rank = dist.get_rank() if dist.is_initialized() else 0
    size = GPU_SIZE if device.type == "cuda" else CPU_SIZE
    size = replace(size, steps=args.steps or size.steps)
    all_windows = read_text(args.text, size.context).to(device).unfold(0, size.context + 1, 1)

    torch.manual_seed(0)
    our_model, stock_model = GPT(size, ours=True), GPT(size, ours=False)
    stock_model.load_state_dict(our_model.state_dict())
    ours, stock = Run(our_model, size, device), Run(stock_model, size, device)
    if rank == 0:
        parameters = sum(parameter.numel() for parameter in our_model.parameters())
        where = f"{torch.cuda.get_device_name(device)}, bfloat16" if all_windows.is_cuda else "CPU"
        print(
            f"{parameters / 1e6:.1f}M parameters, {len(all_windows) / 1e3:.0f} kB of text, {where}"
        )

    torch.manual_seed(rank)
    for _ in (progress := tqdm(range(size.steps), "training", mininterval=1, disable=rank > 0)):
        windows = all_windows[torch.randint(len(all_windows), (size.batch,))].long()
        ours.step(windows)
        stock.step(windows)
        progress.set_postfix(loss=ours.losses[-1], stock=stock.losses[-1], refresh=False)

    if rank == 0:
        print_comparison(ours, stock)
    kernels = describe_kernels(ours, windows)
    if rank == 0:
        print(kernels)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
