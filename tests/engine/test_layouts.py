"""The same tiny models as other libraries save them, against transformers' logits."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import save_file

from paddle_moe import LLM
from paddle_moe.checkpoint.zoo import describe
from paddle_moe.config import CheckpointError, Config
from tests.engine.test_families import error_of
from tests.support import torch_files
from tests.support.tiny_models import CONFIGS, weights, write
from tests.support.torch_files import MakesAFolder


def assert_is(name, folder):
    assert error_of(LLM(folder, dtype="float32"), name) < 1e-4


def fused(tensors, parts, whole, groups=1):
    """Joins projections by their rows; with `groups`, a share of each in turn."""
    tensors = dict(tensors)
    for name in [name for name in tensors if f".{parts[0]}." in name]:
        pieces = [np.split(tensors.pop(name.replace(parts[0], part)), groups) for part in parts]
        rows = [piece[group] for group in range(groups) for piece in pieces]
        tensors[name.replace(parts[0], whole)] = np.concatenate(rows)
    return tensors


def with_qkv(tensors, groups=1):
    return fused(tensors, ("q_proj", "k_proj", "v_proj"), "qkv_proj", groups)


def with_gate_up(tensors, name):
    return fused(tensors, ("gate_proj", "up_proj"), name)


def as_paddle(tensors, prefix, untouched="embed_tokens|e_score"):
    return {
        name.replace("model.", prefix): value if re.search(untouched, name) else value.T.copy()
        for name, value in tensors.items()
    }


@pytest.mark.parametrize("name", ["llama", "llama_biased", "qwen2"])
def test_concatenated_projections_in_hugging_faces_layout(tmp_path, name):
    tensors = with_gate_up(with_qkv(weights(name)), "gate_up_proj")
    assert_is(name, write(name, tmp_path, tensors=tensors))


@pytest.mark.parametrize("name", ["ernie4_5", "ernie4_5_moe"])
def test_ernie_in_paddles_layout(tmp_path, name):
    tensors = as_paddle(with_gate_up(with_qkv(weights(name)), "up_gate_proj"), "ernie.")
    if name.endswith("moe"):
        tensors["ernie.mtp_block.0.self_attn.qkv_proj.weight"] = np.zeros((3, 3), np.float32)
    assert_is(name, write(name, tmp_path, tensors=tensors))


@pytest.mark.parametrize("untouched", ["embed_tokens", "embed_tokens|lm_head"])
@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("name", ["qwen3", "qwen3_moe"])
def test_qwen3_as_paddlenlp_and_paddleformers_save_it(tmp_path, name, fuse, untouched):
    tensors = weights(name)
    if fuse:
        tensors = with_qkv(tensors, CONFIGS[name]["num_key_value_heads"])
        tensors = with_gate_up(tensors, "gate_up_fused_proj")
    assert_is(name, write(name, tmp_path, tensors=as_paddle(tensors, "model.", untouched)))


def test_qwen3_next_in_paddleformers_own_layout(tmp_path):
    tensors = with_gate_up(with_qkv(weights("qwen3_next"), groups=2), "up_gate_proj")
    tensors = as_paddle(tensors, "model.", "embed_tokens|lm_head|conv1d")
    assert_is("qwen3_next", write("qwen3_next", tmp_path, tensors=tensors))


@pytest.mark.parametrize("name", ["phi3", "gpt_oss"])
def test_paddleformers_own_layout_keeps_some_tensors_as_they_are(tmp_path, name):
    tensors = as_paddle(weights(name), "model.", "embed_tokens|lm_head|router|experts")
    assert_is(name, write(name, tmp_path, tensors=tensors))


def test_the_matrices_that_paddleformers_leaves_unconverted(tmp_path):
    tensors = with_qkv(weights("gemma3"), CONFIGS["gemma3"]["num_key_value_heads"])
    tensors = as_paddle(with_gate_up(tensors, "up_gate_proj"), "model.", "^(?!.*(qkv|up_gate))")
    config = {"paddleformers_version": "1.2.0"}
    assert_is("gemma3", write("gemma3", tmp_path, config=config, tensors=tensors))


@pytest.mark.parametrize(
    ("name", "theirs", "usual"),
    [
        ("glm_moe_dsa", {"partial_rotary_factor": 0.5}, {}),
        ("deepseek_v32", {"indexer_rotary_interleaved": True}, {"indexer_rope_interleave": True}),
    ],
)
def test_config_keys_that_paddleformers_adds(name, theirs, usual):
    first, second = (describe(Config(CONFIGS[name] | keys, name)) for keys in (theirs, usual))
    assert first == second


def test_paddlenlps_fused_bias_is_used_though_the_config_has_none(tmp_path):
    tensors = as_paddle(with_qkv(weights("qwen2_moe"), groups=2), "qwen2_moe.")
    assert_is(
        "qwen2_moe", write("qwen2_moe", tmp_path, config={"qkv_bias": False}, tensors=tensors)
    )


def test_kimi_k2(tmp_path):
    assert_is("deepseek_v3", write("deepseek_v3", tmp_path, config={"model_type": "kimi_k2"}))


def test_a_leftover_value_head(tmp_path):
    head = {"v_head.summary.weight": np.ones((1, 72), np.float32)}
    assert_is("llama", write("llama", tmp_path, tensors=weights("llama") | head))


@pytest.mark.parametrize("newer", ["a.safetensors", "z.safetensors"])
def test_the_index_decides_between_two_shards(tmp_path, newer):
    tensors, name = weights("llama"), "lm_head.weight"
    write("llama", tmp_path, tensors=tensors | {name: -tensors[name]}, shards=2)
    save_file({name: tensors[name]}, tmp_path / newer)
    index = tmp_path / "model.safetensors.index.json"
    files = json.loads(index.read_text())["weight_map"]
    index.write_text(json.dumps({"weight_map": files | {name: newer}}))
    assert_is("llama", tmp_path)


def without_weights(name, folder):
    (write(name, folder) / "model.safetensors").unlink()
    return folder


@pytest.mark.parametrize("name", ["llama", "llama_biased", "granite"])
def test_a_pytorch_file_whole_and_in_shards(tmp_path, name):
    tensors = weights(name)
    matrix = "model.layers.0.self_attn.k_proj.weight"
    tensors[matrix] = np.asfortranarray(tensors[matrix])
    torch_files.save(tensors, without_weights(name, tmp_path) / "pytorch_model.bin")
    assert_is(name, tmp_path)

    (tmp_path / "pytorch_model.bin").unlink()
    files = {tensor: f"pytorch_model-{index % 2}.bin" for index, tensor in enumerate(tensors)}
    for file in set(files.values()):
        torch_files.save({t: tensors[t] for t in tensors if files[t] == file}, tmp_path / file)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    assert_is(name, tmp_path)


def test_a_tied_matrix_under_both_names_is_held_once(model_folder, tmp_path):
    tensors = weights("granite")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    torch_files.save(tensors, without_weights("granite", tmp_path) / "pytorch_model.bin")
    assert_is("granite", tmp_path)
    assert LLM(tmp_path).weight_bytes == LLM(model_folder("granite")).weight_bytes


@pytest.mark.parametrize(
    ("content", "cut", "message"),
    [
        (MakesAFolder, None, "refers to posix.mkdir"),
        (lambda _: np.zeros(3, np.int64), None, "x is Long"),
        (lambda _: [1], None, "'x' is not a tensor"),
        (lambda _: np.zeros((4, 4), np.float32)[::2, ::2], None, "x is a view with gaps"),
        (lambda _: np.zeros(3, np.float32), -30, "cut short"),
    ],
)
def test_a_wrong_pytorch_file_is_refused_and_not_run(tmp_path, content, cut, message):
    path = without_weights("llama", tmp_path) / "pytorch_model.bin"
    torch_files.save({"x": content(tmp_path / "trace")}, path)
    path.write_bytes(path.read_bytes()[:cut])
    with pytest.raises(CheckpointError, match=rf"pytorch_model\.bin cannot be loaded.*{message}"):
        LLM(tmp_path)
    assert not (tmp_path / "trace").exists()
