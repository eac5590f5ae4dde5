"""Hugging Face's client reads its settings at import, so each lookup has a process of its own."""

import json
import resource

import pytest

from tests.support import hubs, tiny_models, torch_files
from tests.support.processes import python

LOOK_UP = """
    import sys
    from paddle_moe.checkpoint.locate import locate

    sys.modules["paddlenlp"] = None
    try:
        print(*sorted(path.name for path in locate(sys.argv[1]).iterdir()))
    except (ValueError, OSError) as error:
        print(error)
"""


def look_up(environment, name, **options):
    return python(LOOK_UP, name, env=environment, **options).stdout


@pytest.fixture
def folder(tmp_path):
    return tiny_models.write("llama", tmp_path / "model")


@pytest.mark.parametrize("older_template", [None, "{{ messages }}"])
def test_a_cache_with_only_some_files_is_completed_once(tmp_path, folder, older_template):
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "chat_template.jinja").write_text(config.pop("chat_template"))
    (folder / "tokenizer_config.json").write_text(
        json.dumps(config | {"chat_template": older_template})
    )
    (folder / "generation_config.json").write_text("{}")
    partial_download = """
        import huggingface_hub
        huggingface_hub.snapshot_download("acme/a", ignore_patterns=["*.jinja", "generation*"])
    """
    with hubs.serve(tmp_path, hugging_face={"acme/a": folder}) as (environment, fetched):
        python(partial_download, env=environment)
        offline = python(LOOK_UP, "acme/a", env=environment | {"HF_HUB_OFFLINE": "1"})
        assert "lacks generation_config.json" in offline.stderr
        assert ("chat_template.jinja" in offline.stderr) == (older_template is None)
        assert "model.safetensors" in offline.stdout
        fetched.clear()
        assert look_up(environment, "acme/a").split() == sorted(p.name for p in folder.iterdir())
        assert "model.safetensors" not in fetched
        fetched.clear()
        assert "chat_template.jinja" in look_up(environment, "acme/a") and not fetched


def test_a_timeout_that_stands_for_no_limit(tmp_path, folder):
    with hubs.serve(tmp_path, hugging_face={"acme/a": folder}) as (environment, fetched):
        look_up(environment | {"HF_HUB_ETAG_TIMEOUT": "1500000000"}, "acme/a")
        assert "model.safetensors" in fetched


def test_pytorch_files_are_fetched_only_without_safetensors(tmp_path, folder):
    torch_files.save(tiny_models.weights("llama"), folder / "part.bin")
    index = {"weight_map": {"lm_head.weight": "part.bin"}}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    with hubs.serve(tmp_path, hugging_face={"acme/a": folder, "acme/b": folder}) as (
        environment,
        _,
    ):
        assert "part.bin" not in look_up(environment, "acme/a")
        (folder / "model.safetensors").unlink()
        assert "part.bin" in look_up(environment, "acme/b")


def test_modelopts_checkpoint_is_refused_before_its_weights(tmp_path, folder):
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "W4A8_AWQ"}}')
    with hubs.serve(tmp_path, hugging_face={"acme/a": folder}) as (environment, fetched):
        assert "'W4A8_AWQ' is not supported" in look_up(environment, "acme/a")
        assert "model.safetensors" not in fetched


def test_each_failure_names_its_cause(tmp_path, folder):
    def little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    models = {"acme/a": folder, "acme/gated": folder}
    with hubs.serve(tmp_path, hugging_face=models) as (environment, _):
        gated = look_up(environment, "acme/gated")
        full = look_up(environment, "acme/a", preexec_fn=little_room)
        assert "was not found in" in look_up(environment, "acme/absent")
    assert "is gated" in gated and "not found" not in gated
    assert "cannot store the download of acme/a" in full and "File too large" in full
