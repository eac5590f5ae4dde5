"""Exported folders: writing, calibrating, mapping, and using them on other devices."""

import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from paddle_moe import LLM, ops
from paddle_moe.checkpoint.exported import panels
from paddle_moe.checkpoint.exported.manifest import FORMAT_VERSION
from paddle_moe.checkpoint.footprint import Footprint
from paddle_moe.checkpoint.locate import locate
from paddle_moe.config import CheckpointError, Config
from paddle_moe.export import calibration, writer
from paddle_moe.formats import QUANT_TYPES
from paddle_moe.ops import reference
from paddle_moe.ops.device import Device
from paddle_moe.ops.native import library
from paddle_moe.ops.paddle_target import PaddleTarget
from paddle_moe.ops.reference.cases import Check
from paddle_moe.ops.reference.groupwise import GROUPWISE_FORMATS, random_groupwise
from paddle_moe.parallel import Layout
from paddle_moe.text.tokenizer import Tokenizer
from tests.emulator import build as emulator
from tests.support import a8w8, gguf_files, quantized_models, tiny_models
from tests.support.exported_models import PROMPT, export, logits
from tests.support.processes import COMMAND, ROOT, execute
from tests.support.real_models import PASSAGE
from tests.support.tensors import away_from_ties, matrices, tensor


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())


def command(model, output, *flags, **options):
    arguments = ["export", "--model_name_or_path", model, "--output_path", output, *flags]
    return execute([*COMMAND, *arguments], **options)


@pytest.fixture
def exported(model_folder, tmp_path):
    return export(model_folder("granite"), tmp_path / "exported", "a8w8")


@pytest.mark.parametrize(
    ("name", "quant_type"),
    [(name, "a8w4") for name in tiny_models.CONFIGS if not name.startswith("llama_")]
    + [(name, kind) for name in ("llama_biased", "granite") for kind in (None, *QUANT_TYPES)],
)
def test_an_export_has_the_bits_of_its_source(model_folder, tmp_path, name, quant_type):
    folder = export(model_folder(name), tmp_path / "out", quant_type)
    np.testing.assert_array_equal(logits(folder), logits(model_folder(name), quant_type=quant_type))


@pytest.mark.parametrize("dtype", [None, "float32", "bfloat16"])
@pytest.mark.parametrize("kind", ["gptq_act_order", "compressed_nvfp4", "fp8_block", "gguf"])
def test_other_tools_checkpoints_keep_their_values(tmp_path, kind, dtype):
    if kind == "gguf":
        gguf_files.write(tmp_path / "a.gguf", *gguf_files.convert("mixtral"))
        source = tmp_path / "a.gguf"
    else:
        source, _ = quantized_models.write("mixtral", tmp_path, quantized_models.FORMATS[kind])
    folder = export(locate(source), tmp_path / "out")
    np.testing.assert_array_equal(logits(folder, dtype=dtype), logits(source, dtype=dtype))
    assert Tokenizer(folder).encode("Hi") == Tokenizer(locate(source)).encode("Hi")


def as_panels(packed):
    return packed.data.numpy().reshape(2, -1)


@pytest.mark.parametrize("kind", [k for k in GROUPWISE_FORMATS if k != "act-order"])
def test_groupwise_panels_unpack_to_their_values(kind):
    check = Check(PaddleTarget(Device.named("cpu")), "float32")
    format, arguments, values = random_groupwise(check, kind, 70, 90)
    packed = ops.PackedWeight((70, 90), format)
    packed.write_rows(**{name: tensor(array) for name, array in arguments.items()})
    rows = panels.unpack(as_panels(packed), format, 90).select_columns(range(90))
    np.testing.assert_allclose(rows.dequantize()[:70], values, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("format", QUANT_TYPES)
def test_our_own_panels_unpack_to_their_values(rng, format):
    weight = away_from_ties(rng, 70, 100) if format == "a8w8" else matrices(rng, 70, 100)
    packed = ops.pack(tensor(weight), format)
    if format.endswith("4"):
        expected = reference.unpack_int4(packed.data.numpy(), weight.shape, format, on_gpu=False)
    else:
        scales = np.abs(weight).max(1, keepdims=True) / 127
        codes, scales = a8w8.quantize(weight) if format == "a8w8" else (weight / scales, scales)
        expected = np.rint(codes) * scales
    expected = reference.hadamard_rotation(expected) if format.startswith("a8") else expected
    decoded = panels.decode(panels.unpack(as_panels(packed), format, 100))
    np.testing.assert_allclose(decoded[:70, :100], expected[:, :100], atol=1e-5)


@pytest.mark.gpu_only
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("granite", "weight_only_int4"),
        ("deepseek_v3", "weight_only_int8"),
        ("llama", "weight_only_int4"),
        ("llama_biased", None),
        ("qwen3_5", "weight_only_int8"),
        ("mixtral", "gptq_act_order"),
        ("llama", "fp8_block"),
    ],
)
def test_a_gpu_gets_the_same_weights(model_folder, tmp_path, backend, name, kind):
    library.override_cpu_backend("")
    source, format = model_folder(name), quantized_models.FORMATS.get(kind)
    if format:
        source, kind = quantized_models.write(name, tmp_path, format)[0], None
    folder = export(source, tmp_path / "out", kind)
    expected = logits(folder)
    library.override_cpu_backend(str(emulator.library(backend)))
    assert_close(logits(folder), expected)
    if format:
        assert_close(logits(source), expected)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_every_stored_version_loads(tmp_path, backend, version):
    shutil.unpack_archive(tiny_models.DATA / f"exported_version_{version}.zip", tmp_path)
    folders = sorted(tmp_path.iterdir())
    assert len(folders) == 5
    for folder in folders:
        expected = np.load(folder / "logits.npy")
        if folder.name != "granite":
            assert_close(logits(folder)[-2:], expected)
        elif Device.named(None).is_gpu:
            with pytest.raises(ValueError, match="for CPU only"):
                LLM(folder)
        else:  # another instruction set may round an activation the other way
            np.testing.assert_allclose(
                logits(folder)[-2:], expected, atol=0.03 * np.abs(expected).max()
            )


