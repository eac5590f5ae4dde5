"""The official client against a server process, compared with `LLM`."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import openai
import pytest

from paddle_moe import LLM, SamplingParams
from paddle_moe.engine.requests import derive_seed
from tests.server.conftest import client_of
from tests.support.real_models import log_softmax
from tests.support.tiny_models import CHAT_TOOLS, PROMPT
from tools.benchmarks.support.soak import soak

MESSAGES = [{"role": "user", "content": "你好 🙂"}]
SETTINGS = {"model": "a/tiny", "max_tokens": 30, "temperature": 1.5, "seed": 4}
PARAMS = SamplingParams(30, temperature=1.5, seed=4)


def test_a_recurrent_model_with_a_tower_serves_text_only(start, model_folder):
    folder = model_folder("qwen3_5_moe")
    llm, chat = LLM(folder), [{"role": "user", "content": "Hi " * 50}]
    with start(model=folder) as server:
        create = partial(client_of(server).chat.completions.create, **SETTINGS)
        for _ in range(2):
            answer = create(messages=chat).choices[0].message.content
            assert answer == llm.chat(chat, PARAMS).text
            chat += [{"role": "assistant", "content": answer}, *MESSAGES]
        image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
        with pytest.raises(openai.BadRequestError, match="has image_url"):
            create(messages=[{"role": "user", "content": [image]}])


def test_chat_whole_and_streamed(client, llm):
    expected = llm.chat(MESSAGES, replace(PARAMS, presence_penalty=0.5, frequency_penalty=0.3))
    settings = SETTINGS | {"messages": MESSAGES, "presence_penalty": 0.5, "frequency_penalty": 0.3}
    whole = client.chat.completions.create(**settings)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (
        expected.text,
        expected.finish_reason,
    )
    counts = len(expected.prompt_token_ids), len(expected.token_ids)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.usage.total_tokens) == (
        *counts,
        sum(counts),
    )
    *chunks, last = client.chat.completions.create(
        **settings, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected.text
    assert [chunk.choices[0].delta.role for chunk in chunks[:2]] == ["assistant", None]
    assert [chunk.choices[0].finish_reason for chunk in chunks[-2:]] == [
        None,
        expected.finish_reason,
    ]
    assert last.choices == [] and last.usage == whole.usage


@pytest.mark.parametrize("stream", [False, True])
def test_several_prompts_with_several_choices_and_a_stop_string(client, llm, stream):
    prompts = [PROMPT[:3], PROMPT[:130]]
    stop = next(c for c in llm.generate(prompts[0], PARAMS)[0].text[1:] if c.isascii())
    result = client.completions.create(prompt=prompts, n=3, stop=stop, stream=stream, **SETTINGS)
    texts = [""] * 6
    for chunk in result if stream else [result]:
        for choice in chunk.choices:
            texts[choice.index] += choice.text
    params = [replace(PARAMS, seed=derive_seed(4, choice), stop=stop) for choice in range(3)] * 2
    expected = llm.generate([prompt for prompt in prompts for _ in range(3)], params)
    assert texts == [answer.text for answer in expected] and len(set(texts)) > 3
    assert stream or (result.usage.prompt_tokens, result.choices[0].finish_reason) == (133, "stop")


def test_the_clients_stream_helper(client):
    settings = SETTINGS | {"messages": MESSAGES, "n": 3, "logprobs": True}
    with client.chat.completions.stream(**settings) as stream:
        stream.until_done()
    pairs = zip(
        stream.current_completion_snapshot.choices,
        client.chat.completions.create(**settings).choices,
        strict=True,
    )
    for streamed, whole in pairs:
        assert streamed.message.content == whole.message.content
        assert streamed.logprobs.content == whole.logprobs.content


def test_log_probabilities(client, llm):
    settings = SETTINGS | {"frequency_penalty": 2, "extra_body": {"ignore_eos": True}}
    answer = llm.chat(MESSAGES, replace(PARAMS, frequency_penalty=2, ignore_eos=True))
    prompt = answer.prompt_token_ids
    rows = log_softmax(llm.logits(prompt + answer.token_ids))[len(prompt) - 1 : -1]
    [choice] = client.chat.completions.create(
        messages=MESSAGES, logprobs=True, top_logprobs=3, **settings
    ).choices
    entries = choice.logprobs.content
    np.testing.assert_allclose(
        [e.logprob for e in entries], rows[range(30), answer.token_ids], atol=1e-4
    )
    np.testing.assert_allclose(
        [[top.logprob for top in e.top_logprobs] for e in entries],
        -np.sort(-rows)[:, :3],
        atol=1e-4,
    )
    spelled = [
        (e.token, llm.tokenizer.decode([t]))
        for e, t in zip(entries, answer.token_ids, strict=True)
        if t < 256
    ]
    assert all(ours == theirs for ours, theirs in spelled)
    [text] = client.completions.create(prompt=prompt, logprobs=1, **settings).choices
    assert text.logprobs.token_logprobs == [e.logprob for e in entries]
    assert text.logprobs.top_logprobs == [
        {e.top_logprobs[0].token: e.top_logprobs[0].logprob} for e in entries
    ]


def test_newer_spellings_and_template_variables(client, llm):
    parts = [{"type": "text", "text": "你好"}, {"type": "text", "text": " 🙂"}]
    reply = client.chat.completions.create(
        **SETTINGS | {"max_tokens": None, "max_completion_tokens": 30, "user": "me", "tools": None},
        messages=[{"role": "developer", "content": "Hi"}, {"role": "user", "content": parts}],
        response_format={"type": "text"},
        extra_body={"chat_template_kwargs": {"tools": CHAT_TOOLS}},
    )
    expected = llm.chat([{"role": "system", "content": "Hi"}, *MESSAGES], PARAMS, tools=CHAT_TOOLS)
    assert reply.choices[0].message.content == expected.text
    unlimited = client.completions.create(
        model="a/tiny", prompt=[1] * 990, max_tokens=None, extra_body={"ignore_eos": True}
    )
    assert unlimited.usage.total_tokens == 1024


def test_concurrent_requests_keep_their_own_settings(client, llm):
    def text(index):
        settings = SETTINGS | {"seed": index, "temperature": index % 3, "top_p": 1 - index / 50}
        return client.completions.create(prompt=PROMPT[: 5 + 8 * index], **settings).choices[0].text

    params = [replace(PARAMS, seed=i, temperature=i % 3, top_p=1 - i / 50) for i in range(16)]
    expected = llm.generate([PROMPT[: 5 + 8 * i] for i in range(16)], params)
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(text, range(16))) == [answer.text for answer in expected]


def test_models(client):
    assert (
        [model.id for model in client.models.list()]
        == [client.models.retrieve("a/tiny").id]
        == ["a/tiny"]
    )
    with pytest.raises(openai.NotFoundError, match="only the model a/tiny"):
        client.completions.create(model="other", prompt="a")


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("logit_bias", {"1": 5}),
        ("tools", [{"type": "function"}]),
        ("response_format", {"type": "json_object"}),
        ("temprature", 1),
        ("temperature", -1),
        ("temperature", float("nan")),
        ("temperature", "hot"),
        ("presence_penalty", 3),
        ("n", 9),
        ("seed", 2**63),
        ("max_tokens", 0),
        ("min_p", 0.1),
        ("skip_special_tokens", False),
        ("stop", ["a"] * 33),
        ("top_logprobs", 2),
        ("messages", []),
        ("messages", [{"role": "user"}]),
        ("messages", [{"role": "user", "content": [{"type": "image_url"}]}]),
        ("chat_template_kwargs", {"messages": []}),
    ],
)
def test_a_field_is_refused_by_name(server, field, value):
    status, text = server.ask("/v1/chat/completions", {"messages": MESSAGES, field: value})
    error = json.loads(text)["error"]
    assert (status, error["type"]) == (400, "invalid_request_error") and field in error["message"]


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ({"prompt": "a" * 1024}, 400, "allows 1024"),
        ({"prompt": [10**30]}, 400, "outside the vocabulary"),
        ({"prompt": "\ud800"}, 400, "surrogate"),
        ({"prompt": "a", "\ud800": 1}, 400, "not supported"),
        ({"prompt": []}, 400, "empty"),
        ({}, 400, "prompt"),
        ({"prompt": "a" * 100_000}, 413, "100000 bytes"),
        (iter([b" " * 60_000] * 2), 413, "100000 bytes"),
        (b"[" * 50_000, 400, "JSON"),
        ('{"prompt": "a"}'.encode("utf-8-sig"), 200, "choices"),
    ],
    ids=range(10),
)
def test_bodies(server, body, status, message):
    answer = server.ask("/v1/completions", body)
    assert answer[0] == status and message in answer[1]


def test_other_refusals(server):
    assert server.ask("/v1/completions", {"prompt": "a"}, Origin="http://page.invalid")[0] == 403
    status, text = server.ask("/v1/embeddings", {})
    assert status == 404 and "error" in json.loads(text)


def test_metrics_count_every_routed_token(server, llm):
    before = server.metrics()
    server.ask("/v1/completions", {"prompt": [7], "max_tokens": 5, "ignore_eos": True})
    grown = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
    spec = llm.client.engine._decoder.spec
    assert grown["expert_tokens_total"] == 5 * sum(
        layer.feed_forward.routing.top_k for layer in spec.layers
    )
    assert (grown["time_to_first_token_seconds_count"], grown["generated_tokens_total"]) == (1, 5)


def test_mixed_requests_with_disconnects_lose_nothing(server):
    assert len(soak(server, range(200))) == 4
    assert server.ask("/health")[0] == 200


def test_nearby_seeds_share_no_choice(client):
    replies = [
        client.chat.completions.create(**SETTINGS | {"seed": seed}, messages=MESSAGES, n=4)
        for seed in range(4)
    ]
    assert len({choice.message.content for reply in replies for choice in reply.choices}) == 16


def test_values_that_have_no_effect(client, llm):
    idle = {"top_k": -1, "min_p": 0, "stop": "", "skip_special_tokens": True, "logprobs": False}
    chat = client.chat.completions.create(**SETTINGS, messages=MESSAGES, extra_body=idle)
    assert chat.choices[0].message.content == llm.chat(MESSAGES, PARAMS).text
    [text] = client.completions.create(**SETTINGS, prompt="a", extra_body=idle).choices
    assert (text.text, text.logprobs) == (llm.generate("a", PARAMS)[0].text, None)


@pytest.mark.parametrize(
    "field", [None, "continue_final_message", "allow_control_tokens", "add_generation_prompt"]
)
def test_a_history_in_openais_form_and_the_templates_fields(client, llm, field):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    history = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "<turn>"},
        {"role": "assistant", "content": "It is", "tool_calls": []},
    ]
    fields = {field: field != "add_generation_prompt"} if field else {}
    reply = client.chat.completions.create(**SETTINGS, messages=history, extra_body=fields)
    expected = llm.chat(history, PARAMS, **fields)
    assert reply.choices[0].message.content == expected.text
    lengths = reply.usage.prompt_tokens, len(llm.chat(history, PARAMS).prompt_token_ids)
    assert lengths[0] == len(expected.prompt_token_ids) and (lengths[0] < lengths[1]) == bool(field)
