import json
import pickle

import numpy as np
import pytest

from paddle_moe import LLM
from paddle_moe.checkpoint import stored
from paddle_moe.config import CheckpointError
from paddle_moe.ops.native import paddle
from tests.paddlenlp_plugin import stock_models
from tests.paddlenlp_plugin.saved_models import stock_logits, tiny_twin
from tests.support import tiny_models
from tests.support.torch_files import MakesAFolder

IDS = [1, 7, 52, 9, 9, 30, 4, 18, 41, 3, 25]
FUSED = {"fuse_attention_qkv": True, "fuse_attention_ffn": True}


def assert_loads_as(folder, expected, ids=IDS, positions=slice(None)):
    actual = LLM(folder, dtype="float32").logits(ids)[positions]
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.parametrize("shard", ["10GB", "30KB"])
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("Llama", {}),
        ("Llama", FUSED),
        ("Qwen2", {"tie_word_embeddings": True}),
        ("Qwen2", FUSED),
        ("Mixtral", {}),
        ("Qwen2Moe", {}),
        ("Qwen2Moe", FUSED),
    ],
)
def test_every_way_of_saving(tmp_path, family, options, shard, safe):
    model = stock_models.build(family, **options)
    model.save_pretrained(str(tmp_path), safe_serialization=safe, max_shard_size=shard)
    assert any(tmp_path.glob("*.index.json")) == (shard == "30KB")
    if family in ("Llama", "Qwen2"):
        expected = stock_logits(model, IDS)
    else:  # PaddleNLP cannot run these
        expected, _ = stock_models.moe_forward(
            model.config, stock_models.arrays(model.state_dict()), IDS
        )
    assert_loads_as(tmp_path, expected)


@pytest.mark.parametrize(
    "options",
    [
        {"rope_scaling_type": "linear", "rope_scaling_factor": 4},
        {"rope_scaling_type": "ntk", "rope_scaling_factor": 4},
        {"rope_scaling_type": "dynamic_ntk", "rope_scaling_factor": 4},
        # Every matrix is square, so no shape says whether it is transposed.
        {"vocab_size": 60, "intermediate_size": 60, "num_key_value_heads": 6},
        {"vocab_size": 60, "tie_word_embeddings": True},
    ],
)
def test_paddlenlps_own_config_keys_and_square_matrices(tmp_path, options):
    model = stock_models.build("Llama", **options)
    model.save_pretrained(str(tmp_path))
    assert_loads_as(tmp_path, stock_logits(model, IDS))


@pytest.mark.parametrize(
    ("name", "stock_name", "options"),
    [
        ("mixtral", "Mixtral", {}),
        ("deepseek_v2", "DeepseekV2", {}),
        (
            "deepseek_v3",
            "DeepseekV3",
            {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "norm_topk_prob": True},
        ),
    ],
)
def test_against_transformers(tmp_path, name, stock_name, options):
    expected = tiny_models.expectations()[f"{name}.logits"]
    folder = tiny_twin(name, stock_name, tmp_path, **options)
    assert_loads_as(folder, expected, tiny_models.PROMPT, tiny_models.STORED_POSITIONS)


@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_weights_read_in_small_pieces(tmp_path, monkeypatch, dtype, safe):
    model = stock_models.build("Qwen2", **FUSED)
    narrow = {name: tensor.astype(dtype) for name, tensor in model.state_dict().items()}
    model.set_state_dict({name: tensor.astype("float32") for name, tensor in narrow.items()})
    model.save_pretrained(str(tmp_path), state_dict=narrow, safe_serialization=safe)
    monkeypatch.setattr(stored, "_PIECE_BYTES", 100)
    monkeypatch.setattr(stored, "_WORTH_SKIPPING_BYTES", 10)
    assert_loads_as(tmp_path, stock_logits(model, IDS))


@pytest.mark.parametrize("protocol", [2, 3])
def test_older_pickle_protocols(tmp_path, protocol):
    model = stock_models.build("Llama")
    model.save_pretrained(str(tmp_path))
    paddle.save(model.state_dict(), str(tmp_path / "model_state.pdparams"), protocol=protocol)
    assert_loads_as(tmp_path, stock_logits(model, IDS))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda trace: {"x": MakesAFolder(trace)}, "refers to posix.mkdir"),
        (lambda trace: {"x": np.array([MakesAFolder(trace)])}, "refers to posix.mkdir"),
        (lambda _: {"x": np.array(["text", None])}, "x is |O8"),
        (lambda _: {"x": np.zeros(3, np.int8)}, "x is |i1"),
        (lambda _: {"x": np.zeros(3, ">f4")}, "x is >f4"),
        (lambda _: {"x": [1, 2]}, "'x' is not an array"),
        (lambda _: [np.zeros(3)], "not a dictionary"),
    ],
)
def test_a_pickle_of_anything_else_is_refused_and_not_run(tmp_path, content, message):
    stock_models.build("Llama").save_pretrained(str(tmp_path))
    (tmp_path / "model_state.pdparams").write_bytes(pickle.dumps(content(tmp_path / "trace"), 4))
    with pytest.raises(CheckpointError, match=r"model_state\.pdparams") as refusal:
        LLM(tmp_path)
    assert message in str(refusal.value)
    assert not (tmp_path / "trace").exists()


def test_a_damaged_pickle_is_named(tmp_path):
    stock_models.build("Llama").save_pretrained(str(tmp_path))
    path = tmp_path / "model_state.pdparams"
    whole = path.read_bytes()
    for damaged in (b"", whole[:-50], whole[:100], b"version https://git-lfs"):
        path.write_bytes(damaged)
        with pytest.raises(CheckpointError, match=r"model_state\.pdparams cannot be loaded"):
            LLM(tmp_path)


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("Llama", {"alibi": True}, "alibi"),
        ("Llama", {"use_long_sequence_strategies": True}, "use_long_sequence_strategies"),
        ("Llama", {"rope_scaling_type": "yarn"}, "'yarn' is not supported"),
        ("Qwen2", {"rope_scaling_type": "linear"}, "rope_scaling_type is for llama only"),
        ("Llama", {"quantization_config": {"weight_quantize_algo": "nf4"}}, "nf4"),
        ("Llama", {"num_hidden_layers": 3}, r"lacks the tensor llama\.layers\.2"),
        ("Llama", {"intermediate_size": 5}, r"has shape \[60, 37\].*\[60, 5\]"),
    ],
)
def test_what_would_change_the_result_is_refused(tmp_path, family, change, message):
    stock_models.build(family).save_pretrained(str(tmp_path))
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(CheckpointError, match=message):
        LLM(tmp_path)
