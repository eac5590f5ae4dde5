"""Quantisation does not depend on how a model splits a factor between two of its tensors."""

import re

import numpy as np
import pytest

from paddle_moe.formats import QUANT_TYPES
from tests.support import tiny_models
from tests.support.exported_models import export, logits

# The tensors whose rows are divided, those rows, the tensors whose columns are multiplied, and
# those columns. The heads of qwen2_moe are 12 wide, and three share each key and value.
SPLITS = {
    "attention's norm": ("qwen2_moe", "input_layernorm", 5, "[qkv]_proj.weight", 5),
    "feed-forward's norm": ("qwen2_moe", "post_attention", 5, r"(gate|(gate|up)_proj)\.weight", 5),
    "stacked experts' norm": ("granite", "post_attention", 5, "router|input_linear", 5),
    "final norm": ("qwen2_moe", "model.norm", 5, "lm_head", 5),
    "values": ("qwen2_moe", "v_proj", 13, "o_proj", [37, 49, 61]),
    "up": ("qwen2_moe", "up_proj", 5, "down_proj", 5),
    "latent": ("deepseek_v3", "kv_a_layernorm", 5, "kv_b_proj", 5),
    "latent queries": ("deepseek_v3", "q_a_layernorm", 5, "q_b_proj", 5),
    "latent values": ("deepseek_v3", "kv_b_proj", 32 + 14 + 3, "o_proj.weight", 18 + 3),
    "delta net's norm": ("qwen3_next", "linear_attn.norm", 3, "out_proj", range(3, 60, 10)),
    "Mamba's norm": ("nemotron_h", "mixer.norm", 5, "out_proj", 5),
    "Nemotron's layers": ("nemotron_h", r"\d\.norm", 5, r"\.((in|up|[qkv])_proj|gate)\.w", 5),
    "Gemma's experts": ("gemma4", "pre_feedforward_layernorm_2", 5, "gate_up_proj", 5),
    "Gemma's MLP": ("gemma4", r"pre_feedforward_layernorm\.", 5, r"mlp\.(gate|up)_proj", 5),
    "Gemma's attention": ("gemma4", r"\.input_layernorm", 5, "[qkv]_proj", 5),
    "indexer's queries": ("deepseek_v32", "q_a_layernorm", 5, "q_b_proj|wq_b", 5),
    "indexer's keys": ("deepseek_v32", "input_layernorm", 5, r"(a_proj|mqa|wk|s_proj)\.weight", 5),
}


def rescaled(folder, split, factor):
    name, producers, rows, consumers, columns = SPLITS[split]
    tensors = tiny_models.weights(name)
    for tensor, values in tensors.items():
        if re.search(producers, tensor):
            values[rows] /= factor
        if re.search(consumers, tensor):
            values[..., columns] *= factor
    return tiny_models.write(name, folder, tensors=tensors)


@pytest.mark.parametrize("factor", [1024, 1 / 1024])
@pytest.mark.parametrize("quant_type", QUANT_TYPES)
@pytest.mark.parametrize("split", SPLITS)
def test_a_rescaled_channel_costs_nothing(model_folder, tmp_path, split, quant_type, factor):
    original, changed = model_folder(SPLITS[split][0]), rescaled(tmp_path, split, factor)
    exact = logits(original)
    np.testing.assert_allclose(logits(changed), exact, atol=1e-4)
    before, after = (
        np.median(np.abs(logits(folder, quant_type=quant_type) - exact))
        for folder in (original, changed)
    )
    assert after < 1.5 * before


@pytest.mark.parametrize("tensor", ["lm_head", r"experts\.[01]\.(gate|up)_proj"])
def test_a_column_that_is_small_in_only_some_rows_is_left_alone(tmp_path, tensor):
    tensors = tiny_models.weights("qwen2_moe")
    for name, values in tensors.items():
        if re.search(tensor, name):
            values[:40, 5] /= 1024
    folder = tiny_models.write("qwen2_moe", tmp_path, tensors=tensors)
    exact = logits(folder)
    error = np.abs(logits(folder, quant_type="weight_only_int8") - exact)
    assert np.median(error) < 0.05 * np.median(np.abs(exact))


@pytest.mark.parametrize("factor", [1024, 1 / 1024])
def test_a_norm_that_multiplies_by_one_more_than_its_weight(model_folder, tmp_path, factor):
    tensors = tiny_models.weights("qwen3_5")
    for name, values in tensors.items():
        if "input_layernorm" in name:
            values[5] = (1 + values[5]) / factor - 1
        if re.search(r"in_proj|[qkv]_proj", name):
            values[:, 5] *= factor
    original = model_folder("qwen3_5")
    changed = tiny_models.write("qwen3_5", tmp_path, tensors=tensors)
    before, after = (
        np.median(np.abs(logits(folder, quant_type="weight_only_int8") - logits(original)))
        for folder in (original, changed)
    )
    assert after < 1.5 * before


def test_an_export_keeps_the_norms_that_go_with_its_matrices(tmp_path):
    source = rescaled(tmp_path / "source", "values", 1024)
    exported = export(source, tmp_path / "out", "a8w8")
    np.testing.assert_array_equal(logits(exported), logits(source, quant_type="a8w8"))
