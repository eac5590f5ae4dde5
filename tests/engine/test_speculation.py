from dataclasses import replace

import pytest

from paddle_moe import LLM, SamplingParams
from paddle_moe.engine.drafts import Drafter
from paddle_moe.engine.runner import Runner
from tests.support.tiny_models import PROMPT

SPECULATING = {"speculate_method": "inference_with_reference"}
PARAMS = SamplingParams(70, ignore_eos=True, logprobs=True, seed=3)


def test_a_guess_grows_with_the_repeat_behind_it():
    drafter, tokens, guesses = Drafter(3, 4), [*range(10)], []
    for token in range(7):
        tokens.append(token)
        guesses.append(drafter.propose(tokens))
    assert guesses == [[], [], [3], [4, 5], [5, 6, 7], [6, 7, 8, 9], [7, 8, 9, 0]]
    assert drafter.propose([*tokens, 99]) == []
    assert drafter.propose([*tokens, 99, 98, 8]) == [9, 0, 1, 2]  # it goes on after an edit
    assert Drafter(2, 5).propose([7, 8] * 4) == [7, 8, 7, 8, 7]
    assert Drafter(3, 5).propose([1]) == []


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.7, "top_k": 3},
        {"repetition_penalty": 1.05},
        {"ignore_eos": False, "min_tokens": 30},
    ],
    ids=str,
)
@pytest.mark.parametrize("options", [{}, {"kv_cache_tokens": 256, "max_step_tokens": 9}], ids=str)
def test_answers_do_not_change_whether_guesses_hold_or_not(
    model_folder, monkeypatch, settings, options
):
    folder, prompts = model_folder("granite"), [PROMPT[:60], PROMPT[3:9], PROMPT[20:90]]
    params = replace(PARAMS, **settings)
    plain = LLM(folder)
    params = replace(params, stop_token_ids=plain.generate(prompts[0], params)[0].token_ids[20::25])
    expected, steps, run = plain.generate(prompts, params), [], Runner.run

    def propose(self, tokens):
        """The truth, with every seventh position wrong."""
        [known] = [
            a.prompt_token_ids + a.token_ids
            for a in expected
            if a.prompt_token_ids[:2] == tokens[:2]
        ]
        return [(known + [0] * 5)[i] * (i % 7 > 0) for i in range(len(tokens), len(tokens) + 5)]

    monkeypatch.setattr(Drafter, "propose", propose)
    monkeypatch.setattr(
        Runner, "run", lambda self, chunks, rows: steps.extend(chunks) or run(self, chunks, rows)
    )
    llm = LLM(folder, **SPECULATING, **options)
    for _ in range(2):  # the second time from the prefix cache
        steps.clear()
        answers = llm.generate(prompts, params)
        assert [replace(answer, cached_tokens=0) for answer in answers] == expected
    assert options or len(steps) < 0.6 * sum(len(answer.token_ids) for answer in expected)
    pool = llm.client.engine.scheduler.pool
    assert pool.available == pool.capacity


def test_a_stop_string_inside_accepted_guesses(model_folder, monkeypatch):
    folder = model_folder("granite")
    [whole] = LLM(folder).generate([1, 2], PARAMS)
    params = replace(PARAMS, stop=next(c for c in whole.text[2:] if c.isascii()))
    monkeypatch.setattr(Drafter, "propose", lambda self, tokens: whole.token_ids[len(tokens) - 2 :])
    assert LLM(folder, **SPECULATING).generate([1, 2], params) == LLM(folder).generate(
        [1, 2], params
    )
