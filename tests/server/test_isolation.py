"""One client can neither watch nor hold up the others."""

import json
import os

import pytest

from paddle_moe.server import bounded_json
from tests.parallel.jobs import wait_until
from tests.server.conftest import client_of
from tests.support.tiny_models import PROMPT

ENDLESS = {"max_tokens": None, "ignore_eos": True}


def test_prefixes_are_shared_only_under_the_same_key_and_name(start):
    with start(env=os.environ | {"PADDLE_MOE_API_KEY": "one, two"}) as server:

        def cached_tokens(key, fields):
            reply = client_of(server, key).completions.create(
                model="a/tiny", prompt=PROMPT, max_tokens=1, extra_body=fields
            )
            return reply.usage.prompt_tokens_details.cached_tokens

        named = [
            {field: name} for field in ("user", "safety_identifier", "cache_salt") for name in "ab"
        ]
        owners = [(key, fields) for key in ("one", "two") for fields in ({}, *named)]
        for expected in (0, 128):
            assert {cached_tokens(*owner) for owner in owners} == {expected}
        assert server.ask("/v1/models", Authorization="Bearer one, two")[0] == 401


@pytest.mark.parametrize(
    "large",
    [{"prompt": [[index] * 2000 for index in range(128)]}, {"prompt": "a", "n": 128}],
    ids=["128 prompts", "128 choices"],
)
def test_a_short_request_ends_while_a_large_one_runs(start, large):
    with start() as server:
        connection = server.send("/v1/completions", large | ENDLESS)
        wait_until(lambda: server.metrics()["running"] >= large.get("n", 1))
        assert server.ask("/v1/completions", {"prompt": "b", "max_tokens": 3})[0] == 200
        metrics = server.metrics()
        assert metrics["running"] + metrics["queue_length"] == 128
        assert "n" in large or metrics["queue_length"] > 64
        connection.close()


def test_the_first_event_comes_with_the_first_token(start):
    with start() as server:
        chat = {"messages": [{"role": "user", "content": "a" * 20_000}], "stream": True}
        response = server.send("/v1/chat/completions", chat).getresponse()
        assert b'"role": "assistant"' in response.readline()
        assert server.metrics()["time_to_first_token_seconds_count"] == 1


def test_bodies_and_prompts_count_toward_limits(start):
    with start("--max_body_bytes", 100_000, "--max_queue_tokens", 1000) as server:
        large, start_of_one = {"prompt": "a", "metadata": "x" * 99_000}, b" " * 99_999
        arriving = [
            server.send("/v1/completions", start_of_one, **{"Content-Length": "100000"})
            for _ in range(8)
        ]
        wait_until(lambda: server.metrics()["queue_length"] == 8)
        wait_until(lambda: server.ask("/v1/completions", large)[0] == 429)
        assert server.ask("/v1/completions", iter([b'{"prompt": "a"}']))[0] == 200
        arriving.pop().close()
        wait_until(lambda: server.ask("/v1/completions", large)[0] == 200)

        assert server.ask("/v1/completions", {"prompt": [1] * 501, "n": 2})[0] == 400
        running = server.send("/v1/completions", {"prompt": [1] * 600, **ENDLESS})
        wait_until(lambda: server.metrics()["running"] == 1)
        assert [server.ask("/v1/completions", {"prompt": [1] * n})[0] for n in (401, 400)] == [
            429,
            200,
        ]
        running.close()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[" + "[]," * 300_000 + "0]", "more than 262144 values"),
        ('["\\\\",' + '"",' * 300_000 + "0]", "more than 262144 values"),
        ("[" + "0," * 300_000 + "0]", "more than 262144 values"),
        ("[" * 65 + "]" * 65, "nested more than 64"),
        ("9" * 101, "more than 100 digits"),
    ],
    ids=range(5),
)
def test_json_that_would_stall_the_server_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        bounded_json.loads(text.encode(), count_numbers=True)


def test_brackets_in_strings_and_token_ids_do_not_count():
    value = {"prompt": '[{\\"\\' * 300_000, "ids": [1] * 300_000, "temperature": 0.5}
    assert bounded_json.loads(json.dumps(value).encode(), count_numbers=False) == value


def test_a_body_is_not_kept_while_its_answer_runs(start):
    unused = {"chat_template_kwargs": {"unused": [[]] * 250_000}, "stream": True, **ENDLESS}
    body = json.dumps({"messages": [{"role": "user", "content": "a"}], **unused}).encode()
    with start() as server:
        streams, sizes = [], []
        for _ in range(12):
            streams.append(server.send("/v1/chat/completions", body).getresponse())
            assert streams[-1].status == 200
            sizes.append(server.metrics()["process_resident_memory_bytes"])
        assert sizes[-1] - sizes[1] < 80e6  # each parsed body takes 16 MB
