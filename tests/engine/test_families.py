"""Tiny models against what transformers gave for them."""

import numpy as np
import pytest

from paddle_moe import LLM, SamplingParams
from paddle_moe.checkpoint.zoo import describe, families, family_of
from paddle_moe.config import CheckpointError, Config
from paddle_moe.decoder.rope import read_rope
from paddle_moe.ops.native import paddle
from tests.support import tiny_models
from tests.support.tensors import run
from tests.support.tiny_configs import stored_config
from tests.support.tiny_models import PROMPT, STORED_POSITIONS

EXPECTED = tiny_models.expectations()


def error_of(llm, name):
    """The largest error of any logit, as a share of the largest logit."""
    expected = EXPECTED[f"{name}.logits"]
    return np.abs(llm.logits(PROMPT)[STORED_POSITIONS] - expected).max() / np.abs(expected).max()


@pytest.mark.parametrize("name", tiny_models.CONFIGS)
def test_logits_and_greedy_answer_in_float32(model_folder, backend, name):
    llm = LLM(model_folder(name), dtype="float32")
    assert error_of(llm, name) < 1e-4
    [answer] = llm.generate([PROMPT], SamplingParams(tiny_models.GREEDY_TOKENS, ignore_eos=True))
    assert answer.token_ids == EXPECTED[f"{name}.greedy"].tolist()


@pytest.mark.parametrize(
    ("name", "options", "lowest", "highest"),
    [
        ("llama", {}, 1e-5, 2e-3),
        ("granite", {}, 1e-5, 2e-3),
        ("granite", {"kv_cache_dtype": "float32"}, 0, 1e-5),
        ("llama", {"dtype": "bfloat16"}, 2e-3, 5e-2),
        ("llama_biased", {"dtype": "bfloat16", "kv_cache_dtype": "float32"}, 0, 1e-5),
        ("granite", {"quant_type": "a8w8"}, 2e-3, 8e-2),
        ("deepseek_v2_lite", {}, 1e-5, 2e-3),
    ],
)
@pytest.mark.cpu_only
def test_each_precision_loses_what_it_should(model_folder, backend, name, options, lowest, highest):
    assert lowest <= error_of(LLM(model_folder(name), **options), name) < highest


@pytest.mark.cpu_only
def test_a8w8_equals_transformers_with_the_same_rounding(model_folder, backend):
    llm = LLM(model_folder("llama3"), dtype="float32", quant_type="a8w8")
    # Tokens one by one: a key weight of this model lies on a rounding tie, and may go either way.
    actual = [llm.logits([token]) for token in PROMPT[:8]]
    np.testing.assert_allclose(actual, EXPECTED["llama3.a8w8_logits"], atol=1e-4)


def test_paddles_default_dtype_has_no_effect(model_folder):
    paddle.set_default_dtype("float16")
    try:
        assert error_of(LLM(model_folder("granite"), dtype="float32"), "granite") < 1e-4
    finally:
        paddle.set_default_dtype("float32")


@pytest.mark.parametrize("name", tiny_models.LONG_CONTEXT_CONFIGS)
def test_rope_at_position_131071(name):
    rope = read_rope(Config(tiny_models.LONG_CONTEXT_CONFIGS[name], name), 128)
    # PyTorch's pow is right only to the last place, and that place shows this far along.
    frequencies = EXPECTED[f"frequencies.{name}"]
    np.testing.assert_array_max_ulp(np.float32(rope.frequencies), frequencies, 1)
    table = run("rope_table", np.array([131071]), frequencies, rope.scale)
    np.testing.assert_allclose(table[0], EXPECTED[f"rope.{name}"], atol=1e-6)


@pytest.mark.parametrize(
    ("context", "used", "unused"),
    [(1024, "short_factor", "long_factor"), (1025, "long_factor", "short_factor")],
)
def test_the_context_chooses_longropes_factors(tmp_path, context, used, unused):
    """The factors that transformers used are given under the name that should be read."""
    given = tiny_models.CONFIGS["phi3"]["rope_scaling"]
    scaling = {"type": "su", used: given["short_factor"], unused: given["long_factor"]}
    folder = tiny_models.write("phi3", tmp_path, config={"rope_scaling": scaling})
    assert error_of(LLM(folder, dtype="float32", total_max_length=context), "phi3") < 1e-4


def test_longropes_default_context_is_the_short_one(model_folder):
    with pytest.raises(ValueError, match="total_max_length allows 1024"):
        LLM(model_folder("phi3")).logits([0] * 1025)


