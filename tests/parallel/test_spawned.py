"""Starting and ending the ranks that `LLM` spawns. No program here has a `__main__` guard."""

import json
import shutil
import signal
import time
from types import SimpleNamespace

import psutil
import pytest

from paddle_moe import LLM
from paddle_moe.parallel import RankError
from paddle_moe.parallel.launch.spawn import SpawnExecutor
from tests.parallel import on_ranks
from tests.parallel.jobs import Job, wait_until

BOTH = pytest.mark.parametrize("transport", ["mpi", "paddle"])
DECODES_FOR_EVER = """
    llm = LLM(MODEL, tensor_parallel_degree=2)
    say(answer(llm))
    try:
        while True:
            answer(llm, 100)
    except RankError as error:
        say(str(error))
        try:
            answer(llm)
        except RankError:
            say("and again")
    except KeyboardInterrupt:
        say(answer(llm))
        raise
"""


@pytest.fixture
def start(jobs, model_folder):
    def start(code, transport="mpi", **env):
        env["PADDLE_MOE_TRANSPORT"] = transport
        jobs.append(Job.python(code, model_folder("mixtral"), env=env))
        return jobs[-1]

    return start


@BOTH
def test_two_jobs_run_side_by_side_and_listen_only_on_loopback(start, transport, one_rank_answer):
    code = """
    llm = LLM(MODEL, expert_parallel_degree=2)
    say(answer(llm))
    input()
    """
    pair = [start(code, transport) for _ in range(2)]
    assert [json.loads(job.line()) for job in pair] == [one_rank_answer] * 2
    assert pair[0].ports_open_beyond_loopback() == []
    for job in pair:
        job.resume()
        job.finish()


@BOTH
@pytest.mark.parametrize(
    ("signal_number", "reason"),
    [(signal.SIGKILL, "died"), (signal.SIGSTOP, "gave no heartbeat for 3 s")],
)
def test_a_rank_is_lost_while_decoding(start, transport, signal_number, reason):
    job = start(DECODES_FOR_EVER, transport, PADDLE_MOE_RANK_TIMEOUT="3")
    job.line()
    job.rank(1).send_signal(signal_number)
    assert f"rank 1 {reason}" in job.line()
    assert "and again" in job.line()
    job.finish()


@BOTH
@pytest.mark.parametrize("stopped", [[], [1], [0, 1]], ids=str)
def test_killing_the_parent_ends_every_rank(start, transport, stopped):
    job = start(DECODES_FOR_EVER, transport)
    job.line()
    for rank in stopped:
        job.rank(rank).suspend()
    job.process.kill()
    job.finish(-signal.SIGKILL)


def test_ctrl_c_leaves_the_model_usable_and_nothing_behind(start, one_rank_answer):
    job = start(DECODES_FOR_EVER)
    job.line()
    time.sleep(0.2)
    job.interrupt()
    assert json.loads(job.line()) == one_rank_answer
    job.finish(None)


def test_ctrl_c_while_the_ranks_start(start):
    job = start("LLM(MODEL, tensor_parallel_degree=2)")
    wait_until(lambda: len(job.processes()) >= 4)
    job.interrupt()
    assert "KeyboardInterrupt" in job.finish(None)[1]


def test_a_fork_neither_uses_nor_ends_the_ranks(start, one_rank_answer):
    job = start("""
    llm = LLM(MODEL, tensor_parallel_degree=2)
    if os.fork() == 0:
        try:
            answer(llm)
        except RuntimeError as error:
            say(str(error))
        sys.exit()
    os.wait()
    say(answer(llm))
    llm.close()
    input()
    """)
    assert "forks" in job.line()
    assert json.loads(job.line()) == one_rank_answer
    wait_until(lambda: len(job.processes()) == 1)
    job.resume()
    job.finish()


@BOTH
def test_waiting_ranks_neither_time_out_nor_spin_and_an_error_ends_all(
    monkeypatch, jobs, transport
):
    monkeypatch.setenv("PADDLE_MOE_TRANSPORT", transport)
    monkeypatch.setenv("PADDLE_MOE_RANK_TIMEOUT", "2")
    executor = SpawnExecutor(2, on_gpu=False)
    ranks = [psutil.Process(pid) for pid in executor.call(on_ranks.process_id)]

    def busy_seconds():
        return sum(sum(rank.cpu_times()[:2]) for rank in ranks)

    before = busy_seconds()
    assert executor.call(on_ranks.sum_after_a_slow_rank, 3) == [2, 2]
    time.sleep(3)
    assert busy_seconds() - before < 2  # spinning would take 9
    with pytest.raises(RankError, match="rank 1 failed: OSError: no such shard") as raised:
        executor.call(on_ranks.fail_on_rank_one)
    assert "in fail_on_rank_one" in str(raised.value.__cause__)
    wait_until(lambda: not any(rank.is_running() for rank in ranks))


def test_a_bad_checkpoint_gives_the_ranks_error(jobs, model_folder, tmp_path):
    shutil.copytree(model_folder("mixtral"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "model.safetensors").write_bytes(b"")
    before = psutil.Process().children()
    with pytest.raises(RankError, match=r"rank \d failed: CheckpointError: .*model\.safetensors"):
        LLM(tmp_path, tensor_parallel_degree=2)
    assert psutil.Process().children() == before


def test_too_little_shared_memory_is_an_early_error(model_folder, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1 << 20))
    with pytest.raises(MemoryError, match=r"/dev/shm.*PADDLE_MOE_TRANSPORT=paddle"):
        LLM(model_folder("mixtral"), tensor_parallel_degree=2)
