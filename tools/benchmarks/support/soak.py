"""Sends a server random requests, of which some are malformed and some are dropped half-way."""

import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from tools.benchmarks.support.server_process import Server

_MALFORMED = [
    b"",
    b"{",
    b"[]",
    b"\xff\xfe\x00",
    b'{"prompt": {}}',
    b'{"prompt": "a", "n": 0}',
    b"[" * 9999,
]


def _send_one(server: Server, seed: int) -> str:
    """Sends one random request, checks the response, and returns the kind of request."""
    rng = random.Random(seed)
    kind = rng.choices(["whole", "streamed", "dropped", "malformed"], [4, 3, 2, 1])[0]
    if kind == "malformed":
        status, text = server.ask("/v1/completions", rng.choice(_MALFORMED))
        assert status == 400 and json.loads(text)["error"]["message"], text
        return kind
    tokens, n = rng.randint(1, 24), rng.choice([1, 1, 1, 3])
    text = f"{seed % 7} " * rng.randint(1, 60)
    body: dict[str, Any] = {
        "max_tokens": tokens,
        "n": n,
        "ignore_eos": True,
        "stream_options": {"include_usage": True},
    }
    path, prompt = "/v1/completions", dict[str, Any](prompt=text)
    if rng.random() < 0.5:
        path, prompt = "/v1/chat/completions", {"messages": [{"role": "user", "content": text}]}
    if kind == "dropped":
        connection = server.send(
            path, body | prompt | {"max_tokens": 300, "stream": rng.random() < 0.5}
        )
        time.sleep(rng.random() / 20)
        connection.close()
        return kind
    status, answer = server.ask(path, body | prompt | {"stream": kind == "streamed"})
    assert status == 200, answer
    if kind == "streamed":
        *_, answer, done = answer.split("data: ")
        assert done == "[DONE]\n\n"
    assert json.loads(answer)["usage"]["completion_tokens"] == n * tokens
    return kind


def soak(server: Server, seeds: range, clients: int = 16) -> Counter[str]:
    """Sends a request for each seed, and checks that the server ends idle with an empty cache."""
    with ThreadPoolExecutor(clients) as pool:
        kinds = Counter(pool.map(partial(_send_one, server), seeds))
    for _ in range(100):
        metrics = server.metrics()
        if metrics["running"] == metrics["queue_length"] == metrics["cache_usage_ratio"] == 0:
            return kinds
        time.sleep(0.05)
    raise AssertionError(f"the server is not idle: {metrics}")
