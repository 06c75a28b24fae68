"""PEFT's adapters keep their meaning under `patch`, on plain weights and on bitsandbytes'."""

import copy
import pickle

import pytest
import torch

from torch_tilegemm import patch, summary, unpatch
from torch_tilegemm._tools.bench.model_jobs import round_to_four_bits

from .models import assert_close, assert_same_step, batch, build, step, twins

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.usefixtures("compiler")

SIZES = {"hidden_size": 64, "intermediate_size": 192, "head_dim": 32}


def config(**options):
    usual = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False}
    return peft.LoraConfig("CAUSAL_LM", **usual | options)


def adapted(bits=16, **options):
    model = build(**SIZES, initializer_range=0.1)
    if bits == 4:
        pytest.importorskip("bitsandbytes")
        round_to_four_bits(model)
    return peft.get_peft_model(model, config(**options))


KINDS = {
    "dropout": {"lora_dropout": 0.3},
    "rsLoRA, with ranks by layer": {
        "use_rslora": True,
        "lora_alpha": 2,  # So rank 1 has the others' scale, and not four times that.
        "rank_pattern": {"k_proj": 1, "up_proj": 7},
    },
    "DoRA": {"use_dora": True, "target_modules": ["q_proj", "up_proj"]},
    "some layers, with a bias": {"target_modules": ["v_proj", "gate_proj"], "lora_bias": True},
    "4 bits": {"bits": 4},
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*lora_bias")
@pytest.mark.parametrize("kind", KINDS)
def test_a_step_is_stock_s(kind):
    with torch._inductor.config.patch(fallback_random=True):  # For eager's masks.
        assert_same_step(*twins(adapted(**KINDS[kind])), loss=1, graphs=None)


@pytest.mark.slow
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_trained_copy_of_the_output_layer_is_fused(when):
    def adapt(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, config(modules_to_save=["lm_head"]))

    model = build(**SIZES, initializer_range=0.1)
    pair = twins(adapt(model)) if when == "before" else [*map(adapt, twins(model))]
    assert_same_step(*pair, loss=1, graphs=None)
    assert "linear_cross_entropy" in summary(pair[0])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Could not find a config")
def test_several_adapters_disabling_merging_and_saving(tmp_path):
    model = adapted(target_modules=["q_proj", "down_proj"])
    model.add_adapter("second", config(r=2, target_modules=["q_proj", "v_proj"]))
    pair, inputs = twins(model), batch()
    for it in pair:
        it.base_model.set_adapter(["default", "second"])
    assert_same_step(*pair, loss=1, graphs=None)

    def loss(it):
        return it(**inputs).loss.detach()

    with pair[0].disable_adapter(), pair[1].disable_adapter():
        assert_close(frozen := loss(pair[0]), loss(pair[1]))
    assert (frozen - loss(pair[0])).abs() > 0.01
    for index, it in enumerate(pair):
        it.save_pretrained(tmp_path / str(index))
    first, second = ((tmp_path / it / "adapter_model.safetensors").read_bytes() for it in "01")
    assert first == second
    assert_close(*(loss(it.merge_and_unload()) for it in pair))


@pytest.mark.slow
def test_what_a_hook_keeps_under_checkpointing_has_its_gradient():
    model, inputs = adapted(), batch()
    model.enable_input_require_grads()
    model.gradient_checkpointing_enable({"use_reentrant": False})

    def gradient(model):
        kept, mlp = [], model.base_model.model.model.layers[0].mlp
        mlp.register_forward_hook(lambda _, __, output: kept.append(output))
        return torch.autograd.grad(model(**inputs).loss, kept[0])

    assert_close(*map(gradient, twins(model)))


@pytest.mark.slow
@pytest.mark.parametrize("bits", [16, 4])
def test_checkpointing_recomputes_no_down_projection(bits):
    model, inputs = adapted(bits), batch()
    model.enable_input_require_grads()
    model.gradient_checkpointing_enable()
    model, stock = twins(model)
    assert_close(step(model, inputs), step(stock, inputs))
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        model(**inputs)
    assert not [it.shape for it in kept if it.numel() == 18 * 192]
    with torch.profiler.profile(record_shapes=True) as profile:
        step(model, inputs)
    calls = [it for it in profile.events() if it.name == "tilegemm::_fused_gemm"]
    # Forward's is the only one whose first operand is as wide as the MLP, but for the sum of gate
    # and up in backward.
    assert sum(it.input_shapes[0] == [18, 192] for it in calls) == 2 * 2


def test_a_wrapper_round_a_patched_model_is_copied_whole():
    model = peft.get_peft_model(patch(build(**SIZES), verbose=False), config())
    twin = copy.deepcopy(model)
    assert type(twin) is type(model) and twin.state_dict().keys() == model.state_dict().keys()
    assert_same_step(twin, unpatch(model), graphs=2, loss=1)


def test_checkpointing_outlives_a_pickle_and_unpatch():
    model = build()
    model.gradient_checkpointing_enable()
    layer = model.model.layers[0]
    function = layer._gradient_checkpointing_func
    patch(model)
    assert pickle.loads(pickle.dumps(layer))._gradient_checkpointing_func.func is function.func
    unpatch(model)
    assert layer._gradient_checkpointing_func is function
