"""Tiny models against what transformers gave for them."""

import numpy as np
import pytest

from paddle_moe import LLM, SamplingParams
from paddle_moe.checkpoint.config import Config
from paddle_moe.checkpoint.rope import read_rope
from paddle_moe.ops.native import paddle
from tests.support import tiny_models
from tests.support.tensors import run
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
    ("name", "options", "least", "most"),
    [
        ("llama", {}, 1e-5, 2e-3),
        ("granite", {}, 1e-5, 2e-3),
        ("granite", {"kv_cache_dtype": "float32"}, 0, 1e-5),
        ("llama", {"dtype": "bfloat16"}, 2e-3, 5e-2),
        ("llama_biased", {"dtype": "bfloat16", "kv_cache_dtype": "float32"}, 0, 1e-5),
        ("granite", {"quant_type": "a8w8"}, 2e-3, 8e-2),
    ],
)
@pytest.mark.cpu_only
def test_each_precision_loses_what_it_should(model_folder, backend, name, options, least, most):
    assert least <= error_of(LLM(model_folder(name), **options), name) < most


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
