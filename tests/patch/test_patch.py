"""`patch` on transformers' models, against the same models without it."""

import copy
import gc
import inspect
import pickle

import pytest
import torch

from torch_tilegemm import patch, summary, unpatch

from .models import (
    EXPERTS,
    WORDS,
    assert_close,
    assert_same_step,
    batch,
    build,
    step,
    transformers,
    twins,
    uses,
)

pytestmark = pytest.mark.usefixtures("compiler")

DENSE, SPARSE = {"graphs": 2, "loss": 1}, {"graphs": 2, "experts": 2, "loss": 1}
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
FAMILIES = {
    "llama": ({}, DENSE),
    "qwen2": ({"tie_word_embeddings": True}, DENSE),
    "gemma2": ({"final_logit_softcapping": 1.7}, DENSE),
    "phi3": ({}, DENSE),
    "granite": ({"logits_scaling": 3.0}, DENSE),
    # The hook that collects the routers' logits reads a context variable, which breaks the graph.
    "mixtral": ({"num_local_experts": 4, "output_router_logits": True}, SPARSE | {"graphs": None}),
    "qwen2_moe": (EXPERTS | {"shared_expert_intermediate_size": 8}, SPARSE),
    "qwen3_moe": (EXPERTS, SPARSE),
    "gpt_oss": ({"num_local_experts": 4, "experts_implementation": "batched_mm"}, DENSE),
    "gpt2": ({"resid_pdrop": 0, "attn_pdrop": 0, "embd_pdrop": 0}, DENSE),
    "roberta": ({"is_decoder": True} | NO_DROPOUT, DENSE),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_families(family, device):
    options, wanted = FAMILIES[family]
    torch.use_deterministic_algorithms(False)  # transformers' own experts count with atomics.
    assert_same_step(*twins(build(family, **options).to(device)), **wanted)


@pytest.mark.spawns
@pytest.mark.parametrize("family", ["llama", pytest.param("qwen3_moe", marks=pytest.mark.release)])
def test_through_inductor(family, monkeypatch):
    monkeypatch.setattr("torch_tilegemm._patch.compiled.INDUCTOR_DEVICES", {"cpu"})
    model, stock = twins(build(family, **FAMILIES[family][0]))
    assert_same_step(model, stock, **FAMILIES[family][1])
    assert "x backward: a product" in summary(model) and "op by op" not in summary(model)


def test_the_summary_says_what_ran(capsys):
    model = patch(build())
    assert "has not run" in summary(model) and capsys.readouterr().out == ""
    for _ in range(2):
        step(model, batch())
    assert capsys.readouterr().out == summary(model) + "\n"
    lines = [line.strip() for line in summary(model).splitlines()]
    assert lines[:3] == ["torch_tilegemm.patch(LlamaForCausalLM):", "model.layers.*", "compiled"]
    assert "1 x forward: a pair of products with sigmoid, mul" in lines
    assert lines[-2:] == ["lm_head", "fused with the loss, by linear_cross_entropy"]
    assert summary(unpatch(model)) == "LlamaForCausalLM is not patched"


def test_logits_are_in_their_place_and_keep_their_values():
    (model, stock), inputs = twins(build()), batch()
    wanted, output = stock(**inputs), model(**inputs)
    as_tuple = model(**inputs, return_dict=False)
    output.loss.backward()
    torch.optim.SGD(model.parameters(), 1.0).step()
    assert_close([*output[:2], *as_tuple[:2]], [*wanted[:2], *wanted[:2]])


def test_the_loss_is_fused_in_evaluation_and_outside_the_model():
    (model, stock), inputs = twins(build().eval()), batch()

    def outside(it):
        logits = it(inputs["input_ids"]).logits[:, :-1].transpose(1, 2)
        return torch.nn.functional.cross_entropy(logits, inputs["labels"][:, 1:])

    with torch.no_grad(), uses(loss=2):
        assert_close([model(**inputs).loss, outside(model)], [outside(stock)] * 2)


def test_deep_models_share_one_graph_and_fill_the_kv_cache():
    inputs, counts = batch(), torch._dynamo.utils.counters["stats"]
    model, stock = twins(build(num_hidden_layers=10))
    before = counts["unique_graphs"]
    with uses(graphs=10, loss=1):
        output = model(**inputs)
    assert counts["unique_graphs"] == before + 1
    caches = [it[2].layers for it in (output, stock(**inputs))]
    assert_close(*([(it.keys, it.values) for it in layers] for layers in caches))
    for length in (5, 7, 12):
        assert_same_step(model, stock, batch(length=length), graphs=10, loss=1)
    assert counts["unique_graphs"] == before + 2


def test_a_new_output_layer_is_fused_too():
    model, stock = twins(build())
    for it in (model, stock):
        torch.manual_seed(0)
        it.resize_token_embeddings(WORDS + 5, mean_resizing=False)
    assert_same_step(model, stock, **DENSE)


def test_a_second_derivative_names_unpatch():
    model = patch(build(attn_implementation="eager"), verbose=False, keep_logits=True)
    with pytest.raises(RuntimeError, match="unpatch"):
        torch.autograd.grad(
            model(**batch()).loss, model.model.embed_tokens.weight, create_graph=True
        )


def test_kept_logits_take_gradients():
    inputs, outcomes = batch(), []
    for model in twins(build("gemma2", final_logit_softcapping=1.7), keep_logits=True):
        output = model(**inputs)
        (output.loss + output.logits.square().mean()).backward()
        outcomes.append([output.loss, output.logits, *(it.grad for it in model.parameters())])
    assert_close(*outcomes)


@pytest.mark.parametrize(
    "extra",
    [{"num_items_in_batch": 50}, {"shift_labels": torch.arange(18).view(2, 9), "ignore_index": 4}],
    ids=["count", "shifted"],
)
def test_arguments_of_the_loss(extra):
    assert_same_step(*twins(build()), batch() | extra, **DENSE)


def test_generate_state_dict_and_signature():
    model, stock = twins(build("qwen2_moe", **FAMILIES["qwen2_moe"][0]).eval())
    prompt = batch()["input_ids"]
    assert torch.equal(*(it.generate(prompt, max_new_tokens=5) for it in (model, stock)))
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    assert repr(model) == repr(stock) and isinstance(model, type(stock))


def test_unpatch_leaves_no_trace():
    model, stock = twins(build())
    patch(model, verbose=False)
    assert_same_step(model, stock, **DENSE)
    assert unpatch(model) is model
    assert_same_step(model, stock)
    for ours, theirs in zip(model.modules(), stock.modules(), strict=True):
        assert type(ours) is type(theirs) and vars(ours).keys() == vars(theirs).keys()


def test_a_wrapped_forward_outlives_the_patch():
    """accelerate wraps it so, for mixed precision."""
    model, stock = twins(build())
    model.forward = torch.autocast("cpu", enabled=False)(model.forward)
    assert_same_step(model, stock, **DENSE)
    assert_same_step(unpatch(model), stock)


def test_other_instances_are_stock():
    model, stock = twins(build())
    with uses():
        step(stock, batch())
        step(type(model)(model.config), batch())


def test_copies_use_their_own_weights():
    model, stock = twins(build())
    copied, pickled = copy.deepcopy(model), pickle.dumps(model)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
    assert_same_step(copied, stock, **DENSE)
    assert b"tilegemm" not in pickled
    assert_same_step(pickle.loads(pickled), stock)


@pytest.mark.gpu
def test_replicas_use_their_own_weights():
    model, stock = twins(build().cuda())
    (replica,) = torch.nn.parallel.replicate(model, [0])
    for layer in replica.model.layers:
        layer.mlp.up_proj.weight = 2 * layer.mlp.up_proj.weight
    for layer in stock.model.layers:
        layer.mlp.up_proj.weight.data *= 2
    inputs = batch("cuda")
    with uses(loss=1):
        assert_close(replica(**inputs).loss, stock(**inputs).loss)


def test_patching_on_the_meta_device_keeps_the_random_state():
    stock = build("qwen3_moe", **EXPERTS)
    state = torch.get_rng_state()
    with torch.device("meta"), torch.inference_mode():
        model = patch(copy.deepcopy(stock).to("meta"), verbose=False)
    assert torch.equal(state, torch.get_rng_state())
    model.load_state_dict(copy.deepcopy(stock.state_dict()), assign=True)
    model.model.rotary_emb = stock.model.rotary_emb
    assert_same_step(model, stock, **SPARSE)


def double_output(module):
    module.register_forward_hook(lambda _, __, output: 2 * output)


def double_gradient(module):
    module.register_full_backward_hook(lambda _, gradients, __: (2 * gradients[0],))


def add_bias(module):
    module.bias = torch.nn.Parameter(torch.linspace(0, 1, module.out_features))


def replace_forward(module):
    module.forward = lambda x: 2 * x @ module.weight.T


def parametrize(module):
    torch.nn.utils.parametrize.register_parametrization(module, "weight", torch.nn.Tanh())


class Doubling(torch.Tensor):
    """Like a quantised weight, it means something else to `linear` than its values say."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
        return 2 * result if function is torch.nn.functional.linear else result


def subclass_weight(module):
    weight = module.weight.detach().as_subclass(Doubling)
    del module.weight
    module.weight = weight


@pytest.mark.parametrize(
    "change",
    [double_output, double_gradient, add_bias, replace_forward, parametrize, subclass_weight],
)
def test_changed_layers_keep_working(change):
    model, stock = twins(build())
    for it in (model, stock):
        change(it.model.layers[0].mlp.up_proj)
        change(it.lm_head)
    inputs = batch()
    assert_close(step(model, inputs), step(stock, inputs))
    is_fused = change in (double_output, add_bias)
    assert ("by linear_cross_entropy" in summary(model)) == is_fused


def test_a_changed_activation_or_loss_function_keeps_working():
    model, stock = twins(build("qwen2_moe", **FAMILIES["qwen2_moe"][0]))
    assert_same_step(model, stock, **SPARSE)
    for it in (model, stock):
        it.model.layers[0].mlp.experts.act_fn = torch.nn.ReLU()
        double_output(it.model.layers[1].mlp.shared_expert.act_fn)
        it.loss_function = lambda logits, *_, **__: logits.square().mean()
    assert_same_step(model, stock, graphs=2, experts=2)
    assert "its logits were computed" in summary(model)


def test_experts_with_a_forward_of_their_own_are_left():
    model = build("qwen3_moe", **EXPERTS)

    class Capped(type(model.model.layers[0].mlp.experts)):
        def forward(self, x, index, shares):
            return super().forward(x, index, shares * (torch.arange(len(x)) < 4)[:, None])

    for layer in model.model.layers:
        layer.mlp.experts.__class__ = Capped
    assert_same_step(*twins(model), **DENSE)


def test_torch_func_runs_the_stock_code():
    inputs, gradients = batch(), []
    for model in twins(build(attn_implementation="eager")):
        call = torch.func.grad(
            lambda it, m=model: torch.func.functional_call(m, it, (), inputs).loss
        )
        gradients.append(call(dict(model.named_parameters())))
    assert_close(*gradients)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    model, stock = twins(build("qwen2_moe", **FAMILIES["qwen2_moe"][0]))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(model, stock, graphs=4 - 2 * reentrant, experts=4, loss=1)


@pytest.mark.parametrize("family", ["gemma2", "qwen3_moe"])
def test_autocast(family, device):
    options = FAMILIES[family][0] | {"num_experts_per_tok": 4}  # So no rounding changes a route.
    model, stock = twins(build(family, **options, experts_implementation="eager").to(device))
    inputs = batch(device, 64)
    exact = step(copy.deepcopy(stock), inputs)
    with torch.autocast(device.type, torch.bfloat16), uses(**FAMILIES[family][1]):
        outcomes = step(model, inputs), step(stock, inputs)
    assert outcomes[0][0].dtype == torch.float32
    ours, theirs = (sum(map(torch.dist, it, exact)) for it in outcomes)
    assert ours < 1.5 * theirs


@pytest.mark.parametrize("family", ["gemma2", "qwen3_moe"])
def test_compiles_into_one_graph(family, device, compiler):
    torch.use_deterministic_algorithms(False)
    model, stock = twins(build(family, **FAMILIES[family][0], use_cache=False).to(device))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    inputs = batch(device)
    assert_close(step(compiled, inputs), step(stock, inputs))
    assert type(compiled(**inputs).logits).__name__ == "LazyLogits"


def test_compiles_with_checkpointing_and_with_a_break_before_the_loss(compiler, monkeypatch):
    model, stock = twins(build(use_cache=False))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    losses, inputs = transformers.loss.loss_utils, batch()
    monkeypatch.setattr(
        losses, "fixed_cross_entropy", torch.compiler.disable(losses.fixed_cross_entropy)
    )
    compiled = torch.compile(model, backend="aot_eager")
    assert_close(step(compiled, inputs), step(stock, inputs))


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    ("targets", "wanted"),
    [("all-linear", DENSE), (["lm_head"], {})],
    ids=["layers", "head"],
)
def test_lora(targets, wanted, when):
    peft = pytest.importorskip("peft")

    def adapt(model):
        torch.manual_seed(0)
        config = peft.LoraConfig("CAUSAL_LM", target_modules=targets, init_lora_weights=False)
        return peft.get_peft_model(model, config)

    pair = twins(adapt(build())) if when == "before" else map(adapt, twins(build()))
    assert_same_step(*pair, **wanted)


@pytest.mark.slow
def test_trainer(tmp_path):
    """With accumulation over batches that count different numbers of tokens."""
    pytest.importorskip("accelerate")
    data = [{name: it[0] for name, it in batch().items()} for _ in range(12)]
    arguments = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=3,
        num_train_epochs=2,
        optim="sgd",
        learning_rate=0.1,
        use_cpu=True,
        disable_tqdm=True,
    )

    def score(prediction):
        assert prediction.predictions.shape == (12, 9, WORDS)
        return {"logit": prediction.predictions.mean()}

    def train(model):
        trainer = transformers.Trainer(
            model, arguments, train_dataset=data, eval_dataset=data, compute_metrics=score
        )
        loss, metrics = trainer.train().training_loss, trainer.evaluate()
        trainer.save_model()
        saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        assert saved.config.architectures == ["LlamaForCausalLM"]
        return loss, metrics["eval_loss"], metrics["eval_logit"], saved.state_dict()

    model, stock = twins(build())
    with uses(graphs=2 * 12, loss=12 + 2):
        ours = train(model)
    assert_close(ours, train(stock))


def test_float8_spares_the_output_layer_and_routers():
    model = build("qwen2_moe", **FAMILIES["qwen2_moe"][0])
    for layer in model.model.layers:
        layer.mlp.second_opinion = torch.nn.Linear(16, 4)
    stock = copy.deepcopy(model)
    patch(model, precision="float8", verbose=False)
    inputs = batch()
    assert_close(step(model, inputs), step(stock, inputs))
    said = " ".join(summary(model).split())
    assert (
        "q_proj has precision 'float8'" in said and "lm_head left: it is the output layer" in said
    )
    assert "second_opinion left: it is a router" in said
    assert "1 x a gated MLP in float8" in said and "5 x a linear layer in float8" in said
    assert_same_step(unpatch(model), stock)


def test_a_step_that_compiles_leaves_nothing_of_its_graph():
    """A node of it would insist on the embedding's old shape."""
    model, stock = twins(build(tie_word_embeddings=True))
    gc.disable()
    try:
        assert_same_step(model, stock, **DENSE)
        for each in (model, stock):
            torch.manual_seed(0)
            each.resize_token_embeddings(WORDS + 8, mean_resizing=False)
        assert_same_step(model, stock, **DENSE)
    finally:
        gc.enable()
