"""`EngineClient`: when it steps, whom it wakes, and how it ends."""

import contextlib
import gc
import itertools
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import pytest

from paddle_moe import LLM, SamplingParams
from paddle_moe.engine.client import EngineClient
from paddle_moe.engine.jobs import GenerationJob
from paddle_moe.engine.requests import Request, StepOutput
from tests.parallel.jobs import wait_until
from tests.support.processes import python

ENDLESS = 10**9
request_ids = itertools.count()


class FakeEngine:
    """Gives each request one token a step, and logs the calls."""

    def __init__(self):
        self.calls, self.threads, self.before_step = [], set(), lambda: None
        self.remaining, self.groups = {}, {}

    def log(self, call):
        self.calls.append(call)
        self.threads.add(threading.current_thread())

    def reset(self):
        self.remaining = {}

    def add(self, request):
        self.log("add")
        self.remaining[request.id] = request.params.max_tokens
        self.groups[request.id] = request.group

    def abort(self, request_id):
        self.log("abort")
        self.remaining.pop(request_id, None)

    def status(self):
        return len(self.remaining)

    def step(self):
        self.log("step")
        self.before_step()
        self.remaining = {id: count - 1 for id, count in self.remaining.items()}
        return [
            StepOutput(id, 7, finish_reason=None if count else "length")
            for id, count in self.remaining.items()
        ]


def jobs_of(*lengths):
    requests = [Request(next(request_ids), [1], SamplingParams(length)) for length in lengths]
    return [GenerationJob(request, None) for request in requests]


@pytest.fixture
def engine():
    return FakeEngine()


@pytest.fixture
def client(engine):
    client = EngineClient(engine)
    yield client
    client.close()


def test_a_call_arrives_as_one_group_before_one_step_on_one_thread(client, engine):
    list(client.submit(jobs_of(*[1] * 500)))
    assert engine.calls == ["add"] * 500 + ["step"] + ["abort"] * 500
    assert len(set(engine.groups.values())) == 1
    list(client.submit(jobs_of(1)))
    assert len(set(engine.groups.values())) == 2
    assert len(engine.threads) == 1 and threading.current_thread() not in engine.threads


@pytest.mark.parametrize(("streaming", "sizes"), [(False, [1, 2]), (True, [3, 3, 2, 2, 2])])
def test_a_caller_is_woken_once_a_step_or_only_when_a_job_finishes(client, streaming, sizes):
    deliveries = SimpleQueue()
    client.submit(jobs_of(5, 2, 5), streaming=streaming, listener=deliveries.put)
    assert [len(deltas) for deltas in iter(deliveries.get, None)] == sizes


def test_an_unread_stream_pauses_one_step_ahead_of_its_reader(client, engine):
    deltas = iter(client.submit(jobs_of(ENDLESS), streaming=True))
    for count in range(1, 20):
        next(deltas)
        wait_until(lambda: engine.calls.count("step") > count)  # noqa: B023
        assert client.status() == 1 and engine.calls.count("step") == count + 1
    deltas.close()
    assert client.status() == 0


def test_in_lockstep_the_engines_calls_follow_from_the_callers_alone(engine):
    client = EngineClient(engine, lockstep=True)
    for _ in range(100):
        first, second = (client.submit(jobs_of(ENDLESS), streaming=True) for _ in range(2))
        deltas = iter(first)
        next(deltas)
        client.status()
        second.cancel()
        list(client.submit(jobs_of(2)))
        assert len(list(itertools.islice(deltas, 3))) == 3  # two of them are already there
        deltas.close()
    client.close()
    expected = "add add step abort add step step abort step abort"
    assert engine.calls == expected.split() * 100


def test_followers_start_after_the_first_output_of_their_leader(client, engine):
    leader, *followers = jobs = jobs_of(2, 1, 1)
    leader.followers += followers
    assert len(list(client.submit(jobs))) == 3
    assert engine.calls[:5] == ["add", "step", "add", "add", "step"]


def wait_in_threads(pool, client, count):
    futures = [pool.submit(list, client.submit(jobs_of(ENDLESS))) for _ in range(count)]
    assert client.status() == count
    return futures


