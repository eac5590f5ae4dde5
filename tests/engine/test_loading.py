import json
import shutil
import socket
from pathlib import Path

import numpy as np
import pytest

from paddle_moe import LLM, SamplingParams, host
from paddle_moe.checkpoint import stored as stored_tensors
from paddle_moe.config import CheckpointError
from tests.support import tiny_models
from tests.support.tiny_configs import tensor_shapes
from tests.support.tiny_models import PROMPT, write

ROUTER = "model.layers.1.block_sparse_moe.router.layer.weight"


def logits(folder, **options):
    return LLM(folder, **options).logits(PROMPT[:9])


@pytest.fixture
def no_network(monkeypatch):
    def refuse(*_, **__):
        pytest.fail("the network was used")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)


def test_a_read_only_sharded_folder_twice(model_folder, tmp_path, no_network):
    folder = write("granite", tmp_path / "my model", shards=3)
    for path in [*folder.iterdir(), folder]:
        path.chmod(0o555)
    before = {path: path.stat().st_mtime_ns for path in [*folder.iterdir(), folder]}
    for _ in range(2):
        np.testing.assert_array_equal(logits(str(folder)), logits(model_folder("granite")))
    assert {path: path.stat().st_mtime_ns for path in [*folder.iterdir(), folder]} == before


def test_a_cached_hub_model_needs_no_network(model_folder, tmp_path, monkeypatch, no_network):
    repository = tmp_path / "models--acme--tiny"
    folder = write("llama", repository / "snapshots" / ("a" * 40), shards=2)
    for name in ("generation_config.json", "special_tokens_map.json", "added_tokens.json"):
        (folder / name).write_text("{}")
    (folder / "chat_template.jinja").write_text(tiny_models.CHAT_TEMPLATE)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    np.testing.assert_array_equal(logits("acme/tiny"), logits(model_folder("llama")))

    # A file that another program did not download is fetched, not done without.
    wanted = repository / "snapshots" / ("a" * 40) / "tokenizer_config.json"
    aside = wanted.rename(tmp_path / "aside")
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download",
        lambda *_, **__: Path(shutil.copy(aside, wanted)).parent,
    )
    assert LLM("acme/tiny").tokenizer.has_chat_template


@pytest.mark.parametrize("quant_type", [None, "a8w8"])
@pytest.mark.parametrize("name", ["llama_biased", "granite"])
def test_tensors_that_arrive_in_many_pieces(model_folder, monkeypatch, name, quant_type):
    whole = logits(model_folder(name), quant_type=quant_type)
    monkeypatch.setattr(stored_tensors, "_PIECE_BYTES", 100)
    np.testing.assert_array_equal(logits(model_folder(name), quant_type=quant_type), whole)


def test_fused_parts_of_different_types_stay_exact(tmp_path):
    tensors = tiny_models.weights("llama")
    for name, dtype in (("q_proj", "bfloat16"), ("k_proj", "float16")):
        tensors |= {key: value.astype(dtype) for key, value in tensors.items() if name in key}
    widened = {key: value.astype(np.float32) for key, value in tensors.items()}
    np.testing.assert_array_equal(
        logits(write("llama", tmp_path / "a", tensors=tensors)),
        logits(write("llama", tmp_path / "b", tensors=widened)),
    )


def test_harmless_differences_between_checkpoints(model_folder, tmp_path):
    tensors = tiny_models.weights("llama3")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(6, np.float32)
    np.testing.assert_array_equal(
        logits(write("llama3", tmp_path / "a", tensors=tensors)), logits(model_folder("llama3"))
    )
    with_own_head = write("llama", tmp_path / "b", config={"tie_word_embeddings": True})
    np.testing.assert_array_equal(logits(with_own_head), logits(model_folder("llama")))


