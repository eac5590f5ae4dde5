"""Two ranks on the emulated device's two cards, joined by the stand-in for NCCL."""

import json
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from paddle_moe import SamplingParams
from paddle_moe.cli.doctor_collectives import check_collectives
from paddle_moe.decoder.latent_attention import MIN_EXPANDED_QUERIES
from paddle_moe.ops.device import Device
from paddle_moe.parallel import Layout, nccl
from tests.parallel import on_ranks
from tests.parallel.jobs import Job
from tests.parallel.test_launched import Launcher
from tests.parallel.test_on_ranks import assert_gradients_equal_one_ranks, load
from tests.parallel.test_spawned import DECODES_FOR_EVER
from tests.support.tiny_models import PROMPT

pytestmark = pytest.mark.device
on_two_cards = pytest.mark.parametrize("spawned", [("cards", 2)], indirect=True, ids=["cards"])

# With two replicas, one gets two sequences, and later has none while the other still decodes.
PROMPTS = [PROMPT[:9], PROMPT[5:8], PROMPT[2:4]]
PARAMS = [SamplingParams(tokens, ignore_eos=True, logprobs=True) for tokens in (9, 5, 5)]


def assert_answers_as_on_cpu(llm, folder, prompts=PROMPTS):
    expected = load(folder, device="cpu").generate(prompts, PARAMS)
    for answer, on_cpu in zip(llm.generate(prompts, PARAMS), expected, strict=True):
        assert answer.token_ids == on_cpu.token_ids
        np.testing.assert_allclose(answer.logprobs, on_cpu.logprobs, atol=1e-4)


@on_two_cards
def test_each_rank_has_a_card_and_doctors_collectives_are_right(executor):
    assert executor.call(on_ranks.card_name) == ["emulator:0", "emulator:1"]
    transport, *trials = check_collectives(executor, Layout(2), None)
    assert "NCCL, 2 ranks" in transport and len(trials) == 4


@on_two_cards
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("olmoe", Layout(2, 1, 1)),  # whose QK norm spans the ranks
        ("granite", Layout(2, 1, 2)),
        ("qwen2_moe", Layout(1, 2, 2)),
        ("deepseek_v2_lite", Layout(1, 2, 1)),
    ],
    ids=str,
)
def test_a_decode_step_is_one_graph_and_reads_nothing_back(executor, model_folder, name, layout):
    executor.call(on_ranks.count_steps)
    with load(model_folder(name), layout) as llm:
        assert_answers_as_on_cpu(llm, model_folder(name))
    replayed = {"graph_launches": 1, "launches": 0}
    replayed |= {"read_backs": 0, "blocking_uploads": 0, "synchronizations": 0}
    for steps in executor.call(on_ranks.counted_steps):
        # After the prefill, each of two sizes is recorded in one step and captured in the next.
        assert [step["graph_launches"] for step in steps] == [0, *[0, 1, 1, 1] * 2]
        for step in steps[3:5] + steps[7:]:
            assert {name: step[name] for name in replayed} == replayed


@on_two_cards
def test_each_rank_expands_its_own_heads_of_a_long_prefill(executor, model_folder):
    prompts = [PROMPTS[0], (PROMPT * 2)[:MIN_EXPANDED_QUERIES], PROMPTS[2]]
    with load(model_folder("deepseek_v2_lite"), Layout(2)) as llm:
        assert_answers_as_on_cpu(llm, model_folder("deepseek_v2_lite"), prompts)


@on_two_cards
def test_if_one_rank_cannot_capture_then_none_uses_a_graph(executor, model_folder):
    executor.call(on_ranks.count_steps)
    executor.call(on_ranks.set_on_rank_one, "EMULATED_NO_GRAPHS", "1")
    try:
        with load(model_folder("mixtral"), Layout(1, 2, 2)) as llm:
            assert_answers_as_on_cpu(llm, model_folder("mixtral"))
    finally:
        executor.call(on_ranks.set_on_rank_one, "EMULATED_NO_GRAPHS", None)
    for steps in executor.call(on_ranks.counted_steps):
        assert [step["graph_launches"] for step in steps] == [0] * 9


@on_two_cards
def test_a_training_step(executor, rng):
    assert_gradients_equal_one_ranks(executor, rng, {"expert_size": 11, "num_experts": 7})


def test_ranks_use_only_the_variants_that_all_of_them_chose(jobs):
    code = """
    from paddle_moe.engine import startup
    from tests.parallel import on_ranks
    say(startup.create_executor(2, None).call(on_ranks.launches_when_rank_one_lacks_blas))
    """
    jobs.append(Job.python(code, ""))
    assert json.loads(jobs[-1].finish()[0]) == [[2, 0], [2, 0]]


def test_if_one_rank_cannot_join_nccl_then_tensors_go_through_the_host(jobs, model_folder):
    code = """
    from paddle_moe.engine import startup
    from tests.parallel import on_ranks
    executor = startup.create_executor(2, None)
    executor.call(on_ranks.set_on_rank_one, "EMULATED_NO_NCCL", "1")
    startup.create_executor = lambda size, device: executor
    options = {"dtype": "float32", "kv_cache_tokens": 256}
    llms = LLM(MODEL, tensor_parallel_degree=2, **options), LLM(MODEL, device="cpu", **options)
    say([answer(llm) for llm in llms])
    """
    jobs.append(Job.python(code, model_folder("mixtral")))
    out, err = jobs[-1].finish()
    on_cards, on_cpu = json.loads(out)
    assert on_cards == on_cpu
    assert "rank 1 cannot use NCCL: NCCL's connection failed: unhandled system error" in err


def test_a_dead_rank_ends_the_one_that_waits_in_nccl(jobs, model_folder):
    jobs.append(job := Job.python(DECODES_FOR_EVER, model_folder("mixtral")))
    job.line()
    job.rank(1).kill()
    assert "rank 1 died" in job.line()
    job.finish()


@pytest.mark.slow
def test_a_rank_that_exits_cleanly_ends_the_one_that_waits_in_nccl(jobs, tmp_path):
    code = """
    import paddle
    from paddle_moe.parallel import join
    group = join().tensor
    say(group.communicator.name)
    group.index or group.all_reduce(paddle.ones([1])).item()
    """
    written = Launcher("mpi", tmp_path, jobs).script(code, "", status=None)
    assert '"NCCL"' in written and "rank 1 ended while rank 0 was waiting for it" in written


def test_a_connection_that_never_completes_is_given_up(monkeypatch):
    released = threading.Event()
    stuck = SimpleNamespace(load_nccl=lambda *_: b"", connect_nccl=lambda *_: released.wait())
    monkeypatch.setattr(nccl, "library", stuck)
    monkeypatch.setattr(nccl, "_CONNECT_SECONDS", 0)
    alone = SimpleNamespace(all_gather_object=lambda value: [value])
    with pytest.raises(nccl.UnavailableError, match="no connection in 0 s"):
        nccl.connect(range(1), 0, Device.named(None), alone)
    released.set()


@on_two_cards
def test_a_rank_cannot_change_its_card(executor):
    assert all("cannot change its card" in each for each in executor.call(on_ranks.swap_cards))
