"""Lazy logits behave as `linear`'s result, whatever is done to them."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from torch_tilegemm._compiler.logits.lazy import lazy_logits, snapshots

WORDS = 11


class Head:
    def __init__(self, device="cpu"):
        torch.manual_seed(0)
        shapes = (2, 5, 8), (WORDS, 8), (WORDS,)
        self.operands = [torch.randn(it, device=device, requires_grad=True) for it in shapes]
        self.target = torch.randint(WORDS, (2, 5), device=device)
        self.events = []

    def lazy(self, x=None):
        x, (weight, bias) = self.operands[0] if x is None else x, self.operands[1:]
        return lazy_logits(*snapshots(x, weight, bias), x.dtype, self._hear)

    def stock(self, x=None):
        return F.linear(self.operands[0] if x is None else x, *self.operands[1:])

    def _hear(self, loss):
        self.events.append("computed" if loss is None else "fused")

    def assert_same(self, use, events):
        outcomes = []
        for logits in (self.lazy, self.stock):
            loss = use(logits, self.target)
            loss.sum().backward()
            outcomes.append([loss, *(it.grad for it in self.operands)])
            for operand in self.operands:
                operand.grad = None
        torch.testing.assert_close(*outcomes)
        assert self.events == events


def loss_of(logits, target, **options):
    return F.cross_entropy(logits.reshape(-1, WORDS), target.reshape(-1), **options)


FUSED = {
    "plain": lambda z, t: loss_of(z, t),
    "shifted": lambda z, t: loss_of(z[..., :-1, :].contiguous().float(), t[:, 1:]),
    "last token": lambda z, t: F.cross_entropy(z[:, -1], t[:, -1]),
    "flattened": lambda z, t: torch.nn.CrossEntropyLoss()(z.flatten(0, 1), t.flatten()),
    "transposed": lambda z, t: F.cross_entropy(z.transpose(1, 2), t, reduction="none"),
    "permuted": lambda z, t: F.cross_entropy(z.permute(1, 2, 0), t.T),
    "scaled": lambda z, t: loss_of(2 * z / 3, t, label_smoothing=0.1),
    "capped": lambda z, t: loss_of(torch.tanh(z / 1.7) * 1.7, t, ignore_index=3),
    "weighted": lambda z, t: loss_of(z, t, weight=torch.arange(1.0, WORDS + 1, device=t.device)),
    "sizes read": lambda z, t: F.cross_entropy(z.view(-1, z.size(-1)), t.view(-1), reduction="sum"),
}
COMPUTED = {
    "words cut": lambda z, t: F.cross_entropy(z[0, :, :4], t[0] % 4),
    "words reshaped": lambda z, t: F.cross_entropy(z.view(WORDS, 10), t.new_zeros(WORDS)),
    "negative scale": lambda z, t: loss_of(z * -1, t),
    "shifted values": lambda z, t: loss_of(z + 1, t),
    "capped twice": lambda z, t: loss_of(z.tanh().tanh(), t),
    "rounded": lambda z, t: loss_of(z.bfloat16().float(), t),
    "floored": lambda z, t: loss_of(z.div(0.5, rounding_mode="floor"), t),
    "probabilities": lambda z, t: F.cross_entropy(z[0], F.one_hot(t[0], WORDS).float()),
    "tokens as classes": lambda z, t: F.cross_entropy(z, t.new_zeros(2, WORDS)),
    "changed in place": lambda z, t: loss_of(z.mul_(2), t),
    "changed through a view": lambda z, t: (z[:, 0].zero_(), loss_of(z, t))[1],
    "copied before a change": lambda z, t: loss_of((z.double(), z.add_(1))[0], t) + z.sum(),
    "turned in place": lambda z, t: F.cross_entropy(z.transpose_(1, 2), t),
    "detached": lambda z, t: loss_of(z.detach().requires_grad_(), t) + z.sum(),
    "function": lambda z, t: loss_of(Doubling.apply(z), t),
    "hooked": lambda z, t: (z.register_hook(lambda it: 3 * it), loss_of(z, t))[1],
}


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


@pytest.mark.parametrize("name", FUSED)
def test_the_loss_follows(name, device):
    Head(device).assert_same(lambda logits, t: FUSED[name](logits(), t), ["fused"])


@pytest.mark.parametrize("name", COMPUTED)
def test_anything_else_computes_them(name):
    Head().assert_same(lambda logits, t: COMPUTED[name](logits(), t), ["computed"])


def less_a_baseline(logits, target, cut):
    """The baseline's loss is taken with gradients on, but one step before it was not."""
    steps = {"layer": lambda _: logits(), "scale": lambda z: z * 2, "view": lambda z: z[:, 1:]}
    baseline = None
    for name, step in steps.items():
        with torch.set_grad_enabled(name != cut):
            baseline = step(baseline)
    return loss_of(logits(), target) - loss_of(baseline, target[:, 1:])


