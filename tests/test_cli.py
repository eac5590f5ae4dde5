import signal
import subprocess

import pytest

from paddle_moe import LLM, SamplingParams
from tests.support import tiny_models
from tests.support.processes import COMMAND, execute, python


def user(text):
    return {"role": "user", "content": text}


def command(name, folder, *options):
    return [*COMMAND, name, "--model_name_or_path", str(folder), *options]


def printed(text):
    """Returns `text` as it is read from a pipe in text mode, which translates carriage returns."""
    return text.replace("\r\n", "\n").replace("\r", "\n") + "\n"


def test_generate_prints_the_answer_and_nothing_else(model_folder):
    folder = model_folder("granite")
    options = [
        "--max_length",
        "20",
        "--temperature",
        "0.8",
        "--seed",
        "3",
        "--quant_type",
        "a8w8",
        "--prefix_cache",
        "False",
    ]
    done = execute(
        command("generate", folder, "--prompt", "你好", "--system", "Be brief.", *options)
    )
    messages = [{"role": "system", "content": "Be brief."}, user("你好")]
    answer = LLM(folder, quant_type="a8w8").chat(messages, SamplingParams(20, 0.8, seed=3))
    assert (done.stdout, done.stderr) == (printed(answer.text), "")


def test_the_models_sampling_values_fill_the_flags_that_are_not_given(tmp_path):
    folder = tiny_models.write("llama", tmp_path)
    (folder / "generation_config.json").write_text('{"temperature": 2.0, "top_k": 5}')
    options = ["--max_length", "20", "--top_k", "50", "--seed", "3"]
    answer = LLM(folder).chat([user("a")], SamplingParams(20, 2.0, top_k=50, seed=3))
    assert execute(command("generate", folder, "--prompt", "a", *options)).stdout == printed(
        answer.text
    )
    assert execute(command("chat", folder, *options), input="a\n").stdout == printed(answer.text)


def test_no_template_and_a_template_file(model_folder, tmp_path):
    folder = model_folder("llama")
    expected = printed(LLM(folder).generate("one\ntwo")[0].text)
    (tmp_path / "own.jinja").write_text("{{ bos_token + messages[0].content }}")
    for template in ("none", tmp_path / "own.jinja"):
        arguments = command(
            "generate", folder, "--prompt", "-", "--max_length", "64", "--chat_template", template
        )
        assert execute(arguments, input="\ufeffone\r\ntwo\r\n\r\n").stdout == expected


def test_chat_remembers_earlier_turns(model_folder):
    llm, params = LLM(model_folder("llama")), SamplingParams(8)
    first = llm.chat([user("a")], params).text
    second = llm.chat([user("a"), {"role": "assistant", "content": first}, user("b")], params).text
    done = execute(command("chat", model_folder("llama"), "--max_length", "8"), input="a\n\nb\n")
    assert (done.stdout, done.stderr) == (printed(first) + printed(second), "")


def test_bench_prints_a_rate_for_each_workload(model_folder):
    lines = execute(
        command("bench", model_folder("granite"), "--max_length", "4", "--repeats", "1")
    ).stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["prefill", "decode", "decode"]
    assert all(float(line.split()[-2]) > 0 for line in lines)


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({}, ["--prompt", "x" * 2000], "but the model allows 1024"),
        ({}, ["--temperature", "nan"], "temperature"),
        ({}, ["--kv_cache_tokens", "2000000000"], "GB of memory"),
        ({"model_type": "mamba"}, [], "'mamba' is not supported"),
        ({"hidden_size": 48}, [], "has shape"),
    ],
)
def test_a_failure_is_one_line(tmp_path, config, options, message):
    folder = tiny_models.write("llama", tmp_path, config=config)
    done = execute(command("generate", folder, "--prompt", "hi", *options), check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.count("\n") == 1 and message in done.stderr


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGPIPE])
def test_ctrl_c_and_a_closed_pipe_end_it_quietly(tmp_path, ending):
    tensors = tiny_models.weights("llama")
    tensors["lm_head.weight"][90:] = 0  # greedy decoding then gives only letters, and no EOS
    folder = tiny_models.write(
        "llama", tmp_path, tensors=tensors, config={"max_position_embeddings": 10**6}
    )
    arguments = command("generate", folder, "--prompt", "hi", "--max_length", "900000")
    with subprocess.Popen(
        arguments,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert process.stdout.read(5)
        process.send_signal(ending) if ending == signal.SIGINT else process.stdout.close()
        assert process.wait(60) == 128 + ending
        assert process.stderr.read().strip() == b""


def test_importing_leaves_logging_as_it_was():
    code = "import logging; from paddle_moe import LLM; logging.getLogger('http').info('request')"
    assert python(code).stderr == ""


def test_help_and_the_references_do_without_paddle():
    done = python(
        """
        import sys
        sys.modules["paddle"] = None
        from paddle_moe import SamplingParams
        from paddle_moe.ops import reference
        from paddle_moe.cli import main
        assert main(["generate", "--model_name_or_path", ".", "--prompt", "hi"]) == 1
        main(["generate", "--help"])
        """
    )
    assert "--quant_type" in done.stdout
    assert '"cpu" extra' in done.stderr


def test_doctor():
    done = execute([*COMMAND, "doctor"])
    assert [line.split()[0] for line in done.stdout.splitlines()] == [
        "Python",
        "Paddle",
        "paddle_moe",
        "Device",
        "Ops",
    ]
    assert "built for CPU" in done.stdout and done.stderr == ""
