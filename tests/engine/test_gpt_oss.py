"""What gpt-oss's published checkpoints have beyond its tiny model."""

import json

import numpy as np
import pytest

from paddle_moe import LLM, SamplingParams
from paddle_moe.checkpoint.footprint import Footprint
from paddle_moe.checkpoint.zoo import describe, read_config
from paddle_moe.config import CheckpointError, Config
from paddle_moe.parallel.layout import Layout
from tests.engine.test_downloads import look_up
from tests.engine.test_quantized_checkpoints import assert_same_model
from tests.support import hubs, tiny_models
from tests.support.exported_models import export, logits
from tests.support.quantized_models import FORMATS

# Like 2880, these are multiples of 32 and not of 128.
SIZES = {"hidden_size": 96, "intermediate_size": 160}


def transposed(stack):
    return stack.swapaxes(1, 2).copy()


def write_mxfp4(root):
    """A folder in MXFP4, whose experts are not transposed, and one with the same values."""
    exact = tiny_models.weights("gpt_oss", SIZES)
    stored = dict(exact)
    for name in [name for name in exact if name.endswith("_proj")]:
        parts, values = FORMATS["mxfp4"].pack(name, transposed(stored.pop(name)).astype("f4"))
        stored |= {part: array.copy() for part, array in parts.items()}
        exact[name] = transposed(values).astype("bfloat16")
    config = SIZES | {"quantization_config": FORMATS["mxfp4"].settings}
    return (
        tiny_models.write("gpt_oss", root / "mxfp4", config=config, tensors=stored, shards=2),
        tiny_models.write("gpt_oss", root / "exact", config=SIZES, tensors=exact),
    )


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return write_mxfp4(tmp_path_factory.mktemp("gpt_oss"))


def test_mxfp4_keeps_its_values(folders, backend):
    assert_same_model(*folders)


@pytest.mark.parametrize(("tensor", "expert"), [(2, 1), pytest.param(3, 1, marks=pytest.mark.slow)])
def test_mxfp4_on_ranks_whose_shards_may_cut_groups(folders, tensor, expert):
    assert_same_model(*folders, tensor_parallel_degree=tensor, expert_parallel_degree=expert)


def test_mxfp4_stays_at_4_bits_and_the_config_tells_its_size(folders, tmp_path):
    quantized, exact = (LLM(folder).weight_bytes for folder in folders)
    # A panel has 64 outputs, and 32 weights take 16 bytes of codes and 2 of scale.
    weights = 2 * 5 * (320 * 96 + 128 * 160)
    assert exact - quantized == weights * (2 - 18 / 32)
    assert Footprint(read_config(folders[0]), None, None, Layout()).weight_bytes() == quantized
    np.testing.assert_array_equal(logits(export(folders[0], tmp_path / "out")), logits(folders[0]))


def test_a_stack_that_is_not_transposed_is_refused(tmp_path):
    tensors = tiny_models.weights("gpt_oss")
    name = "model.layers.1.mlp.experts.gate_up_proj"
    tensors[name] = transposed(tensors[name])
    with pytest.raises(CheckpointError, match=rf"{name} has shape \[5, 144, 72\]"):
        LLM(tiny_models.write("gpt_oss", tmp_path, tensors=tensors))


def test_a_large_column_of_down_is_not_moved_through_the_clamp(tmp_path):
    tensors = tiny_models.weights("gpt_oss")
    for name, values in tensors.items():
        if name.endswith("down_proj"):
            values[:, 5] *= 16
    folder = tiny_models.write("gpt_oss", tmp_path, tensors=tensors)
    exact = logits(folder)
    error = np.abs(logits(folder, quant_type="weight_only_int8") - exact)
    assert np.median(error) < 0.05 * np.median(np.abs(exact))


@pytest.mark.gpu_only
def test_a_float16_checkpoint_runs_in_bfloat16(tmp_path, backend):
    tensors = {name: array.astype("f2") for name, array in tiny_models.weights("gpt_oss").items()}
    for bias in ("self_attn.o_proj.bias", "mlp.experts.down_proj_bias"):
        tensors[f"model.layers.0.{bias}"][..., 5] = 50_000
    folder = tiny_models.write("gpt_oss", tmp_path, tensors=tensors)
    with pytest.raises(RuntimeError, match="not finite"):
        LLM(folder, dtype="float16").logits([1, 2])
    assert np.isfinite(LLM(folder).logits([1, 2])).all()


def test_the_defaults_are_those_of_the_published_config():
    """The stored expectations cover the keys themselves."""
    left_out = ("layer_types", "sliding_window", "rope_theta", "rope_scaling", "swiglu_limit")
    given = tiny_models.CONFIGS["gpt_oss"] | {"max_position_embeddings": 131072}
    yarn = {"factor": 32.0, "original_max_position_embeddings": 4096}
    published = given | {"sliding_window": 128, "swiglu_limit": 7.0}
    published["rope_scaling"] = given["rope_scaling"] | yarn
    bare = {key: value for key, value in given.items() if key not in left_out}
    assert describe(Config(bare, "bare")) == describe(Config(published, "published"))


def test_any_of_several_eos_tokens_ends_an_answer(tmp_path):
    greedy = tiny_models.expectations()["gpt_oss.greedy"].tolist()
    folder = tiny_models.write("gpt_oss", tmp_path)
    settings = {"eos_token_id": [tiny_models.EOS, tiny_models.BOS, greedy[2]]}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    [answer] = LLM(folder, dtype="float32").generate([tiny_models.PROMPT], SamplingParams(12))
    assert answer.token_ids == greedy[: greedy.index(greedy[2]) + 1]


def test_the_copies_of_the_weights_in_subfolders_are_not_downloaded(tmp_path):
    folder = tiny_models.write("gpt_oss", tmp_path / "model", shards=2)
    wanted = sorted(path.name for path in folder.iterdir())
    tiny_models.write("gpt_oss", folder / "original")
    (folder / "metal").mkdir()
    (folder / "metal/model.bin").write_bytes(b"weights")
    with hubs.serve(tmp_path, hugging_face={"acme/a": folder}) as (environment, _):
        assert look_up(environment, "acme/a").split() == wanted


@pytest.mark.device
def test_mxfp4_in_bfloat16_on_a_card(folders):
    """Each expert's biases are uploaded into their own rows of a stack."""
    expected = LLM(folders[1], device="cpu", dtype="float32").logits(tiny_models.PROMPT[:30])
    error = LLM(folders[0]).logits(tiny_models.PROMPT[:30]) - expected
    assert 0 < np.median(np.abs(error)) < 0.03 * np.median(np.abs(expected))