def test_files_saved_on_windows(model_folder, tmp_path):
    folder = write("llama", tmp_path, shards=2)
    (folder / "chat_template.jinja").write_text(tiny_models.CHAT_TEMPLATE)
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_text(path.read_text("utf-8") + "\n", encoding="utf-8-sig", newline="\r\n")
    assert LLM(folder).chat(tiny_models.CHAT) == LLM(model_folder("llama")).chat(tiny_models.CHAT)


def test_without_a_tokenizer_token_ids_work(model_folder, tmp_path):
    llm = LLM(write("llama", tmp_path, tokenizer=False))
    [answer] = llm.generate([PROMPT])
    assert (answer.text, answer.token_ids) == (
        "",
        LLM(model_folder("llama")).generate([PROMPT])[0].token_ids,
    )
    for call in (
        lambda: llm.generate("hi"),
        lambda: llm.stream(PROMPT),
        lambda: llm.generate(PROMPT, SamplingParams(stop="x")),
    ):
        with pytest.raises(ValueError, match=r"tokenizer\.json"):
            call()


def test_overwriting_the_checkpoint_changes_nothing(tmp_path):
    llm = LLM(write("granite", tmp_path))
    before = llm.logits(PROMPT)
    (tmp_path / "model.safetensors").write_bytes(b"gone")
    np.testing.assert_array_equal(llm.logits(PROMPT), before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({ROUTER: None}, f"lacks the tensor {ROUTER}"),
        ({ROUTER: np.zeros((72, 7), np.float32)}, rf"{ROUTER} has shape \[72, 7\].*\[7, 72\]"),
        ({ROUTER: np.zeros((7, 72), np.int8)}, f"{ROUTER} is int8"),
        ({ROUTER: np.zeros((7, 72), np.int16)}, f"{ROUTER} is I16"),
        ({"model.extra.weight": np.zeros(3, np.float32)}, "model.extra.weight has no place"),
        (
            {ROUTER.replace("layer.weight", "weight"): np.zeros((7, 72), np.float32)},
            "the same weight",
        ),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, change, message):
    tensors = {
        name: value
        for name, value in (tiny_models.weights("granite") | change).items()
        if value is not None
    }
    with pytest.raises(CheckpointError, match=message):
        LLM(write("granite", tmp_path, tensors=tensors))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "mamba"}, "'mamba' is not supported.*granitemoe, .*kimi_k2, .*llama"),
        ({"model_type": "os.path"}, "'os.path' is not supported"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"quantization_config": {"quant_algo": "W4A8_AWQ", "producer": {}}}, "W4A8_AWQ"),
        ({"quantization_config": {"quantization": "wint2"}}, "wint2"),
        ({"quantization_config": {"moe_quant_type": "w4a8", "is_quantized": True}}, "w4a8"),
        ({"quantization": {"bits": 4, "group_size": 64}}, "bits 4"),
        ({"is_quantized": True}, "is_quantized"),
        ({"rope_scaling": {"type": "xpos", "factor": 2}}, "'xpos' is not supported"),
        ({"rope_scaling": {"type": "dynamic", "alpha": 1000}}, "alpha"),
        ({"rope_scaling": {"type": "linear"}}, "factor is missing"),
        ({"rope_theta": 1}, "rope_theta must be above 1"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "mish"}, "'mish' is not supported"),
        ({"hidden_size": "72"}, "hidden_size must be an integer"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"num_key_value_heads": 4}, "num_key_value_heads must divide"),
        ({"num_experts_per_tok": 8}, "num_experts_per_tok"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
    ],
)
def test_a_wrong_config_is_named(tmp_path, config, message):
    with pytest.raises(CheckpointError, match=message):
        LLM(write("granite", tmp_path, config=config))


@pytest.mark.parametrize("damage", ["truncated", "empty", "missing"])
@pytest.mark.parametrize("file", ["model-00002-of-00002.safetensors", "config.json"])
def test_a_damaged_file_is_named(tmp_path, file, damage):
    path = write("llama", tmp_path, shards=2) / file
    path.write_bytes(path.read_bytes()[:-9] if damage == "truncated" else b"")
    if damage == "missing":
        path.unlink()
    with pytest.raises(CheckpointError, match=file):
        LLM(tmp_path)


