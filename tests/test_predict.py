import json
import resource
import signal
import subprocess
import sys
import time

import pytest

from paddle_moe import LLM, SamplingParams
from paddle_moe.cli import loading, main
from paddle_moe.cli.examples import OrderedOutput
from tests.support import tiny_models
from tests.support.processes import COMMAND, ROOT, execute

SHORT = ["--src_length", "200", "--max_length", "9"]
GREEDY = ["--decode_strategy", "greedy_search"]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.fixture
def predict(model_folder, tmp_path, monkeypatch, capsys):
    """Runs the command in this process; gives its status, its stderr and the lines written."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(loading, "import_paddle", lambda: None)
    handler = signal.getsignal(signal.SIGTERM)

    def run(data, *flags):
        if data is not None:
            path = tmp_path / "data.json"
            path.write_bytes(data) if isinstance(data, bytes) else write_lines(path, data)
            flags = ("--data_file", "data.json", *flags)
        status = main(
            ["predict", "--model_name_or_path", str(model_folder("granite")), *SHORT, *flags]
        )
        output = tmp_path / "output.json"
        return status, capsys.readouterr().err, read_lines(output) if output.exists() else None

    yield run
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture
def llm(model_folder):
    return LLM(model_folder("granite"))


def turn(role, text):
    return {"role": role, "content": text}


def test_prompts_and_chats_in_input_order(predict, llm, tmp_path):
    data = [
        {"src": "你好 \u2028 🙂" * 8, "tgt": "=1+1"},
        {"src": "b"},
        {"src": ["one", "three"], "tgt": ["two", "four"]},
        {"src": ["alone"]},
    ]
    fused = [
        "--inference_model",
        "--block_attn",
        "true",
        "--append_attn",
        "--use_flash_attention",
        "0",
    ]
    idle = ["--mode", "dynamic", "--quant_type", "", "--block_size", "64", "--batch_size", "2"]
    status, _, lines = predict(data, *GREEDY, *fused, *idle, "--max_step_tokens", "50")
    chats = [
        [turn("user", data[0]["src"])],
        [turn("user", "b")],
        [turn("user", "one"), turn("assistant", "two"), turn("user", "three")],
        [turn("user", "alone")],
    ]
    answers = [llm.chat(chat, SamplingParams(9)).text for chat in chats]
    assert status == 0
    assert lines == [
        data[0] | {"output": answers[0]},
        {"src": "b", "tgt": "", "output": answers[1]},
        {"src": [["one", "two"], ["three", "four"]], "tgt": "", "output": answers[2]},
        {"src": [["alone", ""]], "tgt": "", "output": answers[3]},
    ]
    assert "你好" in (tmp_path / "output.json").read_text("utf-8")


def test_without_a_template_long_prompts_are_cut_from_the_left_and_reported(predict, llm):
    data = [{"src": "abc"}, {"src": "abcdefgh"}, {"src": ["x", "y"], "tgt": ["z", "w"]}]
    _, report, lines = predict(data, *GREEDY, "--chat_template", "none", "--src_length", "5")
    expected = llm.generate(["abc", "efgh", "x"], SamplingParams(9))
    assert [line["output"] for line in lines] == [
        llm.tokenizer.decode(c.token_ids) for c in expected
    ]
    assert "cut to their last 5 tokens (--src_length): 1, the first at data.json, line 2" in report
    assert "only the first turn" in report and lines[2]["tgt"] == "z"


def test_the_defaults_are_the_predictors(predict, llm):
    _, _, lines = predict(None, "--seed", "4", "--batch_size", "2")
    chat = [turn("user", "解释一下温故而知新")]
    assert [line["output"] for line in lines] == [
        llm.chat(chat, SamplingParams(9, 0.95, top_p=0.7, seed=seed, min_tokens=1)).text
        for seed in (4, 5)
    ]


def test_benchmark_decodes_to_the_end(predict):
    assert "18 new tokens" in predict([{"src": "a"}, {"src": "b"}], "--benchmark")[1]


def test_a_file_saved_on_windows(predict):
    clean = predict([{"src": "你好"}, {"src": "b"}], *GREEDY)
    saved = '\ufeff{"src": "你好"}\r\n\r\n  \r\n{"src": "b"}'.encode()
    assert predict(saved, *GREEDY) == clean


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"src": "a"', "not JSON"),
        (b'[\n{"src": "a"}\n]', "column 2. Each line must be one whole object"),
        (b'{"tgt": "a"}', '"src"'),
        (b'["a"]', '"src"'),
        (b'{"src": 5}', '"src" must be'),
        (b'{"src": []}', '"src" must be'),
        (b'{"src": ["a", "b"]}', '"tgt" must list'),
        (b'{"src": "\\ud800"}', "UTF-8"),
        ('{"src": "你好"}'.encode("gbk"), "UTF-8"),
        (b"[" * 100_000, "recursion"),
    ],
    ids=lambda value: str(value[:20]),
)
def test_a_bad_line_is_named_before_the_model_is_looked_for(predict, tmp_path, line, message):
    write_lines(tmp_path / "output.json", ["earlier"])
    status, report, lines = predict(b'{"src": "a"}\n\n' + line, "--model_name_or_path", "./absent")
    assert (status, lines) == (1, ["earlier"])
    assert "data.json, line 3" in report and message in report


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--lora_path", "x"], "--lora_path"),
        (["--prefix_path", "x"], "--prefix_path"),
        (["--mode", "static"], "--mode"),
        (["--avx_model"], "--avx_model"),
        (["--block_size", "16"], "--block_size"),
        (["--decode_strategy", "beam_search"], "beam_search"),
        (["--top_p", "2"], "top_p"),
        (["--max_length", "4000"], "--total_max_length"),
        (["--max_length", "900"], "the model"),
        (["--kv_cache_tokens", "64"], "the KV cache"),
        (["--chat_template", "absent.json"], "absent.json"),
        (["--output_file", "data.json"], "is the data file"),
        (["--output_file", "absent/out.json"], "a folder that exists"),
        (["--model_name_or_path", "./absent"], "no folder"),
    ],
)
def test_a_run_that_cannot_start_says_why_and_changes_no_file(predict, tmp_path, flags, message):
    write_lines(tmp_path / "output.json", ["earlier"])
    status, report, lines = predict([{"src": "a"}], *flags)
    assert (status, lines, read_lines(tmp_path / "data.json")) == (1, ["earlier"], [{"src": "a"}])
    assert message in report


def test_a_failed_prompt_keeps_its_line(predict, tmp_path):
    tensors = tiny_models.weights("llama")
    poisoned = LLM(tiny_models.write("llama", tmp_path / "m")).tokenizer.encode("!")[-1]
    tensors["model.embed_tokens.weight"][poisoned] = float("nan")
    folder = tiny_models.write("llama", tmp_path / "m", tensors=tensors)
    data = [{"src": "a"}, {"src": "!"}, {"src": "b"}]
    status, report, lines = predict(
        data, *GREEDY, "--model_name_or_path", str(folder), "--max_length", "1"
    )
    assert status == 1 and "line 2: the model's logits are not finite" in report
    assert ["error" in line for line in lines] == [False, True, False]


def test_lines_that_finished_early_are_kept_too(tmp_path):
    output = OrderedOutput(tmp_path / "out.json")
    for index in (3, 0, 2):
        output.add(index, {"line": index})
    assert read_lines(tmp_path / "out.json") == [{"line": 0}]
    output.close()
    assert read_lines(tmp_path / "out.json") == [{"line": index} for index in (0, 2, 3)]


def long_run(model_folder, tmp_path, count):
    data = write_lines(tmp_path / "data.json", [{"src": str(index)} for index in range(count)])
    return ["--model_name_or_path", str(model_folder("llama")), "--data_file", str(data), *SHORT]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_keeps_its_finished_lines(model_folder, tmp_path, signal_number):
    flags = [*long_run(model_folder, tmp_path, 5000), "--max_length", "300"]
    output = tmp_path / "output.json"
    with subprocess.Popen(
        [*COMMAND, "predict", *flags], cwd=tmp_path, stderr=subprocess.PIPE, text=True
    ) as run:
        while run.poll() is None and not (output.exists() and output.stat().st_size):
            time.sleep(0.02)
        run.send_signal(signal_number)
        report = run.communicate(timeout=60)[1]
    sources = [int(line["src"]) for line in read_lines(output)]
    assert run.returncode == 128 + signal_number and sources == sorted(sources) and sources[0] == 0
    assert report.strip() == f"paddle-moe: wrote {len(sources)} of 5000 lines to output.json"


def test_a_full_disk_leaves_whole_lines(model_folder, tmp_path):
    done = execute(
        [sys.executable, ROOT / "tools/predictor.py", *long_run(model_folder, tmp_path, 50)],
        cwd=tmp_path,
        check=False,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)),
    )
    assert done.returncode == 1 and "cannot write output.json: File too large" in done.stderr
    assert 0 < len(read_lines(tmp_path / "output.json")) < 50
