import copy
import gc
import inspect
import json
import weakref
from collections import Counter

import numpy as np
import pytest

pytest.importorskip("paddlenlp")

from paddlenlp.peft import LoRAConfig, LoRAModel

from paddle_moe import ops
from paddle_moe.ops.native import library, paddle
from paddle_moe.paddlenlp.acceleration import accelerate
from tests.paddlenlp_plugin.stock_models import EOS, PAD, VOCABULARY, arrays, build, moe_forward
from tests.support.tensors import assert_close

FUSED = {"fuse_attention_qkv": True, "fuse_attention_ffn": True}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
DENSE, MOE = ["Llama", "Qwen2"], ["Mixtral", "Qwen2Moe"]
EXPERT_LAYOUTS = [("Mixtral", {}), ("Qwen2Moe", {}), ("Qwen2Moe", FUSED)]

IDS = np.random.default_rng(1).integers(3, VOCABULARY, (3, 9))
RIGHT = (np.arange(9) < np.array([[9], [4], [7]])).astype(np.int64)
LEFT = RIGHT[:, ::-1].copy()
CAUSAL = np.tri(9, dtype=np.int64)


@pytest.fixture(autouse=True)
def without_gradients():
    with paddle.no_grad():
        yield


@pytest.fixture
def calls(monkeypatch):
    """How often each of our kernels was called."""
    counts = Counter()
    for name in ("attention", "rms_norm", "fused_moe"):

        def counted(*arguments, name=name, op=getattr(library, name)):  # noqa: B008
            counts[name] += 1
            return op(*arguments)

        monkeypatch.setattr(library, name, counted)
    return counts


def pair(family, **options):
    return build(family, **options), accelerate(build(family, **options))


def tensors(inputs):
    return {
        name: paddle.to_tensor(value) if isinstance(value, np.ndarray) else value
        for name, value in inputs.items()
    }


def run(model, input_ids=IDS, **inputs):
    return model(**tensors({"input_ids": input_ids, **inputs}), return_dict=True)


def logits(model, input_ids=IDS, **inputs):
    return run(model, input_ids, **inputs).logits.numpy()


def generate(model, input_ids=IDS, **options):
    paddle.seed(3)
    options = {"decode_strategy": "greedy_search", "max_new_tokens": 5, **options}
    return model.generate(**tensors({"input_ids": input_ids, **options}))[0].tolist()


def expected_logits(model, state, ids=IDS):
    return np.stack([moe_forward(model.config, state, row)[0] for row in ids])


def assert_same_state(actual, expected):
    assert list(actual) == list(expected)
    for name, values in arrays(actual).items():
        np.testing.assert_array_equal(values, expected[name], err_msg=name, strict=True)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("Llama", {}),
        ("Llama", FUSED),
        ("Llama", {**FUSED, "num_key_value_heads": 6, "tie_word_embeddings": True}),
        ("Llama", {"rope_scaling": LLAMA3_ROPE}),
        ("Llama", {"rope_scaling_type": "linear", "rope_scaling_factor": 2}),
        ("Llama", {"rope_scaling_type": "ntk", "rope_scaling_factor": 2}),
        (
            "Llama",
            {
                "rope_scaling_type": "dynamic_ntk",
                "rope_scaling_factor": 2,
                "max_position_embeddings": 6,
            },
        ),
        ("Qwen2", {"max_position_embeddings": 6}),
        ("Qwen2", FUSED),
        ("Qwen2", {"hidden_act": "mish"}),
    ],
)
def test_a_prompt_a_chunk_and_a_token_match_stock(family, options, calls):
    models, caches = pair(family, **options), [None, None]
    positions = np.maximum(LEFT.cumsum(-1) - 1, 0)
    for start, end in (0, 6), (6, 8), (8, 9):
        inputs = {"attention_mask": LEFT[:, :end], "position_ids": positions[:, start:end]}
        stock, ours = (
            run(model, IDS[:, start:end], past_key_values=cache, use_cache=True, **inputs)
            for model, cache in zip(models, caches, strict=True)
        )
        caches = stock.past_key_values, ours.past_key_values
        real = LEFT[:, start:end] == 1
        assert_close(ours.logits.numpy()[real], stock.logits.numpy()[real])
    for expected, actual in zip(caches[0][-1], caches[1][-1], strict=True):
        assert_close(actual.numpy()[LEFT == 1], expected.numpy()[LEFT == 1])
    assert calls == {"attention": 3 * 2, "rms_norm": 3 * 5}


