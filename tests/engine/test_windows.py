"""A sliding window frees the blocks that it has left, and no result changes."""

from dataclasses import replace

import numpy as np
import pytest

from paddle_moe import LLM, SamplingParams, host
from paddle_moe.decoder.plan import CacheKind
from paddle_moe.engine import kv_cache
from paddle_moe.engine.block_manager import BlockManager
from paddle_moe.engine.runner import Runner
from tests.support import tiny_models

WINDOW, CHUNK = 90, 50
PROMPT = np.random.default_rng(0).integers(tiny_models.VOCABULARY, size=10 * WINDOW).tolist()
PARAMS = SamplingParams(100, temperature=0.9, seed=5, ignore_eos=True, logprobs=True)
# Mistral has a window in every layer, and this Qwen3 in one of its three.
BOTH = pytest.mark.parametrize("name", ["mistral", "qwen3"])


@pytest.fixture
def folder(tmp_path, name):
    return tiny_models.write(name, tmp_path, config={"sliding_window": WINDOW})


def keeping_every_block(folder, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kv_cache, "BlockManager", lambda pool, size, *_: BlockManager(pool, size))
        return LLM(folder, **options)


@BOTH
def test_a_sequence_holds_the_window_a_chunk_and_a_block(folder, monkeypatch):
    reference = keeping_every_block(folder)
    expected, logits = reference.generate([PROMPT], PARAMS), reference.logits(PROMPT)
    held, run = [], Runner.run

    def counting(self, chunks, rows):
        pool = self._kv.managers[CacheKind(WINDOW)].pool
        held.append(pool.capacity - pool.available)
        return run(self, chunks, rows)

    monkeypatch.setattr(Runner, "run", counting)
    llm = LLM(folder, max_step_tokens=CHUNK)
    assert llm.generate([PROMPT], PARAMS) == expected
    assert max(held) == -(-(WINDOW + CHUNK) // 64) + 1
    assert max(held[-PARAMS.max_tokens + 1 :]) == -(-WINDOW // 64) + 1
    np.testing.assert_array_equal(llm.logits(PROMPT), logits)
    assert llm.status().held_blocks == 0


@pytest.mark.parametrize("name", ["mistral"])
@pytest.mark.parametrize("kv_cache_dtype", ["float32", "int8"])
def test_a_prompt_longer_than_the_cache(folder, backend, kv_cache_dtype):
    options = {"max_step_tokens": CHUNK, "dtype": "float16", "kv_cache_dtype": kv_cache_dtype}
    prompt, params = PROMPT[:330], replace(PARAMS, max_tokens=3)
    expected = keeping_every_block(folder, **options).generate([prompt], params)
    assert LLM(folder, kv_cache_tokens=256, **options).generate([prompt], params) == expected
    with pytest.raises(ValueError, match=r"the KV cache .* allows 192"):
        LLM(folder, kv_cache_tokens=192, **options).generate([prompt], params)


@BOTH
def test_prefix_hits_are_those_of_a_cache_that_frees_nothing(folder):
    reference, llm = keeping_every_block(folder), LLM(folder, max_step_tokens=CHUNK)
    [first] = llm.generate([PROMPT], PARAMS)
    assert reference.generate([PROMPT], PARAMS) == [first]
    next_turn = PROMPT + first.token_ids + [1]
    for prompt, hit in ((PROMPT, 896), (next_turn, 960), (PROMPT[:200] + [1] * 300, 192)):
        params = replace(PARAMS, max_tokens=5)
        [answer] = llm.generate([prompt], params)
        assert [answer] == reference.generate([prompt], params) and answer.cached_tokens == hit


@BOTH
@pytest.mark.parametrize("prefix_cache", [True, False])
def test_preempted_sequences_give_their_solo_answers(folder, name, prefix_cache):
    prompts = [
        PROMPT[start : start + length] for start, length in enumerate((60, 700, 10, 62, 300))
    ]
    params, tokens = replace(PARAMS, max_tokens=200), 448 if name == "mistral" else 960
    llm = LLM(folder, kv_cache_tokens=tokens, max_step_tokens=CHUNK, prefix_cache=prefix_cache)
    assert llm.generate(prompts, params) == keeping_every_block(folder).generate(prompts, params)
    assert llm.status().preemptions > 0 and llm.status().held_blocks == 0


def test_memory_that_a_window_cannot_use_goes_to_the_other_layers(tmp_path, monkeypatch):
    config = {"max_position_embeddings": 10**6, "layer_types": ["sliding_attention"] * 2}
    config["layer_types"].append("full_attention")
    layer_token_bytes = 2 * 2 * 20 * 2
    monkeypatch.setattr(kv_cache, "_IDLE_BYTES", 0)
    monkeypatch.setattr(host, "available_memory", lambda: 2 * 10**6 * layer_token_bytes)
    llm = LLM(tiny_models.write("qwen3", tmp_path, config=config))
    window_tokens = 64 * (128 * 2 + 1024 // 64)
    assert llm.limits.max_length == 10**6 - 2 * window_tokens
