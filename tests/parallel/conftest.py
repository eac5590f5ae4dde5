from pathlib import Path

import pytest

from paddle_moe import LLM, SamplingParams
from paddle_moe.engine import startup
from paddle_moe.parallel.launch.spawn import SpawnExecutor
from tests.parallel.jobs import wait_until


class SharedExecutor(SpawnExecutor):
    """Its ranks outlive each `LLM`, so that many tests share one start-up."""

    def release(self, cleanup):
        self.call(cleanup)


@pytest.fixture(scope="module")
def spawned(request):
    """The parameter is (transport, size). The transport is "shared", "mpi", "paddle" or "cards"."""
    transport, size = request.param
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PADDLE_MOE_TRANSPORT", "paddle" if transport == "paddle" else "mpi")
        patch.setenv("PADDLE_MOE_SHARED_MEMORY", "0" if transport in ("mpi", "paddle") else "1")
        executor = SharedExecutor(size, on_gpu=transport == "cards")
    executor.size, executor.transport = size, transport
    yield executor
    executor.close()


@pytest.fixture
def executor(spawned, monkeypatch):
    monkeypatch.setattr(startup, "create_executor", lambda size, device: spawned)
    return spawned


@pytest.fixture
def jobs():
    """Collects a test's jobs, kills them afterwards, and checks that they leak no shared memory."""
    before, running = set(Path("/dev/shm").iterdir()), []
    yield running
    for job in running:
        job.kill()
    # Another test's ranks have files there for a moment as they start.
    wait_until(lambda: set(Path("/dev/shm").iterdir()) <= before)


@pytest.fixture(scope="session")
def one_rank_answer(model_folder):
    alone = LLM(model_folder("mixtral"))
    return alone.generate([5, 6, 7], SamplingParams(8, ignore_eos=True))[0].token_ids
