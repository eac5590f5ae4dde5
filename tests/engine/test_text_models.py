"""Checkpoints that nest a text model beside other towers."""

import json

import numpy as np
import pytest

from paddle_moe import LLM
from paddle_moe.checkpoint.text_model import text_config
from paddle_moe.checkpoint.zoo import describe
from paddle_moe.config import CheckpointError, Config
from paddle_moe.engine.generation_config import eos_token_ids
from tests.support import fp8_models, tiny_models
from tests.support.nesting import nested_names
from tests.support.tiny_models import CONFIGS, PROMPT

PREFIXES = ["model.language_model.", "language_model.model."]
# No quantisation method explains this tensor, so reading it would be an error.
TOWER = {"vision_tower.layers.0.o_proj.weight": np.zeros((3, 72), np.int8)}


def write_nested(folder, tensors, shards=1, **outer):
    tiny_models.write("qwen3", folder, tensors=tensors, shards=shards)
    config = {"model_type": "llava", "text_config": CONFIGS["qwen3"], "hidden_size": 5, **outer}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("prefix", PREFIXES)
def test_the_text_model_runs_as_it_does_alone(model_folder, tmp_path, prefix):
    tensors = nested_names(tiny_models.weights("qwen3"), prefix)
    nested = LLM(write_nested(tmp_path, tensors | TOWER))
    np.testing.assert_array_equal(nested.logits(PROMPT), LLM(model_folder("qwen3")).logits(PROMPT))


@pytest.mark.parametrize("prefix", PREFIXES)
@pytest.mark.parametrize("tensor", ["model.norm.weight", "model.embed_tokens.weight"])
def test_a_missing_tensor_is_named_as_stored(tmp_path, prefix, tensor):
    [stored] = nested_names({tensor: None}, prefix)
    tensors = nested_names(tiny_models.weights("qwen3"), prefix)
    tensors = {name: values for name, values in tensors.items() if "lm_head" not in name}
    del tensors[stored]
    with pytest.raises(CheckpointError, match=f"lacks the tensor {stored}"):
        LLM(write_nested(tmp_path, tensors, tie_word_embeddings=True))


def test_a_shard_of_the_towers_is_not_needed(tmp_path):
    folder = write_nested(tmp_path, nested_names(tiny_models.weights("qwen3"), PREFIXES[0]), 2)
    index = folder / "model.safetensors.index.json"
    files = json.loads(index.read_text())["weight_map"] | dict.fromkeys(TOWER, "absent.safetensors")
    index.write_text(json.dumps({"weight_map": files}))
    assert np.isfinite(LLM(folder).logits([1])).all()


@pytest.mark.parametrize(("outer", "expected"), [([1, 106], [1, 106]), (None, [tiny_models.EOS])])
def test_eos_ids_at_either_level(tmp_path, outer, expected):
    assert eos_token_ids(write_nested(tmp_path, {}, eos_token_id=outer)) == expected


@pytest.mark.parametrize("is_outer", [False, True])
def test_tying_and_quantisation_at_either_level(is_outer):
    keys = {"tie_word_embeddings": True, "quantization_config": fp8_models.section([128, 128])}
    empty = {"tie_word_embeddings": False, "quantization_config": None}
    outer, inner = (keys, empty) if is_outer else (empty, keys)
    config = Config(outer | {"model_type": "llama", "text_config": inner}, "config.json")
    assert text_config(config).given == keys | {"model_type": "llama"}


@pytest.mark.parametrize("inner", [{}, {"model_type": "qwen3_vl_moe_text"}])
def test_the_outer_type_stands_in_for_a_missing_or_misnamed_one(inner):
    config = Config({"model_type": "qwen3_5", "text_config": inner}, "config.json")
    assert text_config(config).get("model_type") == "qwen3_5"


def test_an_unknown_text_model_is_refused_by_name():
    config = {"model_type": "kimi_k25", "text_config": {"model_type": "novel_text"}}
    with pytest.raises(CheckpointError, match="text_config: model_type 'novel_text' is not"):
        describe(Config(config, "config.json"))
