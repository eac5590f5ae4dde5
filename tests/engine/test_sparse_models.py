"""DeepSeek-V3.2 and GLM-5, beyond the sweeps over all families."""

import json

import numpy as np
import pytest

from paddle_moe import LLM, SamplingParams
from paddle_moe.checkpoint.zoo import describe
from paddle_moe.config import CheckpointError, Config
from tests.support import tiny_models
from tests.support.tiny_models import CONFIGS, PROMPT, STORED_POSITIONS

EXPECTED = tiny_models.expectations()
PARAMS = SamplingParams(6, temperature=0, ignore_eos=True, logprobs=True)


def layers_with_an_indexer(changes):
    config = CONFIGS["glm_moe_dsa"] | {"num_hidden_layers": 8, "mlp_layer_types": None} | changes
    mixers = describe(Config(config, "config.json")).mixers
    return "".join("F" if mixer.indexer else "S" for mixer in mixers)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"index_topk_freq": None}, "FFFFFFFF"),
        ({"index_topk_freq": 4, "index_skip_topk_offset": 3}, "FFFSSSFS"),
        ({"index_topk_freq": 2, "index_skip_topk_offset": None}, "FFSFSFSF"),
        ({"index_topk_pattern": "FSSFSSSF"}, "FSSFSSSF"),
        ({"index_topk_pattern": ["full", "shared"] * 4}, "FSFSFSFS"),
    ],
)
def test_each_spelling_of_the_layers_that_reuse_a_selection(changes, expected):
    assert layers_with_an_indexer({"indexer_types": None} | changes) == expected


@pytest.mark.parametrize(
    "change",
    [
        {"indexer_types": ["shared"] * 8},
        {"indexer_types": ["full"] * 7},
        {"index_topk_pattern": "FSX", "indexer_types": None},
        {"index_skip_topk_offset": 0, "indexer_types": None},
        {"index_head_dim": 6, "indexer_types": None},
        {"index_topk": 0, "indexer_types": None},
        {"q_lora_rank": None, "indexer_types": None},
    ],
)
def test_a_config_that_cannot_work_is_refused_by_name(change):
    with pytest.raises(CheckpointError, match=next(iter(change))):
        layers_with_an_indexer(change)


def test_unused_indexers_and_prediction_layers_are_skipped(model_folder, tmp_path):
    tensors = tiny_models.weights("glm_moe_dsa", {"indexer_types": ["full"] * 4})
    assert "model.layers.3.self_attn.indexer.wk.weight" in tensors
    llm = LLM(tiny_models.write("glm_moe_dsa", tmp_path, tensors=tensors))
    np.testing.assert_array_equal(
        llm.logits(PROMPT), LLM(model_folder("glm_moe_dsa")).logits(PROMPT)
    )


def test_within_index_topk_the_model_is_deepseek_v3(tmp_path):
    sparse = tiny_models.write("deepseek_v32", tmp_path / "sparse", config={"index_topk": 130})
    tensors = {k: v for k, v in tiny_models.weights("deepseek_v32").items() if "indexer" not in k}
    dense = tiny_models.write(
        "deepseek_v32", tmp_path / "dense", config={"model_type": "deepseek_v3"}, tensors=tensors
    )
    actual, expected = (
        LLM(folder, max_step_tokens=70).logits(PROMPT) for folder in (sparse, dense)
    )
    np.testing.assert_array_equal(actual[:130], expected[:130])
    assert (actual[130:] != expected[130:]).any(1).all()


@pytest.mark.parametrize("cache", ["float16", "int8"])
def test_preemption_prefix_hits_and_drafts_keep_the_bits(model_folder, cache):
    folder = model_folder("glm_moe_dsa")
    prompts = [PROMPT[:126], PROMPT[:64] + PROMPT[:63], PROMPT[9:30] * 3]
    expected = [LLM(folder, kv_cache_dtype=cache).generate([p], PARAMS)[0] for p in prompts]
    crowded = LLM(
        folder,
        kv_cache_dtype=cache,
        kv_cache_tokens=256,
        max_step_tokens=130,
        speculate_method="inference_with_reference",
    )
    answers = crowded.generate(prompts, PARAMS) + crowded.generate(prompts[1:2], PARAMS)
    assert crowded.client.engine.scheduler.preemptions > 0 and answers[-1].cached_tokens == 64
    for answer, alone in zip(answers, [*expected, expected[1]], strict=True):
        assert (answer.token_ids, answer.logprobs) == (alone.token_ids, alone.logprobs)


@pytest.mark.gpu_only
def test_float16_on_a_gpu_loses_no_more_than_transformers_does(model_folder, backend):
    logits = LLM(model_folder("glm_moe_dsa"), dtype="float16").logits(PROMPT[:66])
    error = np.abs(logits[STORED_POSITIONS[3:6]] - EXPECTED["glm_moe_dsa.logits"][3:6])
    assert 0 < np.median(error) < 1.5 * EXPECTED["glm_moe_dsa.float16_error"]


def test_chat_without_a_template_says_what_to_do(tmp_path):
    """DeepSeek-V3.2 is published with a Python script in place of a template."""
    file = tiny_models.write("deepseek_v32", tmp_path) / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"chat_template": None}))
    with pytest.raises(ValueError, match="no chat template; give one with chat_template"):
        LLM(tmp_path).chat([{"role": "user", "content": "Hello"}], PARAMS)
