"""Draft tokens change the number of steps, and nothing in an answer."""

from dataclasses import replace

import pytest

from paddle_moe import LLM, SamplingParams
from paddle_moe.engine.ngram_drafter import NgramDrafter, NgramMatcher
from paddle_moe.engine.runner import Runner
from paddle_moe.engine.sequence import Sequence
from tests.support.tiny_models import PROMPT

SPECULATING = {"speculate_method": "inference_with_reference"}
PARAMS = SamplingParams(70, ignore_eos=True, logprobs=True, seed=3)
PROMPTS = [PROMPT[:60], PROMPT[3:9], PROMPT[20:90]]
SETTINGS = [
    {},
    {"temperature": 0.7, "top_k": 3},
    {"repetition_penalty": 1.05},
    {"frequency_penalty": 0.02, "presence_penalty": 0.1, "repetition_penalty": 1.02},
    {"ignore_eos": False, "min_tokens": 30},
]


@pytest.fixture
def verified(monkeypatch):
    """Counts accepted drafts, rejected drafts and other tokens in the steps since its last call."""
    chunks, run = [], Runner.run
    monkeypatch.setattr(
        Runner, "run", lambda self, step, rows: chunks.extend(step) or run(self, step, rows)
    )

    def count():
        accepted = 0
        for sequence, _, end, drafts in chunks:
            actual = tuple(sequence.tokens[end : end + len(drafts)])
            accepted += max(n for n in range(len(actual) + 1) if actual[:n] == drafts[:n])
        rejected = sum(len(chunk.drafts) for chunk in chunks) - accepted
        rows = sum(chunk.end - chunk.start for chunk in chunks)
        chunks.clear()
        return accepted, rejected, rows

    return count


def test_a_draft_grows_with_its_match():
    matcher, tokens, drafts = NgramMatcher(3, 4), [*range(10)], []
    for token in range(7):
        tokens.append(token)
        drafts.append(matcher.propose(tokens))
    assert drafts == [[], [], [3], [4, 5], [5, 6, 7], [6, 7, 8, 9], [7, 8, 9, 0]]
    assert matcher.propose([*tokens, 99]) == []
    assert matcher.propose([*tokens, 99, 98, 8]) == [9, 0, 1, 2]  # it resumes after an edit
    assert NgramMatcher(2, 5).propose([7, 8] * 4) == [7, 8, 7, 8, 7]
    assert NgramMatcher(3, 5).propose([1]) == []


def test_a_drafter_keeps_to_its_limits_and_rolls_back():
    drafter, first, second = NgramDrafter(2, 5), Sequence(0, [7, 8] * 4), Sequence(1, [1, 2, 3])
    assert drafter.propose({first: 3, second: 3}) == {first: [7, 8, 7], second: []}
    drafter.rollback(first, 1)
    first.tokens[1:] = [1, 2, 3, 1, 2]
    assert drafter.propose({first: 3}) == {first: [3]}


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("crowded", [False, True])
@pytest.mark.parametrize("name", ["granite", "qwen3", "qwen3_5"])
def test_answers_do_not_change_whether_drafts_are_accepted_or_not(
    model_folder, monkeypatch, verified, name, settings, crowded
):
    plain, params = LLM(model_folder(name)), replace(PARAMS, **settings)
    stops = plain.generate(PROMPTS[0], params)[0].token_ids[20::25]
    params = replace(params, stop_token_ids=stops * ("min_tokens" in settings))
    expected = plain.generate(PROMPTS, params)
    texts = {tuple(a.prompt_token_ids[:2]): a.prompt_token_ids + a.token_ids for a in expected}

    def propose(self, tokens):
        """The right tokens, with every seventh position wrong."""
        known = texts[tuple(tokens[:2])] + [0] * 5
        return [known[i] * (i % 7 > 0) for i in range(len(tokens), len(tokens) + 5)]

    monkeypatch.setattr(NgramMatcher, "propose", propose)
    options = {"kv_cache_tokens": 256, "max_step_tokens": 9} if crowded else {}
    llm = LLM(model_folder(name), **SPECULATING, **options)
    for _ in range(2):  # the second time from the prefix cache
        verified()
        answers = llm.generate(PROMPTS, params)
        assert [replace(answer, cached_tokens=0) for answer in answers] == expected
        accepted, rejected, _ = verified()
        assert accepted > 0.4 * sum(len(answer.token_ids) for answer in expected) and rejected
    assert llm.status().held_blocks == 0


@pytest.mark.parametrize("settings", SETTINGS[:4], ids=str)
def test_the_ngram_drafter_saves_the_tokens_that_it_gets_right(model_folder, verified, settings):
    folder, params = model_folder("granite"), replace(PARAMS, max_tokens=200, **settings)
    expected = LLM(folder).generate(PROMPTS, params)
    _, _, plain_rows = verified()
    assert LLM(folder, **SPECULATING).generate(PROMPTS, params) == expected
    accepted, rejected, rows = verified()
    assert accepted and rejected and rows == plain_rows - accepted


def test_a_stop_string_inside_accepted_drafts(model_folder, monkeypatch):
    folder = model_folder("granite")
    [whole] = LLM(folder).generate([1, 2], PARAMS)
    params = replace(PARAMS, stop=next(c for c in whole.text[2:] if c.isascii()))
    monkeypatch.setattr(
        NgramMatcher, "propose", lambda _, tokens: whole.token_ids[len(tokens) - 2 :]
    )
    expected = LLM(folder).generate([1, 2], params)
    assert LLM(folder, **SPECULATING).generate([1, 2], params) == expected
