"""Times training steps of unmodified Hugging Face models, with and without enable().

    pip install transformers
    python examples/hugging_face.py [gpt2-bf16 gpt2-fp32 llama-bf16] [--report]

The models are built from their configs, so nothing is downloaded. Exits with 1 if a gradient
differs from stock PyTorch's by more than rounding explains.
"""

import argparse
import contextlib
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers

import torch_tilegemm


@dataclass(frozen=True)
class Workload:
    config: Callable[[], transformers.PretrainedConfig]
    autocast: bool

    @property
    def tolerance(self) -> float:
        """For a gradient's relative error in norm, after the roundings of a dozen layers."""
        return 2**-5 if self.autocast else 2**-13


def llama_with_4_layers_of_the_8b_size() -> transformers.PretrainedConfig:
    return transformers.LlamaConfig(
        num_hidden_layers=4, hidden_size=4096, intermediate_size=14336, num_key_value_heads=8
    )


def tiny_gpt2() -> transformers.PretrainedConfig:
    return transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2)


WORKLOADS = {
    "gpt2-bf16": Workload(transformers.GPT2Config, autocast=True),
    "gpt2-fp32": Workload(transformers.GPT2Config, autocast=False),
    "llama-bf16": Workload(llama_with_4_layers_of_the_8b_size, autocast=True),
    "tiny": Workload(tiny_gpt2, autocast=False),
}


class Trainer:
    def __init__(self, workload: Workload, batch: int, length: int, device: torch.device) -> None:
        config = workload.config()
        config.use_cache = False
        with device:
            self.model = transformers.AutoModelForCausalLM.from_config(config).train()
            self.tokens = torch.randint(config.vocab_size, (batch, length))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)
        self.autocast = torch.autocast(device.type, torch.bfloat16, enabled=workload.autocast)

    def gradients(self) -> list[torch.Tensor]:
        torch.manual_seed(0)  # For the same dropout masks.
        self.optimizer.zero_grad()
        with self.autocast:
            loss = self.model(self.tokens, labels=self.tokens).loss
        loss.backward()
        return [parameter.grad for parameter in self.model.parameters()]

    def seconds_per_step(self, steps: int) -> float:
        synchronize = torch.get_device_module(self.tokens.device).synchronize
        synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            self.gradients()
            self.optimizer.step()
        synchronize()
        return (time.perf_counter() - start) / steps


def worst_gradient_error(trainer: Trainer, always: bool) -> float:
    stock = trainer.gradients()
    with torch_tilegemm.enabled(always):
        ours = trainer.gradients()
    errors = [torch.dist(x, y) / y.norm() for x, y in zip(ours, stock, strict=True)]
    return torch.stack(errors).max().item()


def step_times(trainer: Trainer, always: bool, rounds: int) -> tuple[float, float]:
    """Stock and ours. They take turns, so that both meet the same clocks and temperature."""
    trainer.seconds_per_step(1)  # Allocates the optimizer's state.
    times: dict[bool, list[float]] = {False: [], True: []}
    for _ in range(rounds):
        for routed, samples in times.items():
            with torch_tilegemm.enabled(always) if routed else contextlib.nullcontext():
                samples.append(trainer.seconds_per_step(2))
    return statistics.median(times[False]), statistics.median(times[True])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=1024, help="tokens in a sequence")
    parser.add_argument("--rounds", type=int, default=7, help="turns of two steps for each side")
    parser.add_argument("--always", action="store_true", help="route every product")
    parser.add_argument("--report", action="store_true", help="show where each shape ran")
    args = parser.parse_args()
    if unknown := set(args.models) - set(WORKLOADS):
        parser.error(f"no model is named {unknown.pop()}; choose from {', '.join(WORKLOADS)}")
    if not torch.cuda.is_available() and not args.models:
        parser.error("there is no GPU; `tiny --length 16` tries the script on the CPU")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    transformers.logging.set_verbosity_error()

    place = torch.cuda.get_device_name() if device.type == "cuda" else "CPU: nothing is routed"
    print(f"{place}; torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"{'model':12}{'stock ms':>10}{'enabled ms':>12}{'speed-up':>10}{'gradient error':>16}")
    all_agree = True
    for name in args.models or [name for name in WORKLOADS if name != "tiny"]:
        trainer = Trainer(WORKLOADS[name], args.batch, args.length, device)
        error = worst_gradient_error(trainer, args.always)
        report = torch_tilegemm.report()
        stock, ours = step_times(trainer, args.always, args.rounds)
        agrees = error <= WORKLOADS[name].tolerance
        all_agree &= agrees
        row = f"{name:12}{1e3 * stock:10.1f}{1e3 * ours:12.1f}{stock / ours:9.2f}x{error:16.1e}"
        print(row if agrees else f"{row}  TOO LARGE", flush=True)
        if args.report:
            print(f"\n{report}\n")
        torch_tilegemm.report(clear=True)
        del trainer
    return 0 if all_agree else 1


if __name__ == "__main__":
    sys.exit(main())
