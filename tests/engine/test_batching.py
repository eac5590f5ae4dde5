"""Whatever shares a batch or a cache with a request, its result is its solo result, to the bit."""

import gc
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from paddle_moe import LLM, SamplingParams
from paddle_moe.engine import sampler
from paddle_moe.engine.runner import Runner
from tests.support import tiny_models
from tests.support.processes import python
from tests.support.real_models import log_softmax
from tests.support.tiny_models import PROMPT, VOCABULARY

PARAMS = SamplingParams(
    30, temperature=0.9, top_p=0.95, repetition_penalty=1.1, seed=5, ignore_eos=True, logprobs=True
)


def prompts_of(*lengths):
    rng = np.random.default_rng(len(lengths))
    return [rng.integers(2, VOCABULARY, size=length).tolist() for length in lengths]


def results(completions):
    return [(c.token_ids, c.logprobs, c.text, c.finish_reason) for c in completions]


def scheduler_of(llm):
    llm.status()  # waits until the engine's thread has run every earlier command
    return llm.client.engine.scheduler


def assert_idle(llm):
    scheduler = scheduler_of(llm)
    assert llm.status().held_blocks == 0
    assert scheduler.schedule() == []


@pytest.fixture
def folder(model_folder):
    return model_folder("granite")


@pytest.fixture
def solo(folder):
    llm = LLM(folder, prefix_cache=False)
    return lambda prompts, params=PARAMS: results(llm.generate([p], params)[0] for p in prompts)


@pytest.mark.parametrize("quant_type", [None, "a8w8"])
@pytest.mark.parametrize("name", ["granite", "llama_biased"])
@pytest.mark.cpu_only
def test_batch_chunk_size_and_threads_change_no_bit(
    model_folder, backend, set_threads, name, quant_type
):
    prompts = prompts_of(1, 63, 64, 65, 300, 7, 250, 20)
    set_threads(1)
    llm = LLM(model_folder(name), quant_type=quant_type)
    expected = results(llm.generate([prompt], PARAMS)[0] for prompt in prompts)
    logits = llm.logits(prompts[4])
    for threads, options in [
        (3, {}),
        (2, {"max_step_tokens": 37, "max_batch_size": 5}),
        (4, {"max_step_tokens": 1}),
    ]:
        set_threads(threads)
        llm = LLM(model_folder(name), quant_type=quant_type, **options)
        assert results(llm.generate(prompts, PARAMS)) == expected
        np.testing.assert_array_equal(llm.logits(prompts[4]), logits)


def test_recordings_of_every_batch_size_share_their_buffers_safely(folder, solo):
    llm, prompts = LLM(folder), prompts_of(*range(1, 10))
    params = [replace(PARAMS, max_tokens=3 * index + 3) for index in range(9)]
    expected = [solo([prompt], each)[0] for prompt, each in zip(prompts, params, strict=True)]
    for _ in range(2):  # recorded, and then only replayed
        assert results(llm.generate(prompts, params)) == expected


def test_logits_of_a_prompt_longer_than_one_step_of_them(folder):
    llm, [prompt] = LLM(folder), prompts_of(700)
    [answer] = llm.generate([prompt], replace(PARAMS, max_tokens=1))
    logprobs = log_softmax(llm.logits(prompt))[-1]
    np.testing.assert_allclose(answer.logprobs, logprobs[answer.token_ids], atol=1e-5)


def test_logprobs_are_those_of_the_logits(folder):
    llm = LLM(folder)
    [answer] = llm.generate([PROMPT], PARAMS)
    logprobs = log_softmax(llm.logits(PROMPT + answer.token_ids))[len(PROMPT) - 1 : -1]
    np.testing.assert_allclose(
        answer.logprobs, logprobs[np.arange(30), answer.token_ids], atol=1e-5
    )