@pytest.mark.parametrize("cut", ["layer", "scale", "view"])
def test_no_gradient_passes_a_step_under_no_grad(cut):
    Head().assert_same(lambda logits, t: less_a_baseline(logits, t, cut), ["fused", "fused"])


def test_a_second_term_adds_its_gradient():
    def use(logits, target):
        z = logits()
        return loss_of(z, target) + z.square().mean()

    Head().assert_same(use, ["fused", "computed"])


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_output_layer(reentrant):
    head = Head()

    def use(logits, target):
        z = checkpoint(logits, head.operands[0], use_reentrant=reentrant)
        return loss_of(z, target) + z.square().mean()

    head.assert_same(use, ["computed"] if reentrant else ["fused", "computed"])


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_scripted_loss():
    scripted = torch.jit.script(torch.nn.CrossEntropyLoss())
    Head().assert_same(
        lambda logits, t: scripted(logits().flatten(0, 1), t.flatten()), ["computed"]
    )


@pytest.mark.usefixtures("compiler")
def test_as_the_input_of_a_compiled_loss():
    compiled = torch.compile(
        lambda z, t: loss_of(z.float(), t), backend="aot_eager", fullgraph=True
    )
    Head().assert_same(lambda logits, t: compiled(logits(), t), ["computed"])


@pytest.mark.parametrize("change", ["optimizer", "data", "before backward"])
def test_they_keep_their_values_when_the_weights_change(change, device):
    head = Head(device)
    address = head.operands[1].data_ptr()
    logits, expected = head.lazy(), head.stock().detach()
    if change != "before backward":
        loss_of(logits, head.target).backward()
    if change == "optimizer":
        torch.optim.AdamW(head.operands, 1.0, fused=True).step()
        assert head.operands[1].data_ptr() == address
    else:
        for operand in head.operands:
            operand.data.add_(1)
    torch.testing.assert_close(logits, expected)


def test_their_memory_is_real():
    head = Head()
    expected = head.stock().detach()
    with torch.no_grad():
        assert head.lazy().tolist() == expected.tolist() and head.lazy().data_ptr()
        assert (
            repr(head.lazy()) == repr(expected) and (head.lazy().numpy() == expected.numpy()).all()
        )
        for copied in (copy.deepcopy(head.lazy()), pickle.loads(pickle.dumps(head.lazy()))):
            assert type(copied) is torch.Tensor and torch.equal(copied, expected)


@pytest.mark.parametrize(
    "ask",
    [
        lambda logits, loss: logits.retain_grad(),
        lambda logits, loss: logits.register_hook(print),
        lambda logits, loss: torch.autograd.grad(loss, logits),
    ],
)
def test_their_gradient_is_refused_after_the_loss(ask):
    head = Head()
    logits = head.lazy()
    with pytest.raises(RuntimeError, match="keep_logits"):
        ask(logits, loss_of(logits, head.target))
