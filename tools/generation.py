"""Times `generate` from Llama 8B in bitsandbytes' NF4, with `enable()` and without."""

import argparse
import functools

import torch
import transformers

import torch_tilegemm
from torch_tilegemm._measure import timing
from torch_tilegemm._tools.bench.model_jobs import LLAMA_8B, round_to_four_bits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--prompt", type=int, default=128, help="tokens (%(default)s)")
    parser.add_argument("--new", type=int, default=32, help="tokens (%(default)s)")
    args = parser.parse_args()
    with torch.device("cuda"):
        config = transformers.AutoConfig.for_model(**LLAMA_8B)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        round_to_four_bits(model)
    lengths = {"min_new_tokens": args.new, "max_new_tokens": args.new, "pad_token_id": 0}

    def turn(prompts: torch.Tensor, is_enabled: bool) -> float:
        (torch_tilegemm.enable if is_enabled else torch_tilegemm.disable)()
        return timing.wall_seconds(lambda: model.generate(prompts, **lengths))

    for sequences in args.sequences:
        prompts = torch.randint(1, config.vocab_size, (sequences, args.prompt), device="cuda")
        turns = timing.take_turns([False, True], functools.partial(turn, prompts), rounds=4)
        stock, ours = timing.medians({name: it[1:] for name, it in turns.items()}).values()
        print(f"{sequences} sequences: stock {stock:.3f} s, ours {ours:.3f} s, {stock / ours:.2f}x")


if __name__ == "__main__":
    main()
