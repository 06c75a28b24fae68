"""Each block beside what it stands for in stock PyTorch, with arguments to try both on."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from torch_tilegemm import gated_mlp, linear_cross_entropy, mixture_of_experts
from torch_tilegemm._tools.check import stock


def matrix(*shape):
    return torch.randn(shape) / max(1, shape[-1]) ** 0.5


def mlp_arguments(tokens=37, width=24, inner=40):
    return {
        "input": torch.randn(tokens, width),
        "gate_weight": matrix(inner, width),
        "up_weight": matrix(inner, width),
        "down_weight": matrix(width, inner),
    }


def experts_arguments(tokens=37, width=24, inner=16, experts=5, k=2):
    shares, index = torch.randn(tokens, experts).softmax(-1).topk(k)
    return {
        "input": torch.randn(tokens, width),
        "gate_up_weight": matrix(experts, 2 * inner, width),
        "down_weight": matrix(experts, width, inner),
        "top_k_index": index,
        "top_k_weights": shares,
    }


def loss_arguments(tokens=37, width=24, words=101):
    target = torch.randint(words, (tokens,))
    target[3::5] = -100
    return {
        "input": torch.randn(tokens, width),
        "linear_weight": matrix(words, width),
        "target": target,
    }


def per_token(function):
    return lambda **arguments: function(**arguments, reduction="none")


@dataclass(frozen=True)
class Block:
    ours: Callable
    stock: Callable
    arguments: Callable


BLOCKS = {
    "mlp": Block(gated_mlp, stock.gated_mlp, mlp_arguments),
    "experts": Block(mixture_of_experts, stock.mixture_of_experts, experts_arguments),
    "loss": Block(linear_cross_entropy, stock.linear_cross_entropy, loss_arguments),
    "token_losses": Block(
        per_token(linear_cross_entropy), per_token(stock.linear_cross_entropy), loss_arguments
    ),
}


def is_trained(name, value):
    return torch.is_tensor(value) and value.is_floating_point() and name != "weight"


def place(arguments, device, dtype, frozen=()):
    """New leaves, on the device and of the type."""
    placed = dict(arguments)
    for name, value in arguments.items():
        if torch.is_tensor(value):
            value = value.detach().to(device, dtype if value.is_floating_point() else None)
            placed[name] = value.requires_grad_(is_trained(name, value) and name not in frozen)
    return placed


def outcome(function, arguments, scale=1.5):
    """The result, and the gradients for a seed that bfloat16 holds exactly."""
    result = function(**arguments)
    generator = torch.Generator().manual_seed(1)
    seed = torch.randn(result.shape, generator=generator).bfloat16() if result.dim() else 1
    leaves = {name: it for name, it in arguments.items() if getattr(it, "requires_grad", False)}
    seed = (torch.as_tensor(seed) * scale).to(result)
    gradients = torch.autograd.grad(result, list(leaves.values()), seed)
    return {"result": result.detach(), **dict(zip(leaves, gradients, strict=True))}


def assert_equals_stock(block, arguments, device, frozen=()):
    """In float64, where any wrong term stands out."""
    arguments = place(arguments, device, torch.float64, frozen)
    ours, theirs = outcome(block.ours, arguments), outcome(block.stock, arguments)
    torch.testing.assert_close(ours, theirs, rtol=1e-9, atol=1e-11, equal_nan=True)


def errors(found, exact):
    return {name: ((found[name] - it).norm() / it.norm()).item() for name, it in exact.items()}


def assert_as_exact_as_stock(block, arguments, device, dtype, scale=1.5):
    arguments = place(arguments, device, dtype)
    exact = outcome(block.stock, place(arguments, device, torch.float64), scale)
    ours = errors(outcome(block.ours, arguments, scale), exact)
    theirs = errors(outcome(block.stock, arguments, scale), exact)
    float32_noise = 1e-6
    assert all(ours[name] <= 1.5 * theirs[name] + float32_noise for name in exact), (ours, theirs)
