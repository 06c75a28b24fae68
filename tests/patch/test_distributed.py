"""A patched model under DDP and FSDP2 on two gloo processes, against one stock process."""

import copy
import datetime
import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from tests.pytorch.test_distributed import whole
from torch_tilegemm import patch, summary, unpatch

from .models import EXPERTS, assert_close, batch, build, step, uses

pytestmark = pytest.mark.spawns

RANKS = 2
ALL = {"experts": 2, "loss": 1}


def layers(model):
    return list(model.model.layers)


def blocks_and_head(model):
    blocks = [it for layer in layers(model) for it in (layer.mlp.experts, layer.mlp.shared_expert)]
    return [*blocks, model.lm_head]


def as_accelerate_does(model):
    return [*layers(model), model.model.embed_tokens, [model.model.norm, model.lm_head]]


def projections(model):
    return [layer.mlp.shared_expert.up_proj for layer in layers(model)]


def run_rank(rank, store):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=120), RANKS, rank)
    mesh = init_device_mesh("cpu", (RANKS,))
    stock = build("qwen2_moe", **EXPERTS, shared_expert_intermediate_size=8)
    batches = [batch() for _ in range(RANKS)]
    steps = [step(copy.deepcopy(stock), it)[1:] for it in batches]
    gradients = [sum(each) / RANKS for each in zip(*steps, strict=True)]

    def check(model, **wanted):
        for _ in range(2):
            with uses(graphs=None, **wanted):
                found = step(model, batches[rank])[1:]
            assert "were computed" not in summary(model)
            assert_close([whole(it) for it in found], gradients)

    def shard(model, units, **options):
        for unit in (*units(model), model):
            fully_shard(unit, mesh=mesh, **options)
        return model

    ddp = torch.nn.parallel.DistributedDataParallel
    check(ddp(patch(copy.deepcopy(stock)), find_unused_parameters=True), **ALL)
    for units in (layers, blocks_and_head, as_accelerate_does, projections):
        check(patch(shard(copy.deepcopy(stock), units)), **ALL)
        model = shard(patch(copy.deepcopy(stock)), units)
        check(model, **ALL)
    check(unpatch(model))
    check(patch(model), **ALL)

    # To cast its arguments, FSDP copies every container among them.
    casting = MixedPrecisionPolicy(param_dtype=torch.float32)
    check(shard(patch(copy.deepcopy(stock)), blocks_and_head, mp_policy=casting), **ALL)

    # FSDP's hook is lost if a view is changed in place.
    model = shard(patch(copy.deepcopy(stock)), blocks_and_head)
    for layer in layers(model):
        layer.mlp.shared_expert.register_forward_hook(lambda *given: given[-1].mul_(1))
    check(model, **ALL)
    dist.barrier()
    dist.destroy_process_group()
    os._exit(0)  # As in pytorch.test_distributed.py.


def train_adapters(rank, store):
    """Hooks on a layer lie outside its compiled checkpoint, and those on its parts inside."""
    from .test_adapters import adapted

    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=120), RANKS, rank)
    mesh, stock, inputs = init_device_mesh("cpu", (RANKS,)), adapted(), batch()
    stock.gradient_checkpointing_enable({"use_reentrant": False})
    expected = step(copy.deepcopy(stock), inputs)
    for part in ("", "mlp"):
        model = patch(copy.deepcopy(stock), verbose=False)
        for layer in layers(model.base_model.model):
            fully_shard(layer.get_submodule(part), mesh=mesh)
        fully_shard(model, mesh=mesh)
        for _ in range(2):
            assert_close([it if it is None else whole(it) for it in step(model, inputs)], expected)
        assert "a sum of" in summary(model)
        assert ("stays outside the graph" in summary(model)) == bool(part)
    dist.barrier()
    dist.destroy_process_group()
    os._exit(0)


@pytest.mark.release
def test_sharded_adapters_under_checkpointing(tmp_path):
    torch.multiprocessing.spawn(train_adapters, (tmp_path / "store",), nprocs=RANKS)


def test_two_processes_agree_with_one(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store",), nprocs=RANKS)
