"""Keys, queues, clients that leave, signals and failures."""

import json
import os
import signal

import openai
import psutil
import pytest

from tests.parallel.jobs import wait_until
from tests.server.conftest import client_of
from tests.support import tiny_models

ENDLESS = {"prompt": "secret words", "max_tokens": None, "ignore_eos": True}
LONG_CONTEXT = ["--total_max_length", 200_000]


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
    with start("--max_queue", 2, *LONG_CONTEXT) as server:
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
    with start(*LONG_CONTEXT) as server:
        long = server.send("/v1/completions", ENDLESS | {"stream": True})
        wait_until(lambda: server.metrics()["running"] == 1)
        before = server.metrics()["time_between_tokens_seconds_count"]
        assert server.ask("/v1/completions", {"prompt": [5] * 10_240, "max_tokens": 1})[0] == 200
        assert server.metrics()["time_between_tokens_seconds_count"] - before >= 10_240 / 256
        long.close()


@pytest.mark.parametrize("ranks", [1, 2])
def test_sigterm_lets_a_request_finish_and_no_prompt_is_logged(start, ranks):
    with start(*LONG_CONTEXT, "--tensor_parallel_degree", ranks) as server:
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
def test_a_dead_rank_fails_health_and_the_requests(start, busy):
    with start("--data_parallel_degree", 2, *LONG_CONTEXT) as server:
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
        wait_until(lambda: server.ask("/health")[0] == 503)
        assert server.ask("/v1/completions", {"prompt": "a"})[0] == 503
        assert server.metrics()["engine_up"] == 0


def test_ctrl_c_waits_for_a_request_and_a_second_one_drops_it(start):
    with start(*LONG_CONTEXT) as server:
        response = server.send("/v1/completions", ENDLESS | {"stream": True}).getresponse()
        server.process.send_signal(signal.SIGINT)
        assert "Ctrl-C again" in server.process.stderr.readline()
        assert len(response.read(200_000)) == 200_000
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(30) == 130