@pytest.mark.parametrize("family", DENSE)
def test_masks_match_stock_and_only_padded_causal_ones_reach_our_op(family, calls):
    stock, ours = pair(family)
    hole, empty = np.ones_like(LEFT), LEFT * np.array([[1], [0], [1]])
    hole[1, 3] = 0
    packed = np.tile(CAUSAL, (3, 1, 1, 1))
    packed[..., 5:, :5] = 0
    everywhere = np.ones_like(LEFT)
    for mask, is_ours, compared in [
        (None, True, everywhere),
        (RIGHT, True, everywhere),
        (LEFT.astype(bool), True, LEFT),
        (LEFT.astype(np.float32), True, LEFT),
        (CAUSAL * LEFT[:, None], True, LEFT),
        ((CAUSAL * RIGHT[:, None])[:, None], True, everywhere),
        (hole, False, everywhere),
        (empty, False, everywhere),
        (np.stack([LEFT[1], RIGHT[1], LEFT[2]]), False, everywhere),
        (packed, False, everywhere),
        (np.ones((3, 9, 9), bool), False, everywhere),
    ]:
        calls.clear()
        actual, expected = (logits(model, attention_mask=mask) for model in (ours, stock))
        assert_close(actual[compared == 1], expected[compared == 1])
        assert ("attention" in calls) == is_ours


@pytest.mark.parametrize("cached", [3, 6, 8])
def test_padding_on_the_right_after_a_cache(cached):
    def continued(model):
        first = run(model, IDS[:, :cached], attention_mask=RIGHT[:, :cached], use_cache=True)
        cache = first.past_key_values
        return logits(model, IDS[:, cached:], attention_mask=RIGHT, past_key_values=cache)

    stock, ours = pair("Llama")
    assert_close(continued(ours), continued(stock))


@pytest.mark.parametrize(
    ("family", "options", "inputs"),
    [
        ("Llama", {"alibi": True}, {}),
        ("Llama", {"use_flash_attention_for_generation": True}, {"attention_mask": LEFT}),
        ("Llama", {}, {"output_attentions": True}),
        ("Qwen2", {}, {"attn_mask_startend_row_indices": np.full((3, 1, 9), 9, np.int32)}),
        ("Qwen2", {"attention_dropout": 0.5}, {}),
    ],
)
def test_what_our_attention_lacks_takes_paddles_path(family, options, inputs, calls):
    results = []
    for model in pair(family, **options):
        model.train()
        paddle.seed(0)
        outputs = run(model, **inputs)
        results.append(tuple(t.numpy() for t in (outputs.logits, *(outputs.attentions or ()))))
    assert_close(results[1], results[0])
    assert "attention" not in calls


def test_positions_may_pass_the_token_count_but_not_the_rope_table():
    stock, ours = pair("Llama")
    positions = np.arange(9)[None]
    assert_close(logits(ours, position_ids=positions + 23), logits(stock))
    for shift in (24, -33):
        with pytest.raises(ValueError, match="gives the model 32 positions"):
            run(ours, position_ids=positions + shift)


def test_float64_takes_paddles_path(calls):
    stock, ours = (model.to(dtype="float64") for model in pair("Qwen2"))
    np.testing.assert_array_equal(logits(ours), logits(stock))
    assert not calls


def test_attention_takes_paddles_path_under_amp(calls, monkeypatch):
    # On CPU, auto_cast does nothing.
    monkeypatch.setattr(paddle, "is_autocast_enabled", lambda: True)
    stock, ours = pair("Llama")
    assert_close(logits(ours), logits(stock))
    assert "attention" not in calls


@pytest.mark.parametrize("family", DENSE)
@pytest.mark.parametrize("recompute", [False, True])
def test_gradients_match_stock(family, recompute):
    gradients = []
    for model in pair(family):
        model.train()
        if recompute:
            model.recompute_enable()
        with paddle.enable_grad():
            run(model, attention_mask=RIGHT, labels=IDS).loss.backward()
        gradients.append({name: p.grad for name, p in model.named_parameters()})
    assert_same_state(gradients[1], arrays(gradients[0]))