def test_a_seeded_request_beside_unseeded_and_greedy_ones(folder, solo):
    unseeded, greedy = replace(PARAMS, seed=None), SamplingParams(9)
    found = results(
        LLM(folder).generate(
            [PROMPT] * 5, [unseeded, PARAMS, greedy, unseeded, replace(PARAMS, seed=6)]
        )
    )
    assert found[1:3] == solo([PROMPT]) + solo([PROMPT], greedy)
    assert len({tuple(tokens) for tokens, *_ in found}) == 5


@pytest.mark.parametrize(("length", "reused"), [(63, 0), (64, 0), (65, 64), (128, 64), (129, 128)])
def test_the_same_prompt_twice(folder, solo, length, reused):
    llm, prompt = LLM(folder), PROMPT[:length]
    answers = [llm.generate([prompt], PARAMS)[0] for _ in range(2)]
    assert [answer.cached_tokens for answer in answers] == [0, reused]
    assert results(answers) == solo([prompt] * 2)


def test_no_hit_without_the_whole_prefix(folder, solo):
    llm, other = LLM(folder), [0] * 64 + PROMPT[64:]
    llm.generate([PROMPT, [0] * 70], PARAMS)
    [answer] = llm.generate([other], PARAMS)
    assert answer.cached_tokens == 64
    assert results([answer]) == solo([other])


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_a_tiny_pool_preempts(folder, solo, prefix_cache):
    prompts, params = prompts_of(60, 50, 62, 100, 5, 61), replace(PARAMS, max_tokens=90)
    llm = LLM(folder, kv_cache_tokens=256, prefix_cache=prefix_cache)
    assert results(llm.generate(prompts, params)) == solo(prompts, params)
    assert scheduler_of(llm).preemptions > 0
    assert_idle(llm)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ([1] * 500, "500 tokens, but the KV cache"),
        ("x" * 10**6, "1000000 characters"),
        ([], "empty"),
        ("", "empty"),
        ("a\ud800", "surrogate"),
        ([1, VOCABULARY], "outside the vocabulary"),
        ([-1], "outside the vocabulary"),
        ([1.5], "token ids"),
        (None, "token ids"),
    ],
    ids=range(9),
)
def test_a_bad_prompt_fails_alone(folder, solo, bad, message):
    llm, healthy = LLM(folder, kv_cache_tokens=128), prompts_of(3, 9)
    with pytest.warns(RuntimeWarning, match=message):
        failed, *others = llm.generate([bad, *healthy], PARAMS)
    assert failed.finish_reason == "error" and message in failed.error
    assert results(others) == solo(healthy)
    with pytest.raises(ValueError, match=message):
        llm.generate([bad])


@pytest.mark.parametrize("quant_type", [None, "a8w8"])
@pytest.mark.parametrize("projection", ["k_proj", "v_proj"])
def test_overflow_fails_one_request_and_poisons_nothing(tmp_path, projection, quant_type):
    # Only token 0 has channel 0, which the first layer's projection blows up.
    tensors = tiny_models.weights("llama")
    tensors["model.embed_tokens.weight"][:, 0] = np.eye(VOCABULARY)[0]
    tensors[f"model.layers.0.self_attn.{projection}.weight"][0, 0] = 1e5
    tensors["lm_head.weight"][0] = 0
    folder = tiny_models.write("llama", tmp_path, tensors=tensors)
    greedy = SamplingParams(10, ignore_eos=True, logprobs=True)
    healthy, poisoned = prompts_of(70), [0] + [5] * 150
    expected = results(LLM(folder, quant_type=quant_type).generate(healthy, greedy))

    llm = LLM(folder, quant_type=quant_type, max_step_tokens=100, kv_cache_tokens=320)
    with pytest.warns(RuntimeWarning, match="not finite"):
        failed, *others = llm.generate([poisoned, *healthy], greedy)
    assert (failed.finish_reason, failed.token_ids) == ("error", [])
    assert results(others) == expected and expected[0][-1] == "length"
    [manager] = scheduler_of(llm).managers
    assert len(manager.pool._blocks_by_hash) == 1  # the healthy prompt's
    with pytest.raises(RuntimeError, match="kv_cache_dtype"):
        llm.logits(poisoned)
    assert np.isfinite(LLM(folder, kv_cache_dtype="float32").logits(poisoned)).all()


