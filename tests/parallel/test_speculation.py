"""The real n-gram drafter on real ranks."""

import pytest

from paddle_moe import LLM, SamplingParams
from paddle_moe.engine import distributed
from tests.support.tiny_models import PROMPT

PROMPTS = [PROMPT[:60], PROMPT[3:9], PROMPT[20:90]]
PARAMS = SamplingParams(150, temperature=0.7, top_k=3, seed=3, ignore_eos=True, logprobs=True)


@pytest.mark.parametrize("spawned", [("shared", 2), ("paddle", 2)], indirect=True, ids=str)
@pytest.mark.parametrize("degree", ["tensor_parallel_degree", "data_parallel_degree"])
def test_drafts_save_steps_and_change_no_answer(executor, model_folder, monkeypatch, degree):
    calls, call = [], executor.call
    monkeypatch.setattr(distributed, "_STEPS_PER_BURST", 1)  # so that each call is one step
    monkeypatch.setattr(executor, "call", lambda *arguments: calls.append(1) or call(*arguments))

    def generate(**options):
        with LLM(model_folder("granite"), **{degree: 2}, **options) as llm:
            calls.clear()
            return llm.generate(PROMPTS, PARAMS), len(calls)

    expected, plain_steps = generate()
    answers, steps = generate(speculate_method="inference_with_reference")
    assert answers == expected and steps < 0.9 * plain_steps