@pytest.mark.parametrize("kind", [MemoryError, BaseException])
def test_an_exception_in_a_step_reaches_every_caller_and_the_engine_restarts(client, engine, kind):
    def fail():
        engine.before_step = lambda: None
        raise kind("lost")

    with ThreadPoolExecutor(3) as pool:
        futures = wait_in_threads(pool, client, 3)
        engine.before_step = fail
        assert [repr(future.exception()) for future in futures] == [repr(kind("lost"))] * 3
    assert client.status() == 0
    assert len(list(client.submit(jobs_of(3)))) == 1


def test_a_closed_engine_is_freed_at_once_after_a_step_has_raised():
    client = EngineClient(FakeEngine())
    engine, client.engine.before_step = weakref.ref(client.engine), lambda: 1 / 0
    gc.disable()
    try:
        with contextlib.suppress(ZeroDivisionError):
            list(client.submit(jobs_of(1)))
        client.close()
        assert engine() is None
    finally:
        gc.enable()


def test_a_stream_of_commands_does_not_starve_the_steps(client):
    def again():
        client._commands.put(again if polling else lambda: None)

    polling, deliveries = True, SimpleQueue()
    again()
    client.submit(jobs_of(3), listener=deliveries.put)
    try:
        assert len(deliveries.get(timeout=60)) == 1
    finally:
        polling = False


def test_closing_interrupts_a_step_and_tells_every_caller(client, engine):
    stepping = threading.Event()

    def never_end():
        stepping.set()
        while True:
            threading.Event().wait(0.001)

    with ThreadPoolExecutor(3) as pool:
        futures = wait_in_threads(pool, client, 2)
        engine.before_step = never_end
        stepping.wait()
        futures.append(pool.submit(list, client.submit(jobs_of(1))))
        client.close()
        errors = [repr(future.exception()) for future in futures]
    assert errors == ["RuntimeError('the LLM is closed')"] * 3
    for call in (client.status, lambda: client.submit(jobs_of(1))):
        with pytest.raises(RuntimeError, match="closed"):
            call()


def test_it_can_be_closed_from_its_own_thread(client, engine):
    engine.before_step = client.close
    with pytest.raises(RuntimeError, match="closed"):
        list(client.submit(jobs_of(ENDLESS)))


@pytest.mark.parametrize("is_closed", [True, False])
def test_a_closed_or_dropped_llm_frees_its_engine_and_its_thread(model_folder, is_closed):
    llm = LLM(model_folder("granite"))
    engine, thread = weakref.ref(llm.client.engine), llm.client._thread
    stream = llm.stream_tokens([1, 2], SamplingParams(None, ignore_eos=True))
    if is_closed:
        next(stream)
        llm.close()
    else:
        del llm
        assert len(list(itertools.islice(stream, 5))) == 5
        del stream
    assert engine() is None and not thread.is_alive()


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_interpreter_exits_silently_with_requests_in_flight(model_folder, ranks):
    code = """
        import sys, threading
        from paddle_moe import LLM, SamplingParams
        llm = LLM(sys.argv[1], tensor_parallel_degree=int(sys.argv[2]))
        params = SamplingParams(None, ignore_eos=True)
        stream = llm.stream([1], params)
        next(stream)
        threading.Thread(target=llm.generate, args=[[[2]] * 999, params], daemon=True).start()
        while llm.status().running < 2:
            pass
        print("exiting", file=sys.stderr)
        """
    assert python(code, model_folder("granite"), ranks, timeout=120).stderr.endswith("exiting\n")


def test_a_forked_child_fails_inherited_requests_and_the_parent_goes_on(model_folder):
    code = """
        import os, sys
        from paddle_moe import LLM, SamplingParams
        llm = LLM(sys.argv[1])
        tokens = llm.stream_tokens([1], SamplingParams(20, ignore_eos=True))
        next(tokens)
        if os.fork() == 0:
            try:
                list(tokens)
            except RuntimeError as error:
                print(error, llm.status().running)
            sys.exit()
        print(os.wait()[1], len(list(tokens)))
        """
    lines = python(code, model_folder("granite"), timeout=120).stdout.splitlines()
    assert lines == ["the request was started before this process forked 0", "0 19"]


def test_the_callers_paddle_modes_do_not_reach_the_engine(model_folder):
    code = """
        import sys, paddle
        from paddle_moe import LLM
        expected, llm = LLM(sys.argv[1]).generate("hi"), LLM(sys.argv[1])
        paddle.set_default_dtype("float64")
        with paddle.no_grad():
            paddle.enable_static()
            assert llm.generate("hi") == expected
        """
    python(code, model_folder("granite"), timeout=120)