def test_an_answer_ends_with_the_context(folder):
    llm = LLM(folder, total_max_length=150)
    for max_tokens in (None, 1000, np.uint8(200)):
        [answer] = llm.generate([PROMPT], SamplingParams(max_tokens, ignore_eos=True))
        assert (len(answer.token_ids), answer.finish_reason) == (10, "length")
    with pytest.raises(ValueError, match="total_max_length allows 150"):
        llm.generate([1] * 150)


@pytest.mark.parametrize("models", [1, 2])
def test_four_threads(folder, solo, models):
    llms, prompts = (
        [LLM(folder, max_step_tokens=50) for _ in range(models)],
        prompts_of(*range(5, 125, 10)),
    )
    logits = llms[0].logits(PROMPT)
    start = threading.Barrier(4)

    def work(index):
        llm = llms[index % models]
        start.wait()
        np.testing.assert_array_equal(llm.logits(PROMPT), logits)
        return results(llm.generate(prompts[index::4], PARAMS))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [solo(prompts[i::4]) for i in range(4)]
    for llm in llms:
        assert_idle(llm)


def test_generate_and_logits_inside_an_open_stream(folder, solo):
    llm = LLM(folder, max_step_tokens=50)
    logits = llm.logits(PROMPT)
    stream = llm.stream(PROMPT, PARAMS)
    first = next(stream)
    np.testing.assert_array_equal(llm.logits(PROMPT), logits)
    assert results(llm.generate([PROMPT[:9]], PARAMS)) == solo([PROMPT[:9]])
    assert first + "".join(stream) == solo([PROMPT])[0][2]


def test_an_abandoned_stream_gives_its_blocks_back(folder):
    llm = LLM(folder)
    llm.stream(PROMPT, PARAMS)
    stream = llm.stream(PROMPT, PARAMS)
    next(stream)
    assert llm.status().held_blocks > 0
    del stream
    gc.collect()
    assert_idle(llm)


def test_a_stream_closed_in_the_middle_of_a_step(folder, solo, monkeypatch):
    llm, expected, sample = LLM(folder), solo([[1]]), sampler.sample
    stream = llm.stream(PROMPT, PARAMS)
    next(stream)
    monkeypatch.setattr(sampler, "sample", lambda *arguments: stream.close() or sample(*arguments))
    assert results(llm.generate([[1]], PARAMS)) == expected
    assert_idle(llm)


def test_ctrl_c_cancels_only_the_interrupted_call(folder, solo, monkeypatch):
    llm, run, interrupted = LLM(folder), Runner.run, threading.Event()

    def interrupt(self, *arguments):
        monkeypatch.setattr(Runner, "run", run)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        interrupted.wait()
        return run(self, *arguments)

    stream = llm.stream(PROMPT[:5], PARAMS)
    first = next(stream)
    handler = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        monkeypatch.setattr(Runner, "run", interrupt)
        llm.generate([PROMPT], replace(PARAMS, max_tokens=None))
    signal.signal(signal.SIGUSR1, handler)
    interrupted.set()
    assert first + "".join(stream) == solo([PROMPT[:5]])[0][2]
    assert_idle(llm)
    assert results(llm.generate([PROMPT], PARAMS)) == solo([PROMPT])


def test_a_child_forked_during_a_step_can_generate(folder):
    code = """
        import os, sys, threading
        from paddle_moe import LLM
        from paddle_moe.engine import sampler
        llm, sample = LLM(sys.argv[1]), sampler.sample
        expected = llm.generate("hi")
        stepping = threading.Event()
        sampler.sample = lambda *_: stepping.set() or threading.Event().wait()
        threading.Thread(target=llm.generate, args=["other"], daemon=True).start()
        stepping.wait()
        sampler.sample = sample
        if os.fork() == 0:
            os._exit(llm.generate("hi") != expected)
        assert os.wait()[1] == 0
        """
    python(code, folder, timeout=120)