def test_a_frozen_model_uses_our_ops_until_an_input_needs_a_gradient(calls, rng):
    values, gradients = rng.standard_normal((2, 4, 60), np.float32), []
    for model in pair("Llama"):
        for parameter in model.parameters():
            parameter.stop_gradient = True
        embeddings = paddle.to_tensor(values, stop_gradient=False)
        with paddle.enable_grad():
            run(model, None, inputs_embeds=embeddings).logits.sum().backward()
        gradients.append(embeddings.grad.numpy())
    np.testing.assert_array_equal(*gradients)
    assert not calls
    with paddle.enable_grad():
        run(model, None, inputs_embeds=values)
    assert calls == {"attention": 2, "rms_norm": 5}


def test_hooks_and_lora_on_linear_layers_still_apply(calls):
    results = []
    for model in pair("Llama"):
        paddle.seed(0)
        wrapped = LoRAModel(model, LoRAConfig(target_modules=[".*q_proj", ".*up_proj"], r=2))
        for name, parameter in wrapped.named_parameters():
            if "lora_B" in name:
                parameter.set_value(paddle.randn(parameter.shape) / 8)
        model.llama.layers[0].self_attn.v_proj.register_forward_post_hook(lambda _, __, y: -y)
        results.append(logits(model))
    assert_close(results[1], results[0])
    assert calls["attention"] == 2


def test_the_old_cache_is_freed_when_the_config_asks():
    model = accelerate(build("Llama", immediate_clear_past_key_value=True))
    cache = run(model, use_cache=True).past_key_values
    run(model, IDS[:, :1], past_key_values=cache)
    assert not any(tensor._is_initialized() for layer in cache for tensor in layer)


@pytest.mark.parametrize("family", DENSE)
def test_generate_matches_stock(family):
    stock, ours = pair(family)
    for options in [
        {"attention_mask": LEFT},
        {"attention_mask": RIGHT},
        {"attention_mask": LEFT, "decode_strategy": "sampling", "top_k": 8},
        {"attention_mask": LEFT, "decode_strategy": "beam_search", "num_beams": 3},
    ]:
        assert generate(ours, **options) == generate(stock, **options)


def test_generate_without_a_mask_skips_padding_unless_it_is_also_an_end_token():
    stock, ours = pair("Llama")
    padded = np.where(LEFT, IDS, PAD)
    assert generate(ours, padded) == generate(stock, padded, attention_mask=LEFT)
    ends = {"eos_token_id": [EOS, PAD]}
    unmasked = generate(stock, padded, attention_mask=np.ones_like(LEFT), **ends)
    assert generate(ours, padded, **ends) == unmasked


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *EXPERT_LAYOUTS,
        ("Mixtral", {"sliding_window": 3}),
        ("Mixtral", {"sliding_window": 20, "hidden_act": "gelu"}),
        ("Mixtral", {"hidden_act": "relu"}),
        ("Qwen2Moe", {"norm_topk_prob": True, "hidden_act": "gelu_new"}),
    ],
)
def test_moe_models_match_numpy(family, options):
    model = build(family, **options)
    state = arrays(model.state_dict())
    assert accelerate(model) is model
    prompts = [ids[real == 1] for ids, real in zip(IDS, LEFT, strict=True)]
    for with_gradients in (False, True):
        with paddle.set_grad_enabled(with_gradients):
            actual = logits(model, attention_mask=LEFT)
        for row, prompt in zip(actual, prompts, strict=True):
            assert_close(row[-len(prompt) :], expected_logits(model, state, [prompt])[0])

    continuations = generate(model, attention_mask=LEFT, eos_token_id=VOCABULARY)
    for prompt, new in zip(prompts, continuations, strict=True):
        expected = expected_logits(model, state, [[*prompt, *new[:-1]]])[0]
        assert new == expected[-len(new) :].argmax(-1).tolist()


@pytest.mark.parametrize("family", MOE)
def test_moe_beam_search_is_the_same_with_and_without_a_cache(family, calls):
    model = accelerate(build(family))
    options = {"decode_strategy": "beam_search", "num_beams": 2}
    assert generate(model, **options) == generate(model, use_cache=False, **options)
    assert calls["attention"] == calls["fused_moe"] > 0


