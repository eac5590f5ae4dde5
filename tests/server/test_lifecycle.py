"""Keys, queues, clients that leave, signals and failures."""

import json
import os
import signal
import socket

import openai
import psutil
import pytest

from paddle_moe import LLM, SamplingParams
from tests.parallel.jobs import wait_until
from tests.server.conftest import client_of
from tests.support import tiny_models

ENDLESS = {"prompt": "secret words", "max_tokens": None, "ignore_eos": True}


def test_a_public_address_needs_a_key(start):
    with pytest.raises(RuntimeError, match="--allow_no_api_key"):
        start("--host", "0.0.0.0")
    with start(env=os.environ | {"PADDLE_MOE_API_KEY": "right"}) as server:
        [listening] = psutil.Process(server.process.pid).net_connections()
        assert listening.laddr.ip == "127.0.0.1"
        assert client_of(server, "right").models.list().data
        with pytest.raises(openai.AuthenticationError):
            client_of(server, "wrong").completions.create(model="a/tiny", prompt="a")
        assert [server.ask(path)[0] for path in ("/health", "/metrics", "/v1/models")] == [
            200,
            401,
            401,
        ]
        with pytest.raises(RuntimeError, match="Address already in use"):
            start("--port", server.port)


def test_a_full_queue_and_clients_that_leave_it(start):
    with start("--max_queue", 2) as server:
        connections = [
            server.send("/v1/completions", ENDLESS | {"stream": s}) for s in (True, False)
        ]
        wait_until(lambda: server.metrics()["running"] == 2)
        assert server.ask("/v1/completions", {"prompt": "a"})[0] == 429
        for connection in connections:
            connection.close()
        wait_until(lambda: server.metrics()["cache_usage_ratio"] == 0, 5)
        assert server.ask("/v1/completions", {"prompt": "a"})[0] == 200


def test_a_stream_goes_on_beside_a_long_prompt(start):
    with start() as server:
        long = server.send("/v1/completions", ENDLESS | {"stream": True})
        wait_until(lambda: server.metrics()["running"] == 1)
        before = server.metrics()["time_between_tokens_seconds_count"]
        assert server.ask("/v1/completions", {"prompt": [5] * 10_240, "max_tokens": 1})[0] == 200
        assert server.metrics()["time_between_tokens_seconds_count"] - before >= 10_240 / 256
        long.close()


@pytest.mark.parametrize("ranks", [1, 2])
def test_sigterm_lets_a_request_finish_and_no_prompt_is_logged(start, ranks):
    with start("--tensor_parallel_degree", ranks, "--shutdown_seconds", 600) as server:
        response = server.send(
            "/v1/completions", ENDLESS | {"max_tokens": 3000, "stream": True}
        ).getresponse()
        top = psutil.Process(server.process.pid)
        for process in [*top.children(recursive=True), top]:  # as systemd does
            process.terminate()
        assert response.read().count(b"data: ") == 3001
        assert server.process.communicate(timeout=30)[1] == ""
        assert server.process.returncode == 0


def test_logits_that_are_not_finite_fail_one_request(start, tmp_path):
    tensors = tiny_models.weights("llama")
    tensors["model.embed_tokens.weight"][9] = float("nan")
    with start(model=tiny_models.write("llama", tmp_path, tensors=tensors)) as server:
        assert [
            server.ask("/v1/completions", {"prompt": [t], "max_tokens": 1})[0] for t in (9, 8)
        ] == [500, 200]


@pytest.mark.parametrize("busy", [True, False])
def test_a_dead_rank_fails_the_requests_and_ends_the_server(start, busy):
    with start("--data_parallel_degree", 2) as server:
        assert server.ask("/v1/completions", {"prompt": "a", "n": 2})[0] == 200
        assert server.metrics()["expert_tokens_total"] > 0
        pending = [
            server.send("/v1/completions", ENDLESS | {"stream": s}) for s in (True, False) if busy
        ]
        wait_until(lambda: server.metrics()["running"] == len(pending))
        psutil.Process(server.process.pid).children(recursive=True)[-1].send_signal(signal.SIGKILL)
        for connection in pending:
            last = connection.getresponse().read().split(b"data: ")[-1]
            assert "died" in json.loads(last)["error"]["message"]
        assert "died" in server.process.communicate(timeout=30)[1].splitlines()[-1]
        assert server.process.returncode == 1