def test_a_closed_llm_says_so(folder):
    with LLM(folder) as llm:
        stream = llm.stream(PROMPT, PARAMS)
        next(stream)
    for call in (lambda: llm.generate("hi"), lambda: list(stream)):
        with pytest.raises(RuntimeError, match="closed"):
            call()


def test_the_forms_of_a_prompt(folder):
    llm = LLM(folder)
    ids = llm.tokenizer.encode("hi")
    forms = ["hi", ["hi"], ids, [ids], np.array(ids), np.array([ids]), iter(["hi"]), (tuple(ids),)]
    assert all(llm.generate(form) == llm.generate("hi") for form in forms)
    assert llm.generate([]) == []


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": float("nan")},
        {"temperature": -1},
        {"top_p": 1.1},
        {"top_k": 0.5},
        {"max_tokens": 0},
        {"repetition_penalty": 0},
        {"seed": 2**64},
        {"stop": [5]},
        {"top_k": -2},
        {"cache_salt": 5},
    ],
)
def test_a_wrong_sampling_parameter_is_named(params):
    with pytest.raises(ValueError, match=next(iter(params))):
        SamplingParams(**params)


def test_min_tokens_delays_the_stop_token_and_leaves_logprobs_alone(model_folder):
    llm = LLM(model_folder("llama"))
    [free] = llm.generate([PROMPT], SamplingParams(1))
    params = SamplingParams(5, stop_token_ids=[*free.token_ids, 10**6], min_tokens=2, logprobs=True)
    held, ended = llm.generate([PROMPT] * 2, [params, replace(params, min_tokens=0)])
    logits = llm.logits(PROMPT)[-1]
    assert ended.token_ids == free.token_ids and len(held.token_ids) > 2
    assert held.token_ids[0] == np.argsort(logits)[-2]
    assert held.logprobs[0] == pytest.approx(log_softmax(logits)[held.token_ids[0]], abs=1e-5)


def test_completions_and_tokens_as_they_come(model_folder):
    llm = LLM(model_folder("granite"))
    prompts = [PROMPT, [], PROMPT[:3]]
    params = [SamplingParams(count, ignore_eos=True) for count in (9, 1, 2)]
    order, completions = zip(*llm.as_completed(prompts, params), strict=True)
    assert order == (1, 2, 0) and completions[0].error == "the prompt is empty"
    expected = [answer.token_ids for answer in llm.generate(prompts[::2], params[::2])]
    assert [completions[2].token_ids, completions[1].token_ids] == expected
    tokens = list(llm.stream_tokens(prompts[::2], params[::2]))
    assert [[token.id for token in tokens if token.prompt_index == i] for i in (0, 1)] == expected
    assert [token.prompt_index for token in tokens if token.finish_reason] == [1, 0]


@pytest.mark.parametrize("repetition", [1, 0.4, 1.3])
def test_presence_and_frequency_penalties_follow_the_repetition_penalty(folder, repetition):
    llm, prompt = LLM(folder), prompts_of(9)[0]
    plain = SamplingParams(40, ignore_eos=True, repetition_penalty=repetition)
    params = replace(plain, presence_penalty=0.3, frequency_penalty=0.1)
    answer, other = (each.token_ids for each in llm.generate([prompt] * 2, [params, plain]))
    for position, logits in enumerate(llm.logits(prompt + answer)[8:-1].astype(np.float64)):
        seen = prompt + answer[:position]
        logits[seen] *= np.where(logits[seen] > 0, 1 / repetition, repetition)
        counts = np.bincount(answer[:position], minlength=len(logits)) if position else 0
        assert answer[position] == np.argmax(logits - 0.3 * (counts > 0) - 0.1 * counts)
    assert answer != other


def test_steps_leave_no_objects_behind(folder):
    llm, counts = LLM(folder), []
    for _ in range(3):
        llm.generate([1, 2], SamplingParams(300, temperature=1, ignore_eos=True, top_logprobs=2))
        gc.collect()
        counts.append(len(gc.get_objects()))
    assert counts[2] - counts[1] < 30


