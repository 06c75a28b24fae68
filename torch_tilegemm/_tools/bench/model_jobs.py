"""The models and batches of `bench models`. Each is built on the default device."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .networks import Dit, Gpt


class Job(NamedTuple):
    """Its functions take `model` or a copy. `head(model, body(model))` equals `loss(model)`."""

    model: Any
    loss: Callable[[Any], Tensor]
    body: Callable[[Any], Any]
    head: Callable[[Any, Any], Tensor]
    autocast: bool = True
    precision: str | None = None


def _causal(
    batch: int, length: int, dtype: torch.dtype = torch.bfloat16, prompt: int = 0, **config: Any
) -> Job:
    """A model of transformers. Float32 weights run under autocast. The prompt has no labels."""
    import transformers

    transformers.logging.set_verbosity_error()
    settings = transformers.AutoConfig.for_model(**config)
    model = transformers.AutoModelForCausalLM.from_config(settings, dtype=dtype)
    words, criterion = settings.vocab_size, model.loss_function
    tokens = torch.randint(words, (batch, length))
    labels = tokens.clone()
    labels[:, :prompt] = -100
    return Job(
        model,
        lambda it: it(tokens, labels=labels).loss,
        lambda it: it.base_model(tokens).last_hidden_state,
        lambda it, hidden: criterion(it.lm_head(hidden), labels, words),
        autocast=dtype == torch.float32,
    )


def lora(
    batch: int, length: int, rank: int = 16, dropout: float = 0, bits: int = 16, **config: Any
) -> Job:
    import peft

    job = _causal(batch, length, prompt=length // 2, **config)
    if bits == 4:
        round_to_four_bits(job.model)
    # By default one factor of each adapter is zero, which leaves the other no gradient to compare.
    adapters = peft.LoraConfig(
        r=rank, lora_dropout=dropout, target_modules="all-linear", init_lora_weights=False
    )
    for parameter in peft.inject_adapter_in_model(adapters, job.model).parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    job.model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    return job._replace(autocast=True)


def round_to_four_bits(model: Any) -> None:
    """As transformers loads a checkpoint in NF4, with nested scales."""
    import bitsandbytes

    for name, layer in [*model.base_model.named_modules()]:
        if isinstance(layer, torch.nn.Linear):
            sizes, weight = (layer.in_features, layer.out_features), layer.weight.detach()
            rounded = bitsandbytes.nn.Linear4bit(*sizes, False, weight.dtype, quant_type="nf4")
            rounded.weight.data, rounded.bias = weight, layer.bias
            model.base_model.set_submodule(name, rounded.to(weight.device))
    model.is_loaded_in_4bit = True


def _by_hand(model: Gpt | Dit, *inputs: Tensor, targets: Tensor) -> Job:
    return Job(
        model,
        lambda it: it(*inputs, targets),
        lambda it: it.features(*inputs),
        lambda it, features: it.loss(features, targets),
    )


def gpt(batch: int, length: int, depth: int, width: int, heads: int, words: int) -> Job:
    tokens, targets = torch.randint(words, (2, batch, length))
    return _by_hand(Gpt(depth, width, heads, words, length), tokens, targets=targets)


def dit(batch: int, length: int, depth: int, width: int, heads: int) -> Job:
    latents, noise = torch.randn(2, batch, length, 16)
    model = Dit(depth, width, heads, 16, length)
    return _by_hand(model, latents, torch.randn(batch, 1, width), targets=noise)


def vit(batch: int, name: str) -> Job:
    import timm

    images, classes = torch.randn(batch, 3, 224, 224), torch.randint(1000, (batch,))
    return Job(
        timm.create_model(name),
        lambda it: F.cross_entropy(it(images), classes),
        lambda it: it.forward_features(images),
        lambda it, features: F.cross_entropy(it.forward_head(features), classes),
    )


def sizes(kind: str, *numbers: int, **others: Any) -> dict[str, Any]:
    names = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"
    named = zip((*names, "num_key_value_heads", "vocab_size"), numbers, strict=True)
    return {"model_type": kind, **dict(named), **others}


_LLAMA_1B = sizes("llama", 16, 2048, 8192, 32, 8, 128256, tie_word_embeddings=True)
LLAMA_8B = sizes("llama", 32, 4096, 14336, 32, 8, 128256)
_QUARTER_OF_LLAMA_8B = sizes("llama", 8, 4096, 14336, 32, 8, 32064)
_QWEN3 = sizes("qwen3", 28, 1024, 3072, 16, 8, 151936, head_dim=128, tie_word_embeddings=True)
_QWEN2 = sizes("qwen2", 24, 896, 4864, 14, 2, 151936, tie_word_embeddings=True)
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_MOE = sizes("qwen3_moe", 6, 2048, 6144, 32, 4, 19000, head_dim=128, **_EXPERTS)
# Without dropout, whose masks would differ between the contenders.
_GPT2: dict[str, Any] = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
_TINY = sizes("llama", 2, 32, 64, 2, 2, 99)

JOBS: dict[str, Callable[[], Job]] = {
    "llama1b": lambda: _causal(4, 2048, **_LLAMA_1B),
    "autocast": lambda: _causal(4, 2048, torch.float32, **_LLAMA_1B),
    "qwen": lambda: _causal(4, 2048, **_QWEN3),
    "llama8b": lambda: _causal(4, 2048, **_QUARTER_OF_LLAMA_8B),
    "llama8b-float8": lambda: JOBS["llama8b"]()._replace(precision="float8"),
    "moe": lambda: _causal(4, 2048, norm_topk_prob=True, **_MOE),
    "short": lambda: _causal(1, 512, **_QWEN2),
    "gpt": lambda: gpt(16, 1024, depth=12, width=768, heads=12, words=50304),
    "dit": lambda: dit(64, 256, depth=28, width=1152, heads=16),
    "vit": lambda: vit(128, "vit_base_patch16_224"),
    "lora": lambda: lora(2, 2048, **LLAMA_8B),
    "lora-float8": lambda: JOBS["lora"]()._replace(precision="float8"),
    "lora-dropout": lambda: lora(4, 2048, rank=8, dropout=0.05, **_LLAMA_1B),
    "lora-qwen": lambda: lora(4, 2048, rank=64, **_QWEN3),
    "qlora": lambda: lora(1, 2048, bits=4, **LLAMA_8B),
    "gpt2": lambda: _causal(8, 1024, torch.float32, model_type="gpt2", **_GPT2),
    "gpt2-float32": lambda: JOBS["gpt2"]()._replace(autocast=False),
    "tiny": lambda: _causal(2, 16, torch.float32, **_TINY)._replace(autocast=False),
}