@pytest.mark.parametrize("family", MOE)
def test_router_logits_and_the_auxiliary_loss(family):
    model = accelerate(build(family, num_hidden_layers=1))
    model.train()
    with paddle.enable_grad():
        outputs = run(model, attention_mask=RIGHT, labels=IDS, output_router_logits=True)
    state, real = arrays(model.state_dict()), RIGHT.ravel() == 1
    expected = np.concatenate([moe_forward(model.config, state, row)[1][0] for row in IDS])[real]
    assert_close(outputs.router_logits[0].numpy()[real], expected)

    scores = np.exp(expected) / np.exp(expected).sum(-1, keepdims=True)
    _, chosen = ops.reference.route(expected, model.config.num_experts_per_tok)
    load = np.bincount(chosen.ravel(), minlength=scores.shape[1]) / len(scores)
    assert_close(outputs.aux_loss.numpy(), np.array(len(load) * load @ scores.mean(0)))

    outputs.aux_loss.backward()
    (router,) = (p for name, p in model.named_parameters() if name.endswith(".gate.weight"))
    assert np.abs(router.grad.numpy()).min() > 0


@pytest.mark.parametrize(("family", "options"), EXPERT_LAYOUTS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_state_dict_is_unchanged(family, options, dtype):
    model = build(family, **options).to(dtype=dtype)
    before = arrays(model.state_dict())
    assert_same_state(accelerate(model).state_dict(), before)
    assert_same_state(accelerate(model).state_dict(), before)
    assert sum(p.size for p in model.parameters()) == sum(a.size for a in before.values())


@pytest.mark.parametrize(("family", "options"), EXPERT_LAYOUTS)
def test_loaded_weights_take_effect(family, options):
    model = accelerate(build(family, **options))
    for seed, load in enumerate([model.set_state_dict, model.set_dict, model.load_dict], 1):
        state = build(family, seed=seed, **options).state_dict()
        assert load(arrays(state) if seed % 2 else state) == ([], [])
        assert_same_state(model.state_dict(), arrays(state))
        assert_close(logits(model), expected_logits(model, arrays(state)))


def test_loading_through_a_wrapper_reports_what_does_not_fit():
    wrapper = paddle.nn.Sequential(accelerate(build("Mixtral")))
    before = arrays(wrapper.state_dict())
    state = arrays(paddle.nn.Sequential(build("Mixtral", seed=1)).state_dict())
    absent, misshapen = (
        f"0.mixtral.layers.1.block_sparse_moe.experts.3.{name}.weight" for name in ("w1", "w2")
    )
    given = state | {misshapen: state[misshapen].T}
    del given[absent]
    with pytest.warns(UserWarning, match="Skip loading"):
        assert wrapper.set_state_dict(given) == ([absent, misshapen], [misshapen])
    assert_same_state(wrapper.state_dict(), state | {k: before[k] for k in (absent, misshapen)})


def test_weights_changed_in_place_take_effect():
    model = accelerate(build("Mixtral"))
    state = arrays(model.state_dict())
    assert_close(logits(model), expected_logits(model, state))
    name = "mixtral.layers.0.block_sparse_moe.experts.1.w3.weight"
    state[name] = -state[name]
    entry = model.state_dict()[name]
    entry.set_value(state[name])
    np.testing.assert_array_equal(entry.numpy(), state[name])
    model.mixtral.layers[1].block_sparse_moe.experts.down.scale_(2.0)
    for expert in range(5):
        state[f"mixtral.layers.1.block_sparse_moe.experts.{expert}.w2.weight"] *= 2
    assert_close(logits(model), expected_logits(model, state))


@pytest.mark.parametrize(("family", "options"), [("Llama", {}), *EXPERT_LAYOUTS])
@pytest.mark.parametrize("safe_serialization", [False, True])
@pytest.mark.parametrize("max_shard_size", ["1GB", "100KB"])
def test_stock_loads_what_is_saved(family, options, safe_serialization, max_shard_size, tmp_path):
    model = build(family, **options)
    stock_class, state = type(model), arrays(model.state_dict())
    accelerate(model).save_pretrained(
        str(tmp_path), safe_serialization=safe_serialization, max_shard_size=max_shard_size
    )
    assert bool(list(tmp_path.glob("*.index.json"))) == (max_shard_size == "100KB")
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["architectures"] == [stock_class.__name__]
    assert_same_state(stock_class.from_pretrained(str(tmp_path), **options).state_dict(), state)


def test_a_deep_copy_is_independent(calls):
    model = accelerate(build("Qwen2Moe"))
    before, twin = logits(model), copy.deepcopy(model)
    state = arrays(build("Qwen2Moe", seed=1).state_dict())
    twin.set_state_dict(state)
    calls.clear()
    assert_close(logits(twin), expected_logits(twin, state))
    assert calls == {"attention": 2, "rms_norm": 5, "fused_moe": 2}
    np.testing.assert_array_equal(logits(model), before)


# Of PaddleNLP's attention layers, only Llama's can be traced with open sizes.
@pytest.mark.parametrize(
    ("family", "options", "shape"),
    [("Llama", {}, [None, None]), ("Mixtral", {"sliding_window": 3}, IDS.shape)],
)
def test_an_exported_model_gives_the_same_logits(family, options, shape, tmp_path):
    model = accelerate(build(family, **options))
    expected, path = logits(model), str(tmp_path / "model")
    spec = [paddle.static.InputSpec(shape, "int64")]
    paddle.jit.save(paddle.jit.to_static(model, input_spec=spec, full_graph=True), path)
    assert_close(paddle.jit.load(path)(paddle.to_tensor(IDS)).numpy(), expected)


def test_other_models_are_unaffected(calls):
    stock, _ = pair("Llama")
    logits(stock)
    assert not calls


def test_the_old_experts_are_freed_and_frozen_ones_stay_frozen():
    model = build("Mixtral")
    blocks = [layer.block_sparse_moe for layer in model.mixtral.layers]
    for parameter in blocks[0].experts.parameters():
        parameter.stop_gradient = True
    old = weakref.ref(blocks[0].experts[0].w1.weight)
    gc.disable()
    try:
        accelerate(model)
        assert old() is None
    finally:
        gc.enable()
    assert [block.experts.gate_up.stop_gradient for block in blocks] == [True, False]


@pytest.mark.parametrize("head", ["Model", "ForCausalLM"])
def test_the_signature_that_trainer_reads_is_kept(head):
    stock, ours = pair("Mixtral", head=head)
    assert inspect.signature(ours.forward) == inspect.signature(stock.forward)


@pytest.mark.parametrize("head", ["Model", "ForTokenClassification"])
def test_other_heads(head, calls):
    stock, ours = pair("Qwen2", head=head)
    assert_close(run(ours)[0].numpy(), run(stock)[0].numpy())
    assert calls["attention"] == 2


def last_experts(model):
    return model.qwen2_moe.layers[-1].mlp.experts


def subclass_attention(model):
    attention = model.qwen2_moe.layers[-1].self_attn
    attention.__class__ = type("Custom", (type(attention),), {"forward": lambda self, x: x})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda m: setattr(m.config, "tensor_parallel_degree", 2), "tensor_parallel_degree is 2"),
        (lambda m: setattr(m.config, "sequence_parallel", True), "sequence_parallel"),
        (lambda m: last_experts(m).__setitem__(2, None), "expert parallelism .*1.mlp.experts.2"),
        (lambda m: last_experts(m).to(dtype="float64"), "got float64"),
        (lambda m: last_experts(m)[1].up_proj.weight._clear_data(), "has no values"),
        (subclass_attention, "layers.1.self_attn is a Custom"),
    ],
)
def test_a_refused_model_is_left_alone(spoil, message):
    model = build("Qwen2Moe")
    spoil(model)
    before = [type(layer) for layer in model.sublayers(include_self=True)]
    with pytest.raises((TypeError, ValueError), match=message):
        accelerate(model)
    assert [type(layer) for layer in model.sublayers(include_self=True)] == before


def test_an_unknown_class_is_refused():
    with pytest.raises(TypeError, match="got Linear"):
        accelerate(paddle.nn.Linear(2, 2))


def test_experts_with_a_hook_run_one_after_another():
    model = build("Qwen2Moe")
    state = arrays(model.state_dict())
    last_experts(model)[3].up_proj.register_forward_post_hook(lambda _, __, y: 2 * y)
    state["qwen2_moe.layers.1.mlp.experts.3.up_proj.weight"] *= 2
    assert_close(logits(accelerate(model)), expected_logits(model, state))
