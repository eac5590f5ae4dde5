"""Recurrent state is batched, snapshotted, preempted and budgeted, and no result changes."""

from dataclasses import replace

import numpy as np
import pytest

from paddle_moe import LLM, SamplingParams, host
from paddle_moe.checkpoint.footprint import Footprint
from paddle_moe.checkpoint.zoo import read_config
from paddle_moe.decoder.plan import RECURRENT
from paddle_moe.decoder.stack import Decoder
from paddle_moe.parallel.layout import Layout
from tests.support import tiny_models

PROMPT = np.random.default_rng(0).integers(tiny_models.VOCABULARY, size=600).tolist()
PARAMS = SamplingParams(100, temperature=0.9, seed=5, ignore_eos=True, logprobs=True)
pytestmark = pytest.mark.parametrize("name", ["qwen3_5", "nemotron_h"])


def uncached(answers):
    return [replace(answer, cached_tokens=0) for answer in answers]


def state_pool(llm):
    return llm.client.engine._cache.managers[RECURRENT].pool


def test_later_turns_start_from_snapshots_and_give_the_same_bits(model_folder, name):
    reference = LLM(model_folder(name), prefix_cache=False)
    llm = LLM(model_folder(name), max_step_tokens=150)
    [first] = llm.generate([PROMPT], PARAMS)
    assert reference.generate([PROMPT], PARAMS) == [first]
    for prompt, hit in (
        (PROMPT + first.token_ids + [1] * 9, 640),
        (PROMPT[:-5] + [2] * 50, 576),
        (PROMPT[:200] + [3] * 100, 0),
        (PROMPT[:200] + [4] * 100, 192),
    ):
        params = replace(PARAMS, max_tokens=5)
        [answer] = llm.generate([prompt], params)
        assert uncached([answer]) == reference.generate([prompt], params)
        assert answer.cached_tokens == hit


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_preempted_sequences_give_their_solo_answers(model_folder, name, prefix_cache):
    prompts = [PROMPT[start:][:length] for start, length in enumerate((60, 400, 1, 62, 200))]
    solo = LLM(model_folder(name), max_batch_size=1, prefix_cache=False)
    options = {"kv_cache_tokens": 640, "max_step_tokens": 50, "prefix_cache": prefix_cache}
    llm = LLM(model_folder(name), **options)
    assert uncached(llm.generate(prompts, PARAMS)) == solo.generate(prompts, PARAMS)
    assert llm.status().preemptions > 0 and llm.status().held_blocks == 0


def test_with_little_memory_fewer_requests_run_at_once(model_folder, monkeypatch, name):
    prompts, params = [PROMPT[n:][:90] for n in range(8)] * 2, replace(PARAMS, max_tokens=45)
    expected = LLM(model_folder(name), prefix_cache=False).generate(prompts, params)
    monkeypatch.setattr(Decoder, "state_bytes", 100 << 20)
    monkeypatch.setattr(host, "available_memory", lambda: 1200 << 20)
    llm = LLM(model_folder(name))
    assert state_pool(llm).capacity == 3
    assert uncached(llm.generate(prompts, params)) == expected


def test_snapshots_stay_within_their_bound(model_folder, monkeypatch, name):
    monkeypatch.setattr(Decoder, "state_bytes", 800 << 20)
    monkeypatch.setattr(host, "available_memory", lambda: 1 << 40)
    llm = LLM(model_folder(name))
    for start in range(12):
        llm.generate([PROMPT[start:][:90]], SamplingParams(1))
    assert state_pool(llm).touched == 5 + 2  # the idle snapshots, and the running request's two


def test_the_state_counts_in_the_check_before_a_download(model_folder, name):
    llm = LLM(model_folder(name))
    state_bytes = llm.client.engine._cache._block_bytes[RECURRENT]
    footprint = Footprint(read_config(model_folder(name)), None, None, Layout(1, 1, 1))
    enough = (256 << 20) + 2 * state_bytes
    footprint.require(0, enough, on_gpu=False)
    with pytest.raises(MemoryError):
        footprint.require(0, enough - 1, on_gpu=False)