def mappings_of(folder):
    return [
        line for line in Path("/proc/self/maps").read_text().splitlines() if str(folder) in line
    ]


def test_the_weights_are_shared_pages_that_need_no_free_memory(exported):
    with LLM(exported) as llm:
        [mapping] = mappings_of(exported)
        parameters = llm.client.engine._decoder.parameters()
        assert " r--s " in mapping and all(p.is_mapped for p in parameters if len(p.shape) > 1)
    config = Config.read(exported / "config.json")
    whole, sharded = (Footprint(config, None, None, Layout(n, 1, 1)) for n in (1, 2))
    assert whole.weight_bytes() == 0 < sharded.weight_bytes()


@pytest.mark.parametrize("how", ["in place", "by another export"])
def test_overwriting_the_folder_leaves_a_loaded_model_alone(exported, model_folder, how):
    with LLM(exported) as llm:
        before = llm.logits(PROMPT)
        if how == "in place":
            (exported / "model.safetensors").write_bytes(b"short")
        else:
            (exported / "generation_config.json").write_text("{}")
            (exported / "README.md").write_text("mine")
            export(model_folder("llama"), exported)
            assert not (exported / "generation_config.json").exists()
            assert (exported / "README.md").read_text() == "mine"
            np.testing.assert_array_equal(logits(exported), logits(model_folder("llama")))
        np.testing.assert_array_equal(llm.logits(PROMPT), before)


def edit_manifest(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config["quantization_config"])
    (folder / "config.json").write_text(json.dumps(config))


NAME = "model.layers.0.self_attn.o_proj.weight.packed_0"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda section: section.update(format_version=99), "99 needs a later paddle_moe"),
        (lambda section: section.update(quant_type="a8w2"), "a8w2"),
        (lambda section: section["formats"].pop(NAME), NAME),
        (lambda section: section["formats"].update({NAME: "groupwise:x"}), NAME),
        (lambda section: section["formats"].update({NAME: "groupwise:group=32"}), NAME),
        (lambda section: section["formats"].update({NAME: "a8w4"}), f"{NAME} has shape"),
    ],
)
def test_a_faulty_manifest(exported, change, message):
    edit_manifest(exported, change)
    with pytest.raises(CheckpointError, match=message):
        LLM(exported)


def test_a_truncated_export_and_another_quant_type(exported):
    with pytest.raises(ValueError, match="exported as a8w8; for quant_type a8w4"):
        LLM(exported, quant_type="a8w4")
    LLM(exported, quant_type="a8w8").close()
    data = (exported / "model.safetensors").read_bytes()
    (exported / "model.safetensors").unlink()
    (exported / "model.safetensors").write_bytes(data[: len(data) // 2])
    with pytest.raises(CheckpointError, match=r"cut short in model\.layers"):
        LLM(exported)


@pytest.mark.parametrize("exists", [False, True])
def test_a_failure_changes_nothing(exported, model_folder, monkeypatch, exists):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in exported.parent.rglob("*")}

    def full_disk(_):
        raise OSError("No space left on device")
        yield

    before = contents()
    monkeypatch.setattr(writer, "_plain_matrices", full_disk)
    with pytest.raises(OSError, match="No space"):
        export(model_folder("llama"), exported if exists else exported.with_name("new"))
    assert contents() == before


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=str)
def test_a_signal_leaves_no_half_written_folder(model_folder, tmp_path, number):
    (tmp_path / "text").write_text(PASSAGE.read_text() * 200)
    flags = ["--quant_type", "a8w4", "--calibration_file", "text", "--calibration_tokens", "200000"]
    flags += ["--model_name_or_path", model_folder("granite"), "--output_path", "out"]
    with subprocess.Popen([*COMMAND, "export", *flags], cwd=tmp_path) as process:
        while process.poll() is None and not list(tmp_path.glob("*/model/model.safetensors")):
            time.sleep(0.01)
        export(model_folder("llama"), tmp_path / "other")  # which must leave the first one running
        assert list(tmp_path.glob("*/model/model.safetensors"))
        process.send_signal(number)
    if number == signal.SIGKILL:
        shutil.rmtree(tmp_path / "other")
        export(model_folder("llama"), tmp_path / "other")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["other", "text"]