def test_a_damaged_tokenizer_is_named(tmp_path):
    (write("llama", tmp_path) / "tokenizer.json").write_text("{}")
    with pytest.raises(CheckpointError, match=r"tokenizer\.json is damaged"):
        LLM(tmp_path)


def test_an_index_cannot_point_outside_its_folder(tmp_path):
    index = write("llama", tmp_path, shards=2) / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"x": "../other.safetensors"}}))
    with pytest.raises(CheckpointError, match="same folder"):
        LLM(tmp_path)


def test_a_path_that_is_no_folder(tmp_path, no_network):
    with pytest.raises(CheckpointError, match="there is no folder"):
        LLM(tmp_path / "absent")
    with pytest.raises(CheckpointError, match="is a file"):
        LLM(write("llama", tmp_path) / "config.json")


def test_what_cannot_fit_is_refused_before_it_is_allocated(model_folder, tmp_path, monkeypatch):
    llm = LLM(write("llama", tmp_path, config={"max_position_embeddings": 200_000}))
    with pytest.raises(MemoryError, match="a KV cache of"):
        monkeypatch.setattr(host, "available_memory", lambda: 10**9)
        LLM(model_folder("llama"), kv_cache_tokens=10**8)
    monkeypatch.setattr(host, "available_memory", lambda: (256 << 20) + llm.weight_bytes - 1)
    with pytest.raises(MemoryError, match=r"the model needs .* GB.*a8w8"):
        LLM(model_folder("llama"))
    monkeypatch.setattr(host, "available_memory", lambda: 10**7)
    with pytest.raises(MemoryError, match="the logits of 100000 tokens"):
        llm.logits([1] * 100_000)


@pytest.mark.parametrize(
    "options",
    [
        {"device": "tpu"},
        {"dtype": "int8"},
        {"quant_type": "a4w4"},
        {"tensor_parallel_degree": 0},
        {"max_batch_size": 0},
        {"total_max_length": 1025},
        {"prefix_cache": "no"},
    ],
)
def test_a_wrong_option_is_named(model_folder, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        LLM(model_folder("llama"), **options)


def test_a_second_model_gets_a_real_context_or_an_error(tmp_path, monkeypatch):
    config = {"max_position_embeddings": 10**7, "num_key_value_heads": 6, "head_dim": 4096}
    shapes = tensor_shapes("llama", tiny_models.CONFIGS["llama"] | config)
    tensors = {name: np.zeros(shape, np.float16) for name, shape in shapes.items()}
    folder, token_bytes = (
        write("llama", tmp_path, config=config, tensors=tensors),
        2 * 2 * 6 * 4096 * 2,
    )
    monkeypatch.setattr(host, "available_memory", lambda: 16384 * token_bytes)
    models = [LLM(folder) for _ in range(3)]
    assert [llm.limits.max_length for llm in models] == [8192] * 3
    monkeypatch.setattr(host, "available_memory", lambda: 5000 * token_bytes)
    assert LLM(folder).limits.max_length == 4096
    monkeypatch.setattr(host, "available_memory", lambda: 4000 * token_bytes)
    with pytest.raises(MemoryError, match=r"a KV cache of 4096 tokens.*total_max_length"):
        LLM(folder)

    # The memory that the first ones counted on has gone since.
    [before] = models[0].generate([[1]], SamplingParams(1))
    monkeypatch.setattr(host, "available_memory", lambda: 10**6)
    with pytest.raises(MemoryError, match="the KV cache's growth"):
        models[0].generate([[1] * 2000])
    assert models[0].generate([[1]], SamplingParams(1)) == [before]

    # With little left, old prefixes give way before the cache grows.
    monkeypatch.setattr(host, "available_memory", lambda: 200 << 20)
    for token in range(2, 12):
        models[1].generate([[token] * 130], SamplingParams(1))
    [manager] = models[1].client.engine.scheduler.managers
    assert manager.pool.touched <= 4
