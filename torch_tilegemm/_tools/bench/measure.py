"""One shape: checked against stock PyTorch, then timed beside it."""

import contextlib
from dataclasses import dataclass, field

import torch

from ..._measure import graphs, timing
from ..._measure.power import Sustained
from ..._measure.shape import Shape
from ..._measure.workload import Expression, Inputs, Workload
from ..._ops.plans import Plan, candidates

_OURS = "tilegemm"
_COMPILED = "max-autotune"


@dataclass
class Result:
    shape: Shape
    plan: str = ""
    seconds: float = 0
    moved_bytes: int = 0  # The least that the product must read and write.
    peers: dict[str, float] = field(default_factory=dict)
    max_autotune_seconds: float | None = None
    sustained: dict[str, Sustained] = field(default_factory=dict)  # Of ours and the peers.
    error: str = ""

    @property
    def peer(self) -> str:
        return min(self.peers, key=self.peers.__getitem__)

    @property
    def ratio(self) -> float:
        return self.peers[self.peer] / self.seconds


@dataclass
class Sweep:
    """Plans for one shape, the planner's own choice first."""

    shape: Shape
    plans: list[tuple[Plan, float]]
    wrong_plans: list[str]
    peer_seconds: float


def measure(
    workload: Workload,
    budget: float,
    tile: str | None = None,
    max_autotune: bool = False,
    sustained: bool = False,
) -> Result:
    result = Result(workload.shape)
    try:
        with graphs.timing_stream(workload.device), workload.stock_precision():
            copies = _rotation(workload)
            result.plan = workload.plan(copies[0], tile)
            ours = workload.ours(tile)
            # Ours goes first, so that it can't inherit memory that holds the right answer.
            output = workload.evaluate(ours, copies[0])
            peers, expected = _working_peers(workload, copies[0])
            if not workload.agrees(output, expected):
                result.error = "the result differs from stock PyTorch's"
                return result
            result.moved_bytes = workload.input_bytes + output.nbytes
            del output, expected

            contenders = {_OURS: ours, **peers}
            if max_autotune:
                contenders[_COMPILED] = _compile(workload, peers, copies[0])
            if sustained:
                result.sustained = graphs.median_sustained(contenders, copies)
                result.peers = {name: it.seconds for name, it in result.sustained.items()}
            else:
                result.peers = graphs.median_seconds(contenders, copies, budget)
    except RuntimeError as error:  # A forced tile that can't run the shape, or no memory for it.
        result.error = str(error).splitlines()[0]
        return result
    result.seconds = result.peers.pop(_OURS)
    result.max_autotune_seconds = result.peers.pop(_COMPILED, None)
    return result


def sweep(workload: Workload, budget: float, limit: int) -> Sweep:
    """Times the `limit` plans that the cost model likes best, for `budget` seconds each."""
    with graphs.timing_stream(workload.device), workload.stock_precision():
        copies = _rotation(workload)
        plans = candidates(**workload.gemm_arguments(copies[0]))[:limit]
        peers, expected = _working_peers(workload, copies[0])
        right, wrong = {}, []
        for plan in plans:
            output = workload.evaluate(workload.ours(plan.plan), copies[0])
            if workload.agrees(output, expected):
                right[plan.plan] = plan
            else:
                wrong.append(plan.plan)
            output.zero_()  # The next plan may get the same memory.
        contenders = {name: workload.ours(name) for name in right} | peers
        seconds = graphs.median_seconds(contenders, copies, budget * len(contenders))
    timed = [(plan, seconds[name]) for name, plan in right.items()]
    return Sweep(workload.shape, timed, wrong, min(seconds[name] for name in peers))


def host_overhead(device: torch.device) -> dict[str, dict[str, float]]:
    """Seconds on the host per call, for a product so small that the GPU is always waiting."""
    a, b, gradient = torch.randn(3, 64, 64, dtype=torch.bfloat16, device=device).unbind()
    x, y = a.clone().requires_grad_(), b.clone().requires_grad_()
    gemm, grad = torch.ops.tilegemm.gemm, torch.autograd.grad
    forward = {_OURS: lambda: gemm(a, b), "torch.mm": lambda: torch.mm(a, b)}
    both = {
        _OURS: lambda: grad(gemm(x, y), (x, y), gradient),
        "torch.mm": lambda: grad(torch.mm(x, y), (x, y), gradient),
    }
    return {
        "forward": timing.median_host_seconds(forward, budget=0.1, calls=100),
        "forward + backward": timing.median_host_seconds(both, budget=0.2, calls=50),
    }


def _rotation(workload: Workload) -> list[Inputs]:
    return workload.make_inputs(graphs.copies_to_rotate(workload.input_bytes, workload.device))


def _working_peers(
    workload: Workload, inputs: Inputs
) -> tuple[dict[str, Expression], torch.Tensor]:
    """The stock expressions that accept these inputs, and the first one's result."""
    working, results = {}, []
    for name, peer in workload.peers().items():
        with contextlib.suppress(RuntimeError, ValueError, TypeError):
            results.append(workload.evaluate(peer, inputs))
            working[name] = peer
    if not working:
        working["plain matmul"] = workload.last_resort
        results.append(workload.evaluate(workload.last_resort, inputs))
    return working, results[0]


def _compile(workload: Workload, peers: dict[str, Expression], inputs: Inputs) -> Expression:
    """The first peer that compiles: addmm with out_dtype does not, in torch 2.11."""
    first, *others = peers.items()
    torch.compiler.reset()
    # Without Inductor's own graphs, since every contender is replayed from ours.
    compiled = torch.compile(first[1], mode="max-autotune-no-cudagraphs", dynamic=False)
    try:
        workload.evaluate(compiled, inputs)
    except RuntimeError:
        if not others:
            raise
        return _compile(workload, dict(others), inputs)
    return compiled