def test_ctrl_c_while_files_are_moved_still_gives_a_whole_model(
    exported, model_folder, monkeypatch
):
    rename = Path.rename

    def interrupt_once(*arguments):
        monkeypatch.setattr(Path, "rename", rename)
        rename(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        export(model_folder("llama"), exported)
    np.testing.assert_array_equal(logits(exported), logits(model_folder("llama")))


def test_paddlenlps_command_lines_for_static_mode(model_folder, tmp_path):
    shared = ["--inference_model", "--dtype", "float16", "--block_attn"]
    shared += ["--quant_type", "weight_only_int8", "--src_length", "100", "--max_length", "4"]
    shared += ["--decode_strategy", "greedy_search", "--cachekv_int8_type", "dynamic"]
    model = ["--model_name_or_path", model_folder("mixtral")]
    script = [sys.executable, ROOT / "tools/export_model.py"]
    execute(
        [*script, *model, "--output_path", "./inference", "--device", "gpu", *shared], cwd=tmp_path
    )
    outputs = []
    for flags in (model, ["--model_name_or_path", "./inference", "--mode", "static"]):
        execute([*COMMAND, "predict", *flags, *shared], cwd=tmp_path)
        outputs.append((tmp_path / "output.json").read_text())
    assert outputs[0] == outputs[1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--output_path", "."], "has other files"),
        (["--output_path", "short"], "is not a folder"),
        (["--model_name_or_path", "exported"], "exported already"),
        (["--calibration_file", "short"], "needs --quant_type a8w4 or weight_only_int4"),
        (["--calibration_file", "short", "--quant_type", "a8w4"], "the text has 5"),
    ],
)
def test_the_command_refuses(exported, model_folder, tmp_path, flags, message):
    (tmp_path / "short").write_bytes("a\r\nb\r\nc".encode("utf-8-sig"))
    done = command(model_folder("llama"), "out", *flags, cwd=tmp_path, check=False)
    assert done.returncode == 1 and message in done.stderr and not (tmp_path / "out").exists()


@pytest.mark.parametrize("quant_type", ["a8w4", "weight_only_int4"])
@pytest.mark.parametrize(
    "name",
    [
        "llama_biased",
        "qwen2_moe",
        "deepseek_v3",
        "glm_moe_dsa",
        "qwen3_5",
        "nemotron_h_latent",
        "gemma4",
    ],
)
def test_calibration_helps_on_other_text_of_its_kind(model_folder, tmp_path, rng, name, quant_type):
    """A text of few distinct tokens has correlated activations, as real text does."""
    windows, source = rng.integers(12, size=(9, 200), dtype=np.int32), model_folder(name)
    calibrated = export(source, tmp_path / "out", quant_type, windows[1:])
    exact, plain, ours = (
        LLM(model, dtype="float32", quant_type=kind).logits(windows[0])
        for model, kind in ((source, None), (source, quant_type), (calibrated, None))
    )
    assert np.median(np.abs(ours - exact)) < 0.7 * np.median(np.abs(plain - exact))


def test_calibration_with_latent_experts_and_experts_that_get_no_token(tmp_path):
    source, windows = tiny_models.DATA / "bigmac_version_1", np.zeros((1, 130), np.int32)
    llms = LLM(source), LLM(export(source, tmp_path / "out", "a8w4", windows))
    exact, ours = (llm.logits([0, 0, 1, 2]) for llm in llms)
    assert np.std(ours - exact) < 0.3 * np.std(exact)


def test_windows_come_from_all_over_a_text(model_folder):
    tokenizer = Tokenizer(model_folder("llama"))
    text = "".join(letter * 1_000_000 for letter in "abcd")
    windows = calibration.choose_windows(text, tokenizer, 4 * 256, context=256)
    assert windows.shape == (4, 256) and (windows[:, 0] == tiny_models.BOS).all()
    assert [tokenizer.decode(window[-1:].tolist()) for window in windows] == list("abcd")