@pytest.mark.parametrize("name", tiny_models.CONFIGS)
def test_decode_gives_the_bits_of_prefill(model_folder, name):
    """Prefill is compared with transformers above, element by element."""
    llm = LLM(model_folder(name), max_step_tokens=1)
    np.testing.assert_array_equal(llm.logits(PROMPT), LLM(model_folder(name)).logits(PROMPT))


def test_every_family_has_a_tiny_model():
    types = {stored_config(name)["model_type"] for name in tiny_models.CONFIGS}
    covered = {family_of(Config({"model_type": model_type}, "")) for model_type in types}
    # transformers lacks these: see tests/training and test_layouts.py.
    assert covered | {"bigmac", "kimi_k2"} == set(families())


@pytest.mark.parametrize("name", ["qwen3_moe", "deepseek_v3", "ernie4_5_moe"])
def test_stacked_experts_and_prediction_layers(model_folder, tmp_path, name):
    tensors = tiny_models.weights(name)
    experts = "model.layers.1.mlp.experts."
    count = sum(key.startswith(experts) for key in tensors) // 3
    gate, up, down = (
        np.stack([tensors.pop(f"{experts}{index}.{part}_proj.weight") for index in range(count)])
        for part in ("gate", "up", "down")
    )
    tensors |= {f"{experts}gate_up_proj": np.hstack([gate, up]), f"{experts}down_proj": down}
    extra = {"deepseek_v3": "model.layers.2.eh_proj.weight", "ernie4_5_moe": "model.mtp_block.0.x"}
    if name in extra:
        tensors[extra[name]] = down
    stacked = LLM(tiny_models.write(name, tmp_path, tensors=tensors))
    np.testing.assert_array_equal(stacked.logits(PROMPT), LLM(model_folder(name)).logits(PROMPT))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("olmoe", {"clip_qkv": 8.0}),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 8}}),
        ("qwen3", {"layer_types": ["linear_attention"] * 3}),
        ("qwen3", {"partial_rotary_factor": 0.5}),
        ("mistral", {"sliding_window": 0}),
        ("smollm3", {"no_rope_layers": [1, 0]}),
        ("smollm3", {"no_rope_layers": [1, 0, 1, 1, "0"]}),
        ("deepseek_v2", {"norm_topk_prob": True}),
        ("deepseek_v2", {"moe_layer_freq": 2}),
        ("deepseek_v3", {"scoring_func": "tanh"}),
        ("deepseek_v3", {"topk_method": "sinkhorn"}),
        ("deepseek_v3", {"n_group": 5}),
        ("deepseek_v32", {"index_topk_freq": 4}),
        ("glm4_moe_lite", {"mlp_layer_types": ["dense"]}),
        ("minimax_m2", {"attn_type_list": [0, 1]}),
        ("minimax_m2", {"qk_norm_type": "per_head"}),
        ("minimax_m2", {"rotary_dim": 22}),
        ("phi3", {"rope_scaling": {"type": "yarn", "factor": 4}}),
        ("phi3", {"rope_scaling": {"type": "longrope", "short_factor": [1, 1, 1]}}),
        ("ernie4_5", {"compression_ratio": 2.0}),
        ("ernie4_5_moe", {"moe_gate_act": "sigmoid"}),
    ],
)
def test_an_option_that_is_not_implemented_is_refused(name, change):
    with pytest.raises(CheckpointError, match=next(iter(change))):
        describe(Config(tiny_models.CONFIGS[name] | change, name))


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


@pytest.mark.parametrize(
    ("name", "spelling"),
    [
        ("plain", {"rope_parameters": {"rope_theta": 1.5e6}, "rope_scaling": {}}),
        ("plain", {"rope_theta": 1.5e6, "rope_scaling": {"type": "dynamic", "factor": 4}}),
        (
            "yarn",
            {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}, "rope_scaling": YARN},
        ),
        ("yarn", {"rope_parameters": {**YARN, "rope_theta": 1e6}, "rope_scaling": {}}),
        (
            "yarn",
            {
                "rope_theta": 1e6,
                "rope_scaling": YARN | {"original_max_position_embeddings": 99},
                "original_max_position_embeddings": 32768,
            },
        ),
    ],
)
def test_other_spellings_of_rope(name, spelling):
    rope = read_rope(Config({"max_position_embeddings": 131072, **spelling}, name), 128)
    frequencies = EXPECTED[f"frequencies.{name}"]
    np.testing.assert_array_max_ulp(np.float32(rope.frequencies), frequencies, 1)
    assert rope.max_positions == 131072
