"""Measures how long heavy requests, accepted or refused, pause another client's stream."""

import json
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from tools.benchmarks.support.report import print_heading, print_row
from tools.benchmarks.support.server_process import Server

_CHAT, _TEXT = "/v1/chat/completions", "/v1/completions"


def _chat(content: str, count: int = 1, **fields: Any) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": content}] * count, **fields}


def _refused() -> Iterator[tuple[str, str, dict[str, Any], int]]:
    """Yields each oversized request's name, route and body, and how many clients send it."""
    too_long = "7" * 200_000
    yield "8 MB of nested lists", _TEXT, {"prompt": "a", "metadata": [[[]]] * 1_600_000}, 1
    yield "4 MB of digits", _TEXT, {"prompt": "7" * 4_000_000}, 1
    yield "100 of those at once", _TEXT, {"prompt": "7" * 4_000_000}, 100
    yield "4 million token ids", _TEXT, {"prompt": [7] * 4_000_000}, 1
    yield "16,000 messages", _CHAT, _chat("<a> " * 100, 16_000), 1
    tools = {"tools": [{"a": index} for index in range(120_000)]}
    yield "120,000 tools", _CHAT, _chat(too_long, chat_template_kwargs=tools), 1
    yield "100,000 control tokens", _CHAT, _chat("<|end_of_text|>" * 100_000), 1


@contextmanager
def _other_stream(server: Server) -> Iterator[list[float]]:
    """Keeps a completion streaming, and yields a growing list of its tokens' arrival times."""
    body = {"prompt": "a", "max_tokens": None, "ignore_eos": True, "stream": True}
    response, times, done = server.send(_TEXT, body).getresponse(), [], threading.Event()

    def read() -> None:
        with response:
            while not done.is_set() and response.readline():
                times.append(time.perf_counter())

    response.readline()
    (reader := threading.Thread(target=read)).start()
    time.sleep(0.1)
    yield times
    time.sleep(0.1)
    done.set()
    reader.join()


def _status(server: Server, path: str, data: bytes) -> int:
    with suppress(ConnectionError):  # the server need not read a body that it has refused
        return server.ask(path, data)[0]
    return 0


def _peak_megabytes(server: Server) -> float:
    with open(f"/proc/{server.process.pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1e3


def report_pauses(server: Server) -> None:
    print_heading("Request", "Statuses", "Longest pause, ms", "Peak memory so far, MB")
    print_row("None", "", "", f"{_peak_megabytes(server):,.0f}")
    for name, path, body, copies in _refused():
        data = json.dumps(body, separators=(",", ":")).encode()
        with _other_stream(server) as times, ThreadPoolExecutor(copies) as pool:
            statuses = set(pool.map(_status, *([each] * copies for each in (server, path, data))))
        pause = 1e3 * np.diff(times).max()
        print_row(name, sorted(statuses), f"{pause:.0f}", f"{_peak_megabytes(server):,.0f}")


def report_waits(server: Server) -> None:
    random = np.random.default_rng(0)
    endless: dict[str, Any] = {"max_tokens": None, "ignore_eos": True}
    prompts = random.integers(100, 40000, (128, 2000)).tolist()
    print_heading("Behind", "A short request's first token, ms", "Longest pause, ms")
    for name, path, body in (
        ("128 prompts of 2,000 tokens", _TEXT, {"prompt": prompts, **endless}),
        ("A chat with n=128", _CHAT, _chat("Tell me a story.", n=128, **endless)),
    ):
        data = json.dumps(body).encode()
        with _other_stream(server) as times:
            large = server.send(path, data)
            time.sleep(5)
            start = time.perf_counter()
            server.ask(_CHAT, _chat("Hello", max_tokens=1))
            wait = time.perf_counter() - start
        large.close()
        print_row(name, f"{1e3 * wait:.0f}", f"{1e3 * np.diff(times).max():.0f}")