def test_values_that_have_no_effect():
    assert SamplingParams(top_k=-1, stop=["", "a"]) == SamplingParams(stop="a")
    assert SamplingParams(stop="") == SamplingParams()


def test_only_the_same_salt_shares_a_prefix(folder):
    llm = LLM(folder)
    answers = [llm.generate([PROMPT], SamplingParams(1, cache_salt=salt))[0] for salt in "aba"]
    assert [answer.cached_tokens for answer in answers] == [0, 0, 128]


def test_a_short_call_does_not_wait_for_another_callers_many_prompts(folder, solo):
    llm, prompts = LLM(folder, max_batch_size=4, max_step_tokens=64), prompts_of(*[100] * 12)
    tokens = llm.stream_tokens(prompts, PARAMS)
    sampled = [next(tokens) for _ in range(25)]
    assert llm.status().running == 4
    assert results(llm.generate([[5]], replace(PARAMS, max_tokens=2))) == solo(
        [[5]], replace(PARAMS, max_tokens=2)
    )
    assert llm.status().waiting >= 8
    sampled += tokens
    found = [[token.id for token in sampled if token.prompt_index == index] for index in range(12)]
    assert found == [token_ids for token_ids, *_ in solo(prompts)]


def test_running_out_of_memory_fails_only_that_steps_requests(folder, solo, monkeypatch):
    llm, prompts, run = LLM(folder, max_batch_size=2), prompts_of(3, 4, 5), Runner.run

    def fail_once(*_):
        monkeypatch.setattr(Runner, "run", run)
        raise MemoryError

    monkeypatch.setattr(Runner, "run", fail_once)
    with pytest.warns(RuntimeWarning, match="2 of 3 prompts failed.*ran out of memory"):
        *_, survivor = llm.generate(prompts, PARAMS)
    assert results([survivor]) == solo(prompts[2:])
    assert_idle(llm)


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ({"do_sample": True, "top_k": 20.0}, {"temperature": 1, "top_k": 20}),
        (
            {"temperature": 0.6, "top_p": 0.9, "max_new_tokens": 5},
            {"temperature": 0.6, "top_p": 0.9},
        ),
        ({"decode_strategy": "sampling", "top_p": None}, {"temperature": 1}),
        (
            {"do_sample": False, "temperature": 0.6, "repetition_penalty": 1.5},
            {"temperature": 0, "repetition_penalty": 1.5},
        ),
    ],
)
def test_the_models_sampling_values_apply_without_params(tmp_path, solo, written, expected):
    folder = tiny_models.write("granite", tmp_path)
    (folder / "generation_config.json").write_text(json.dumps(written))
    llm = LLM(folder)
    assert llm.sampling_defaults == expected
    answers = {tuple(answer.token_ids) for answer in llm.generate([PROMPT] * 8)}
    assert (len(answers) > 1) == (expected["temperature"] > 0)
    greedy = SamplingParams()
    assert results(llm.generate([PROMPT], greedy)) == solo([PROMPT], greedy)
    assert answers != {tuple(solo([PROMPT], greedy)[0][0])}


def test_a_sampling_value_that_cannot_work_does_not_stop_the_model(tmp_path):
    folder = tiny_models.write("granite", tmp_path)
    (folder / "generation_config.json").write_text('{"repetition_penalty": 0, "top_p": 0.5}')
    with pytest.warns(RuntimeWarning, match="repetition_penalty must be"):
        assert LLM(folder).sampling_defaults == {"top_p": 0.5}


def test_suppressed_tokens_are_never_sampled(tmp_path):
    folder, params = tiny_models.write("llama", tmp_path), SamplingParams(20, ignore_eos=True)
    favourites = LLM(folder).generate([PROMPT], params)[0].token_ids
    settings = {"suppress_tokens": [*favourites, VOCABULARY]}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    llm = LLM(folder)
    answer = llm.generate([PROMPT], params)[0].token_ids
    logits = llm.logits(PROMPT + answer)[len(PROMPT) - 1 : -1]
    logits[:, favourites] = -np.inf
    assert answer == logits.argmax(axis=1).tolist()
