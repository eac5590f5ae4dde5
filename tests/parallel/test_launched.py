"""Joining the ranks of mpiexec and of Paddle's launcher."""

import json
import sys

import pytest

from paddle_moe import LLM, SamplingParams
from tests.parallel.jobs import MPIEXEC, Job, program
from tests.support.processes import COMMAND, ROOT, execute

PADDLE_MOE = MPIEXEC.with_name("paddle-moe")


class Launcher:
    def __init__(self, name, folder, jobs):
        self.name, self._folder, self._jobs = name, folder, jobs

    def run(self, *command, status=0):
        """Runs `command` on two ranks, and returns all that they wrote to stdout and stderr."""
        logs = self._folder / "logs"
        start = [MPIEXEC, "-n", 2, sys.executable]
        if self.name == "paddle":
            start = [sys.executable, "-m", "paddle.distributed.launch", "--nproc_per_node", 2]
            start += ["--log_dir", logs]
        self._jobs.append(Job([*start, *command], cwd=self._folder))
        written = "".join(self._jobs[-1].finish(status))
        if self.name == "paddle":
            return "".join(log.read_text() for log in sorted(logs.glob("workerlog.*")))
        return written

    def script(self, code, *arguments, status=0):
        (self._folder / "script.py").write_text(program(code))
        return self.run("script.py", *arguments, status=status)


@pytest.fixture(params=["mpi", "paddle"])
def launcher(request, tmp_path, jobs):
    return Launcher(request.param, tmp_path, jobs)


def printed_values(output):
    return [json.loads(line) for line in output.splitlines() if line.startswith(('["', "[["))]


def test_a_script_runs_on_every_rank(launcher, model_folder, one_rank_answer):
    code = """
    results = []
    for degrees in [{}, {"data_parallel_degree": 2}, {"expert_parallel_degree": 1}]:
        with LLM(MODEL, **degrees) as llm:
            layout = llm.layout
            results.append([layout.tensor, layout.data, layout.expert, answer(llm)])
    results.append([LLM(MODEL, tensor_parallel_degree=1, data_parallel_degree=1).layout.size])
    try:
        LLM(MODEL, tensor_parallel_degree=3)
    except ValueError as error:
        results.append("the launcher has started 2" in str(error))
    say(results)
    """
    layouts = [[*degrees, one_rank_answer] for degrees in ((2, 1, 2), (1, 2, 2), (2, 1, 1))]
    assert (
        printed_values(launcher.script(code, model_folder("mixtral")))
        == [[*layouts, [1], True]] * 2
    )


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("raise KeyError('lost')", "rank 1 failed: KeyError: 'lost'"),
        ("sys.exit()", "rank 1 ended while"),
        ("answer(llm, 3)", "the ranks made different calls"),
    ],
)
def test_a_rank_that_raises_exits_or_makes_another_call_ends_all(
    launcher, model_folder, statement, message
):
    code = f"""
    from paddle_moe.parallel import join
    llm = LLM(MODEL)
    if join().rank == 1:
        {statement}
    answer(llm)
    """
    assert message in launcher.script(code, model_folder("mixtral"), status=None)


@pytest.mark.slow
def test_a_wait_in_shared_memory_for_a_rank_that_has_left_raises(launcher):
    code = """
    import paddle
    from paddle_moe.parallel import join
    group = join().tensor
    try:
        group.index or group.all_reduce(paddle.ones([1]))
    except RankError as error:
        say([group.communicator.name, str(error)])
    """
    expected = ["shared memory", "rank 1 ended while rank 0 was waiting for it"]
    assert printed_values(launcher.script(code, "", status=None)) == [expected]


@pytest.mark.parametrize("launcher", ["mpi"], indirect=True)
def test_an_interrupted_wait_in_shared_memory_cannot_give_wrong_sums_later(launcher):
    code = """
    import paddle, signal
    from paddle_moe.parallel import join
    ranks = join()
    if ranks.rank == 0:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.alarm(1)
        try:
            ranks.tensor.all_reduce(paddle.full([1], 1000.0))
        except KeyboardInterrupt:
            pass
    ranks.all_gather_object(None)
    try:
        say(ranks.tensor.all_reduce(paddle.ones([1])).tolist())
    except ValueError as error:
        say([str(error)])
    """
    refusal = "all_reduce: the group is unusable, as a rank's collective was interrupted"
    assert printed_values(launcher.script(code, "")) == [[refusal]] * 2


def test_rank_zero_alone_writes_a_commands_output(launcher, model_folder, tmp_path):
    prompts = ["one", "二", "three " * 9]
    (tmp_path / "in.json").write_text("".join(json.dumps({"src": p}) + "\n" for p in prompts))
    flags = ["predict", "--model_name_or_path", model_folder("mixtral"), "--data_file", "in.json"]
    flags += ["--decode_strategy", "greedy_search", "--dtype", "float32"]
    flags += ["--src_length", 100, "--max_length", 9]
    execute([*COMMAND, *flags, "--output_file", "alone.json"], cwd=tmp_path)
    launcher.run(PADDLE_MOE, *flags, "--data_parallel_degree", 2)
    assert (tmp_path / "output.json").read_text() == (tmp_path / "alone.json").read_text()


def test_a_commands_error_is_reported_once(launcher):
    flags = ["generate", "--model_name_or_path", "/no/such/model", "--prompt", "a"]
    assert launcher.run(PADDLE_MOE, *flags, status=None).count("paddle-moe: error:") == 1


@pytest.mark.paddlenlp
def test_a_paddlenlp_script_under_run(launcher, tmp_path):
    from tests.paddlenlp_plugin import saved_models

    saved_models.with_tokenizer(tmp_path / "model")
    script = ROOT / "tests/paddlenlp_plugin/predictor_calls.py"
    flags = ["run", script, "--model_name_or_path", tmp_path / "model", "--inference_model"]
    alone = execute([*COMMAND, *flags]).stdout.splitlines()[-1]
    assert launcher.run(PADDLE_MOE, *flags).count(alone) == 2


@pytest.mark.slow
def test_doctor(launcher):
    report = launcher.run(PADDLE_MOE, "doctor")
    assert report.count("right among all ranks") == 4
    assert "shared memory, 2 ranks" in report


def test_commands_start_their_own_ranks(model_folder):
    folder = model_folder("mixtral")
    flags = ["--model_name_or_path", folder, "--prompt", "a", "--chat_template", "none"]
    flags += ["--max_length", 9, "--dtype", "float32", "--tensor_parallel_degree", 2]
    [expected] = LLM(folder, dtype="float32").generate("a", SamplingParams(9))
    assert execute([*COMMAND, "generate", *flags]).stdout == expected.text + "\n"
    report = execute([*COMMAND, "doctor", "--data_parallel_degree", 2]).stdout
    assert "Rank 1" in report
    assert report.count("right among all ranks") == 4