def test_ctrl_c_waits_for_a_request_and_a_second_one_drops_it(start):
    with start() as server:
        response = server.send("/v1/completions", ENDLESS | {"stream": True}).getresponse()
        server.process.send_signal(signal.SIGINT)
        assert "Ctrl-C again" in server.process.stderr.readline()
        assert len(response.read(200_000)) == 200_000
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(30) == 130


def test_sigterm_has_a_deadline(start):
    with start("--shutdown_seconds", 1) as server:
        response = server.send("/v1/completions", ENDLESS | {"stream": True}).getresponse()
        server.process.terminate()
        assert b"shutting down" in response.read().split(b"data: ")[-1]
        assert server.process.wait(30) == 0


def patched(tmp_path, code):
    """An environment in which the server first runs this."""
    (tmp_path / "sitecustomize.py").write_text(code)
    return os.environ | {"PYTHONPATH": str(tmp_path)}


FAULT = """
from paddle_moe.engine.runner import Runner
run, is_broken = Runner.run, False

def faulty(self, chunks, rows):
    global is_broken
    if is_broken or any(chunk.sequence.tokens == [9] for chunk in chunks):
        is_broken = {lasts}
        raise {error}
    return run(self, chunks, rows)

Runner.run = faulty
"""


@pytest.mark.parametrize(
    ("error", "status", "cause"),
    [("MemoryError", 503, "out of memory"), ("OSError", 500, "OSError")],
)
def test_a_failed_step_fails_its_requests_and_the_server_goes_on(
    start, tmp_path, error, status, cause
):
    with start(env=patched(tmp_path, FAULT.format(error=error, lasts=False))) as server:
        answer = server.ask("/v1/completions", {"prompt": [9]})
        assert answer[0] == status and cause in answer[1]
        assert server.ask("/v1/completions", {"prompt": [8]})[0] == server.ask("/health")[0] == 200


def test_an_engine_that_stays_broken_ends_the_server(start, tmp_path):
    with start(env=patched(tmp_path, FAULT.format(error="OSError('lost')", lasts=True))) as server:
        assert "OSError: lost" in server.ask("/v1/completions", {"prompt": [9]})[1]
        assert "OSError: lost" in server.process.communicate(timeout=30)[1].splitlines()[-1]
        assert server.process.returncode == 1


def test_memory_that_never_comes_back_ends_the_server(start, tmp_path):
    with start(env=patched(tmp_path, FAULT.format(error="MemoryError", lasts=True))) as server:
        assert all(server.ask("/v1/completions", {"prompt": [9]})[0] >= 500 for _ in range(4))
        assert "MemoryError" in server.process.communicate(timeout=30)[1].splitlines()[-1]
        assert server.process.returncode == 1


def test_a_half_sent_header_is_dropped_and_a_long_stream_is_not(start, tmp_path):
    impatient = "from paddle_moe.server import config; config.HEADER_SECONDS = 0.5"
    with start(env=patched(tmp_path, impatient)) as server:
        stream = server.send("/v1/completions", ENDLESS | {"stream": True}).getresponse()
        for earlier in (b"", b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n"):
            with socket.create_connection(("127.0.0.1", server.port), 30) as connection:
                connection.sendall(earlier + b"POST /v1/completions HTTP/1.1\r\nHo")
                assert connection.makefile("rb").read().count(b"200 OK") == bool(earlier)
        assert server.metrics()["running"] == 1
        stream.close()


def test_a_client_that_stops_reading_is_dropped_and_its_request_aborted(start, tmp_path):
    impatient = "from paddle_moe.server import config; config.STALL_SECONDS = 1"
    body = json.dumps(ENDLESS | {"stream": True, "logprobs": 20})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n"
    with start(env=patched(tmp_path, impatient)) as server, socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        stalled.connect(("127.0.0.1", server.port))
        stalled.sendall((head + body).encode())
        wait_until(lambda: 'choices_total{reason="abandoned"} 1' in server.ask("/metrics")[1])
        assert server.metrics()["cache_usage_ratio"] == 0


def test_the_models_sampling_values_fill_what_a_request_leaves_unset(start, tmp_path):
    folder = tiny_models.write("llama", tmp_path)
    (folder / "generation_config.json").write_text('{"temperature": 3.0, "top_k": 5}')
    with start(model=folder) as server:
        [choice] = (
            client_of(server)
            .completions.create(
                model="a/tiny", prompt="a", seed=1, temperature=None, extra_body={"top_k": 50}
            )
            .choices
        )
    assert choice.text == LLM(folder).generate("a", SamplingParams(16, 3.0, 50, seed=1))[0].text
