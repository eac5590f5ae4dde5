"""The spellings and options of the recurrent families that their tiny models do not cover."""

import json

import numpy as np
import pytest

from paddle_moe import LLM, SamplingParams
from paddle_moe.checkpoint.zoo import describe
from paddle_moe.config import CheckpointError, Config
from paddle_moe.decoder.stack import Decoder
from paddle_moe.decoder.weights import Matrix, Precision
from paddle_moe.ops.device import Device
from tests.support.exported_models import logits
from tests.support.tiny_configs import stored_config
from tests.support.tiny_models import CONFIGS, PROMPT, weights, write


def spec_of(name, **changes):
    return describe(Config(stored_config(name, changes), name))


def test_qwens_text_model_alone_with_a_tensor_for_each_expert(model_folder, tmp_path):
    tensors = {
        name.replace("language_model.", ""): values
        for name, values in weights("qwen3_5_moe").items()
    }
    for name in [name for name in tensors if ".experts." in name]:
        experts, _, stack = name.rpartition(".")
        parts = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
        for expert, fused in enumerate(tensors.pop(name)):
            for part, values in zip(parts, np.split(fused, len(parts)), strict=True):
                tensors[f"{experts}.{expert}.{part}.weight"] = values
    folder = write("qwen3_5_moe", tmp_path, tensors=tensors)
    (folder / "config.json").write_text(json.dumps(stored_config("qwen3_5_moe")["text_config"]))
    np.testing.assert_array_equal(logits(folder), logits(model_folder("qwen3_5_moe")))


def test_nemotron_as_transformers_may_save_it(model_folder, tmp_path):
    name, experts = "nemotron_h_latent", "model.layers.2.mixer.experts."
    tensors = {key.replace("backbone.", "model."): values for key, values in weights(name).items()}
    for part in ("up_proj", "down_proj"):
        each = [tensors.pop(f"{experts}{expert}.{part}.weight") for expert in range(9)]
        tensors[experts + part] = np.stack(each)
    tensors["model.embedding.weight"] = tensors.pop("model.embeddings.weight")
    tensors["mtp.layers.0.enorm.weight"] = tensors["model.norm_f.weight"]
    folder = write(name, tmp_path, tensors=tensors)
    np.testing.assert_array_equal(logits(folder), logits(model_folder(name)))


def test_a_missing_tensor_is_named_as_nemotron_names_it(tmp_path):
    tensors = weights("nemotron_h")
    del tensors["backbone.layers.3.mixer.dt_bias"]
    with pytest.raises(
        CheckpointError, match=r"lacks the tensor backbone\.layers\.3\.mixer\.dt_bias"
    ):
        LLM(write("nemotron_h", tmp_path, tensors=tensors))


@pytest.mark.parametrize("key", ["time_step_limit", "mamba_dt_limit"])
def test_equal_limits_make_the_time_step_a_constant(tmp_path, key):
    tensors, step = weights("nemotron_h"), 0.7
    for name, values in tensors.items():
        if name.endswith("in_proj.weight"):
            values[-CONFIGS["nemotron_h"]["mamba_num_heads"] :] = 0
        elif name.endswith("dt_bias"):
            values[:] = np.log(np.expm1(step))
    constant = write("nemotron_h", tmp_path / "constant", tensors=tensors)
    limited = write("nemotron_h", tmp_path / "limited", config={key: [step, step]})
    exact = {"dtype": "float32"}
    np.testing.assert_allclose(logits(limited, **exact), logits(constant, **exact), atol=1e-4)


@pytest.mark.parametrize("kind", ["mamba", "attention"])
def test_granite_with_one_kind_of_layer(tmp_path, kind):
    name, config = "granitemoehybrid_dense", {"layer_types": [kind] * 2}
    llm = LLM(write(name, tmp_path, config=config, tensors=weights(name, config)))
    [answer] = llm.generate([PROMPT], SamplingParams(5, ignore_eos=True))
    assert answer.token_ids == llm.logits(PROMPT + answer.token_ids)[-6:-1].argmax(1).tolist()


@pytest.mark.parametrize(("name", "rows"), [("qwen3_5", 2 * 6), ("nemotron_h", 9)])
def test_only_the_gates_of_a_recurrent_layer_stay_unquantised(name, rows):
    decoder = Decoder(spec_of(name), Precision(Device.named("cpu"), "a8w4"))
    parameters = {source.parameter for source in decoder.mixers[0].sources("")}
    floats = [each for each in parameters if isinstance(each, Matrix) and each.format == "float32"]
    assert [matrix.shape for matrix in floats] == [(rows, 72)]


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("qwen3_5", {"attn_output_gate": False}),
        ("qwen3_5", {"output_gate_type": "sigmoid"}),
        ("qwen3_5", {"hidden_act": "gelu"}),
        ("qwen3_5", {"linear_num_key_heads": 4}),
        ("qwen3_5", {"linear_conv_kernel_dim": 1}),
        ("qwen3_5", {"layer_types": ["linear_attention"]}),
        ("qwen3_5_moe", {"layer_types": ["linear_attention", "sliding_attention"]}),
        ("qwen3_next", {"use_sliding_window": True}),
        ("nemotron_h", {"hybrid_override_pattern": "MEX"}),
        ("nemotron_h", {"hybrid_override_pattern": "E-"}),
        ("nemotron_h", {"hybrid_override_pattern": None}),
        ("nemotron_h", {"layers_block_type": ["mamba", ["moe"]]}),
        ("nemotron_h", {"mamba_hidden_act": "relu"}),
        ("nemotron_h", {"n_groups": 2}),
        ("nemotron_h", {"conv_kernel": 9}),
        ("nemotron_h", {"ssm_state_size": 257}),
        ("nemotron_h", {"n_shared_experts": 2}),
        ("nemotron_h", {"sliding_window": 64}),
        ("nemotron_h", {"attention_bias": True}),
        ("nemotron_h", {"block_configs": [{"moe_intermediate_size": 8}]}),
        ("nemotron_h", {"time_step_limit": [0.5, 0.1]}),
        ("nemotron_h", {"time_step_limit": [0.0, "inf"]}),
        ("nemotron_h_latent", {"mlp_bias": True}),
        ("granitemoehybrid", {"position_embedding_type": "alibi"}),
        ("granitemoehybrid", {"normalization_function": "layernorm"}),
        ("granitemoehybrid", {"mamba_n_heads": 7}),
        ("granitemoehybrid", {"mamba_d_head": 9}),
    ],
)
def test_an_option_that_is_not_implemented_is_refused(name, change):
    with pytest.raises(CheckpointError, match=f": {next(iter(change))} "):
        spec_of(name, **change)
