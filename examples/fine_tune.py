"""Fine-tunes a pretrained model under Trainer twice, with and without patch(), and compares.

    pip install transformers accelerate
    python examples/fine_tune.py [--model HuggingFaceTB/SmolLM2-135M] [--text book.txt]
    python examples/fine_tune.py --method qlora     # needs peft and bitsandbytes

It downloads the model. A CPU will do. Exits with 1 if the losses differ by more than 1%.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch
import transformers

import torch_tilegemm

MANUAL = Path(__file__).parents[1] / "docs" / "architecture.md"


def losses(model: torch.nn.Module, tokens: torch.Tensor, steps: int, rate: float) -> list[float]:
    """Of each training step, and then of the text that was held out."""
    examples = [{"input_ids": row, "labels": row} for row in tokens]
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            learning_rate=rate,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            bf16=torch.cuda.is_available(),
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=examples[4:])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        training = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        return [*training, trainer.evaluate(examples[:4])["eval_loss"]]


def load(name: str, method: str) -> torch.nn.Module:
    options = {}
    if method == "qlora":
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
        )
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **options)
    if method == "full":
        return model
    import peft

    torch.manual_seed(0)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return peft.get_peft_model(model, peft.LoraConfig("CAUSAL_LM", target_modules="all-linear"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--method", choices=["full", "lora", "qlora"], default="full")
    parser.add_argument("--text", type=Path, default=MANUAL)
    parser.add_argument("--length", type=int, default=64, help="tokens in a sequence")
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(args.text.read_text(encoding="utf-8"))["input_ids"])
    if len(tokens) < 8 * args.length:
        parser.error(f"{args.text} has {len(tokens)} tokens, but must fill 8 sequences")
    tokens = tokens.unfold(0, args.length, args.length)

    settings = tokens, args.steps, 1e-4 if args.method == "full" else 1e-3
    stock = losses(load(args.model, args.method), *settings)
    patched = losses(torch_tilegemm.patch(load(args.model, args.method)), *settings)
    print(f"{'step':>8}{'stock':>12}{'patched':>12}")
    for step, *pair in zip([*range(1, args.steps + 1), "held out"], stock, patched, strict=True):
        print(f"{step:>8}{pair[0]:12.6f}{pair[1]:12.6f}")
    return 0 if torch.allclose(torch.tensor(patched), torch.tensor(stock), rtol=0.01) else 1


if __name__ == "__main__":
    sys.exit(main())
