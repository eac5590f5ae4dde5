import json
import resource
import signal
import subprocess
import sys
import time

import pytest

from paddle_moe import LLM, SamplingParams
from paddle_moe.cli import loading, main
from paddle_moe.cli.answers import open_answers
from paddle_moe.engine.requests import derive_seed
from paddle_moe.text.tokenizer import Tokenizer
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
    """Runs the command in this process; returns its status, stderr and output lines."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(loading, "import_paddle", lambda: None)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}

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
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture
def llm(model_folder):
    return LLM(model_folder("granite"))


def turn(role, text):
    return {"role": role, "content": text}


@pytest.mark.parametrize("name", ["qwen3_5_moe", "phi3"])
def test_a_nested_model_and_one_with_longrope(predict, model_folder, name):
    """The predictor's default of 4096 tokens must not choose this Phi-3's long factors."""
    folder = model_folder(name)
    _, _, [line] = predict([{"src": "Hi"}], *GREEDY, "--model_name_or_path", str(folder))
    assert line["output"] == LLM(folder).chat([turn("user", "Hi")], SamplingParams(9)).text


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
        for seed in (4, derive_seed(4, 1))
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
        (b'{"src": [{"type": "image", "image": "a.png"}, "a"]}', '"src" has image'),
        (b'{"src": "<video>", "videos": ["a.mp4"], "images": []}', "it has videos"),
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
        (["--mode", "eager"], "--mode"),
        (["--avx_model"], "--avx_model"),
        (["--block_size", "16"], "--block_size"),
        (["--decode_strategy", "beam_search"], "beam_search"),
        (["--top_p", "2"], "top_p"),
        (["--max_length", "4000"], "--total_max_length"),
        (["--max_length", "900"], "the model"),
        (["--total_max_length", "2000"], "beyond the model's context"),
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
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data.json", "output.json"]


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
    flags = [*GREEDY, "--model_name_or_path", str(folder), "--max_length", "1"]
    assert "2 lines are done already" in predict(data, *flags, "--resume")[1]
    # A run without any answer leaves the earlier output.
    assert predict([{"src": "!"}], *flags)[::2] == (1, lines)


def test_other_keys_are_carried_and_an_array_is_read(predict):
    data = [{"id": "007", "src": "a", "meta": {"tags": ["你"]}}, {"src": ["b"], "id": 2**70}]
    status, _, lines = predict(data, *GREEDY)
    assert status == 0 and [line["id"] for line in lines] == ["007", 2**70]
    assert lines[0] == data[0] | {"tgt": "", "output": lines[0]["output"]}
    for text in (json.dumps(data), "\ufeff\r\n" + json.dumps(data, indent=2).replace("\n", "\r\n")):
        assert predict(text.encode(), *GREEDY)[2] == lines
    assert "data.json, item 2" in predict(b'[{"src": "a"}, {}]')[1]
    assert "starts as one JSON array, but is not" in predict(b'[{"src": "a"}')[1]


@pytest.mark.parametrize(
    "source", ["ab 你" * 200_000, ["q", "x" * 800_000, "y"], ["12345"] * 40_001], ids=len
)
def test_only_the_end_of_a_huge_prompt_is_tokenised(predict, llm, monkeypatch, source):
    data = {"src": source} if isinstance(source, str) else {"src": source[::2], "tgt": source[1::2]}
    texts = [source] if isinstance(source, str) else source
    chat = [turn(("user", "assistant")[index % 2], text) for index, text in enumerate(texts)]
    [expected] = llm.generate([llm.tokenizer.encode_chat(chat, {})[-200:]], SamplingParams(9))
    encode, lengths = Tokenizer.encode, []

    def counting(self, text, **options):
        lengths.append(len(text))
        return encode(self, text, **options)

    monkeypatch.setattr(Tokenizer, "encode", counting)
    _, report, [line] = predict([data], *GREEDY)
    assert line["output"] == llm.tokenizer.decode(expected.token_ids) and "prompts cut" in report
    assert max(lengths) < 150_000


def test_a_special_token_in_a_message_stays_text_unless_allowed(predict, llm):
    chat, outputs = [turn("user", "a<turn>")], set()
    for allowed in (False, True):
        [line] = predict([{"src": "a<turn>"}], *GREEDY, "--allow_control_tokens", str(allowed))[2]
        assert (
            line["output"] == llm.chat(chat, SamplingParams(9), allow_control_tokens=allowed).text
        )
        outputs.add(line["output"])
    assert len(outputs) == 2


def test_without_an_earlier_output_the_finished_lines_are_written_in_order(tmp_path):
    answers = open_answers(tmp_path / "out.json", list("abcd"))
    with pytest.raises(ValueError, match="another run is writing"):
        open_answers(tmp_path / "out.json", list("abcd"))
    for index in (3, 0, 2):
        answers.add(index, {"output": index}, failed=False)
    assert "3 of 4 answers" in answers.close()
    assert read_lines(tmp_path / "out.json") == [{"output": index} for index in (0, 2, 3)]


def test_a_link_and_the_files_mode_are_kept(predict, tmp_path):
    write_lines(tmp_path / "real.json", ["earlier"]).chmod(0o600)
    (tmp_path / "output.json").symlink_to("real.json")
    assert predict([{"src": "a"}])[2] == read_lines(tmp_path / "real.json") != ["earlier"]
    assert (tmp_path / "real.json").stat().st_mode & 0o777 == 0o600


def test_resuming_never_takes_answers_of_unknown_origin(predict, tmp_path):
    write_lines(tmp_path / "output.json", [{"src": "a", "tgt": "", "output": "another model's"}])
    assert predict([{"src": "a"}], "--resume", *GREEDY)[2] == predict([{"src": "a"}], *GREEDY)[2]


def long_run(model_folder, tmp_path, count):
    data = write_lines(tmp_path / "data.json", [{"src": str(index)} for index in range(count)])
    model = ["--model_name_or_path", str(model_folder("granite"))]
    return [*model, "--data_file", str(data), *SHORT, "--seed", "1", "--max_batch_size", "4"]


@pytest.mark.parametrize(
    "signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL]
)
def test_an_interrupted_run_loses_nothing_and_resumes(
    predict, model_folder, tmp_path, signal_number
):
    flags = [*long_run(model_folder, tmp_path, 200), "--max_length", "100", "--min_length", "100"]
    output, journal = tmp_path / "output.json", tmp_path / "output.json.partial"
    unbroken = predict(None, *flags)[2]
    write_lines(output, ["earlier"])
    with subprocess.Popen([*COMMAND, "predict", *flags], stderr=subprocess.PIPE, text=True) as run:
        while run.poll() is None and not (journal.exists() and journal.stat().st_size > 2000):
            time.sleep(0.005)
        run.send_signal(signal_number)
        report = run.communicate(timeout=60)[1]
    done = len(read_lines(journal))
    assert 0 < done < 200 and read_lines(output) == ["earlier"]
    if signal_number != signal.SIGKILL:
        assert run.returncode == 128 + signal_number and "--resume goes on" in report
    with journal.open("ab") as file:
        file.write('{"output": "你'.encode()[:-1])
    assert "other settings" in predict(None, *flags, "--resume", "--top_k", "3")[1]
    status, report, lines = predict(None, *flags, "--resume")
    assert (status, lines) == (0, unbroken) and f"{done} lines are done already" in report
    assert not journal.exists()


@pytest.mark.parametrize("padding", ["", "x" * 2000], ids=["in the journal", "in the output"])
def test_a_full_disk_loses_nothing(predict, model_folder, tmp_path, padding):
    count = 3 if padding else 50
    flags = long_run(model_folder, tmp_path, 0)
    write_lines(tmp_path / "data.json", [{"src": "a", "padding": padding}] * count)
    unbroken = predict(None, *flags)[2]
    write_lines(tmp_path / "output.json", ["earlier"])
    done = execute(
        [sys.executable, ROOT / "tools/predictor.py", *flags],
        check=False,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)),
    )
    assert done.returncode == 1 and "File too large" in done.stderr and "--resume" in done.stderr
    assert read_lines(tmp_path / "output.json") == ["earlier"]
    _, report, lines = predict(None, *flags, "--resume")
    assert lines == unbroken and ": 0 lines are done" not in report


def test_the_output_may_be_a_pipe(predict, model_folder, tmp_path):
    flags = long_run(model_folder, tmp_path, 9)
    done = execute([*COMMAND, "predict", *flags, "--output_file", "/dev/stdout"])
    assert list(map(json.loads, done.stdout.split("\n")[:-1])) == predict(None, *flags)[2]
    with write_lines(tmp_path / "log", ["earlier"]).open("a") as log:
        subprocess.run([*COMMAND, "predict", *flags, "--output_file", "/dev/stdout"], stdout=log)
    assert read_lines(tmp_path / "log") == ["earlier", *read_lines(tmp_path / "output.json")]
